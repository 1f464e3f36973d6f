"""A sparse matrix with ids: its blocks, and how they are built from unsorted entries."""
