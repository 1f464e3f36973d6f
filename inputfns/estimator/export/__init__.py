"""SavedModels: their inputs and outputs, how one is written, and which are kept."""
