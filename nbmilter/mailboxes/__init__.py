"""Discovery and reading of messages in files, Maildirs and mboxes."""
