"""The configuration and Sieve scripts that connect Dovecot to nbmilter."""
