"""The HTTP server: metrics, health, authentication and the console."""
