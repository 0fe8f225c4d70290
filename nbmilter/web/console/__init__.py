"""The web console. Each handler takes a RequestContext, and runs in a thread unless async."""
