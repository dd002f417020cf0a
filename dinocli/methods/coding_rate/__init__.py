"""Learning from scratch with no teacher and no prototypes."""
