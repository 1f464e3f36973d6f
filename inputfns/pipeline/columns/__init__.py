"""Turns Arrow columns into a batch's: fields, casts, nulls, filters and transforms."""
