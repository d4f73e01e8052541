"""From a plan to built components."""
