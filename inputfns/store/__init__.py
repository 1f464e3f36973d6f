"""Keeps what was decoded: in memory, in scratch space, or in a folder that outlives the process."""
