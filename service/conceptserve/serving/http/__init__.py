"""The REST interface and its HTTP server."""
