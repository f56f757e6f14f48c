"""Runs a schedule on plain local tensors: pack, exchange, reduce, unpack."""
