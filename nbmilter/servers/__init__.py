"""The listeners: the SMTP proxy and the milter."""
