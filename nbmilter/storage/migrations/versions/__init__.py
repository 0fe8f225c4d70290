"""One module for each store format. See "Adding a migration" in docs/formats.md."""
