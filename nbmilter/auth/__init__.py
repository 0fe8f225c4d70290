"""Principals and signed tokens."""
