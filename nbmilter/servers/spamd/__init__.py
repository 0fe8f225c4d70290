"""The server for SpamAssassin's spamd protocol."""
