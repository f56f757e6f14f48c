"""What PyTorch's operators do on a `ShardedTensor`. Importing a module registers its handlers."""

from anyshard.tensor.operators import adapter_products as adapter_products
from anyshard.tensor.operators import clipping as clipping
from anyshard.tensor.operators import elementwise as elementwise
from anyshard.tensor.operators import fills as fills
from anyshard.tensor.operators import lists as lists
from anyshard.tensor.operators import reductions as reductions
from anyshard.tensor.operators import replicas as replicas
from anyshard.tensor.operators import views as views
from anyshard.tensor.operators import writes as writes
