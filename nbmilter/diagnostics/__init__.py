"""Checks of a whole installation, for `nbmilter doctor`."""
