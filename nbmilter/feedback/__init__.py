"""Sources of label events: drop directories, Dovecot reports and watched mailboxes."""
