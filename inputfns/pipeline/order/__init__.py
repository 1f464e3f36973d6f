"""Which rows come when, and for which worker. Integers only."""
