"""`find-lr`: a range test, in which the learning rate rises at every step."""
