"""`ShardedTensor`, and what makes, moves and computes with one.

Each module imports only from those before it: `base`, `dtensor`, `local`, `reshard`, `construct`,
`outside_use`, `autograd`, `dcp`, `sharded`, `operators`, `full_state`, `adapters`, `clip`,
`materialize`.
"""

from anyshard.tensor import adapters as adapters  # says which patches ShardedTensors need, and when
from anyshard.tensor import operators as operators  # registers their handlers
