"""Submission of training samples, and fitting, publishing and evaluating the model."""
