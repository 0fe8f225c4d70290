"""Storage of training samples and models."""
