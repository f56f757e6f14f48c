"""`ShardedTensor`, and what makes, moves and computes with one.

Each module imports only from those before it: `base`, `dtensor`, `local`, `reshard`, `construct`,
`autograd`, `sharded`, `operators`, `materialize`.
"""

from anyshard.tensor import operators as operators  # registers their handlers
