"""Feeds read rows in the order of a pass: from a table, examples by index, or a stream."""
