"""Message parsing, header rewriting and spooling."""
