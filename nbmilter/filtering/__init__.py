"""The path of a message: scan, decide, apply."""
