"""Files on any file system: listing them, opening them, and noticing that they change.

- `listing.py` turns a user's paths into files, and `file_sets.py` checks that they are one whole
  data set.
- `file_systems.py` finds a path's file system, and keeps credentials out of messages.
- `file.py` is one listed file, which refuses to be read once it has changed.
- `retries.py` tries a failed read again.
- `decompression.py` reads a file that may be compressed.
"""
