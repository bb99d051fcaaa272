"""The HTTP server: its routes, the JSON API and the status page."""
