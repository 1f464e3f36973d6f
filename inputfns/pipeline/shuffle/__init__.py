"""Fetches rows in their planned order, within the memory budget."""
