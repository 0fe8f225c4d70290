"""Visible text and links of HTML parts."""
