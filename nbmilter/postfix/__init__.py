"""Reading and generating Postfix's configuration."""
