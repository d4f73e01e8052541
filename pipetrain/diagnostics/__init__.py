"""`verify`, the dry run, `replay`, `fork`, `find-lr` and `--profile`."""
