"""The public calls that put checkpoints and an integration together."""
