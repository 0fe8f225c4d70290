"""Delivery of messages to Postfix over SMTP."""
