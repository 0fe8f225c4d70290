"""Storage of quarantined mail."""
