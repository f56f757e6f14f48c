"""Optimizers that need more than their own shard of a parameter."""
