"""The SMTP proxy."""
