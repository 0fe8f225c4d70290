"""Backup files, and copying a store."""
