"""Storage of the journal."""
