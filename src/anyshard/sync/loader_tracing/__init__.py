"""Traces an engine's own weight loader, to learn which box of each weight it copies where.

A pull then sends only those boxes. `trace.py` runs the loader on tensors with no values,
`copy_plan.py` decides which of its copies a pull can do for it, and `loader_plan.py` merges the
ranks' plans. `coverage.py` finds weights that the loader passes over, with `real_run.py` for one
that can't be traced, and `side_effects.py` says when it has to run again.
"""
