"""`nbmilter setup`: plans, applies and undoes the installation on this host."""
