"""`ShardedTensor`, and what makes, moves and computes with one.

Each module imports only from those before it: `base`, `dtensor`, `local`, `reshard`, `construct`,
`outside_use`, `dtensor_watch`, `owners`, `autograd`, `dcp`, `sharded`, `operators`, `full_state`,
`clip`, `materialize`.
"""

from anyshard.tensor import full_state as full_state  # adapts PyTorch's functions
from anyshard.tensor import operators as operators  # registers their handlers
