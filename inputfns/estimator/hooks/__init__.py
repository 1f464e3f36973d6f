"""Session hooks: what runs around each step."""
