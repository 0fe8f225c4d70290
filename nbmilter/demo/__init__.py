"""`nbmilter demo`: the real daemon, with sample mail and a local receiver."""
