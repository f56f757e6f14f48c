"""Checkpoints: `save`, `load` and `export`, and converting and comparing them in one process."""
