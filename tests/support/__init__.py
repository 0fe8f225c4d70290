"""Test fixtures and helper functions."""
