"""The loop of sweeps, the model's state, and its checkpoint and summaries."""
