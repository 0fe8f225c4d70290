"""The processes of `nbmilter serve`."""
