"""Wire formats, with no I/O."""
