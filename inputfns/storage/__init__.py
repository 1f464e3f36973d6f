"""Files on any file system: listing them, opening them, and noticing that they change."""
