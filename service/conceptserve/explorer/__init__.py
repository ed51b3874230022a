"""The explorer: a local web page for browsing a bundle, and its HTTP backend."""
