"""Plumbing that knows nothing of rows."""
