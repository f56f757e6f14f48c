"""Snapshots: a run's state in its hosts' memory, with copies on other hosts.

Start at `series.py`, which is what a `CheckpointManager` uses.
"""
