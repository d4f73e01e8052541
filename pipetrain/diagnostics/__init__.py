"""Short runs in a temporary folder that answer a question."""
