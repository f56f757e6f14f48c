"""`ShardedTensor`, and what users call to make, move and check tensors and state dicts."""

from anyshard.tensor import operators as operators  # registers ShardedTensor's operators
