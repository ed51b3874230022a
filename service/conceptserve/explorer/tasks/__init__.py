"""The jobs that the page can start, one class for each form."""
