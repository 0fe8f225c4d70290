"""Sender checks that need DNS: SPF, DKIM, DMARC, reverse DNS and DNS lists."""
