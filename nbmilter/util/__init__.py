"""File, text and process helpers."""
