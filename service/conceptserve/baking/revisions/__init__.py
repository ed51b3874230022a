"""New bundles from an existing one: teaching, publishing and carrying edits over."""
