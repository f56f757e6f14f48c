"""What PyTorch's operators do on a `ShardedTensor`.

Each operator gets a handler, which runs below autograd, the first time that it is met.
"""

from __future__ import annotations

from typing import Any

from anyshard.runtime import torch_private
from anyshard.tensor.operators import elementwise, lists
from anyshard.tensor.operators import fills as fills
from anyshard.tensor.operators import reductions as reductions
from anyshard.tensor.operators import replicas as replicas
from anyshard.tensor.operators import views as views
from anyshard.tensor.operators import writes as writes
from anyshard.tensor.operators.table import HANDLERS, Args, Options, name_of, unsupported
from anyshard.tensor.sharded import Handler, ShardedTensor


def handler_of(func: Any) -> Handler:
    name = name_of(func)
    found = HANDLERS.get(name) or lists.handler(name) or elementwise.handler(func, name)
    return found or _decomposed


def _decomposed(func: Any, args: Args, kwargs: Options) -> Any:
    """In inference mode, operators that autograd would have broken into simpler ones come whole."""
    if (result := func.decompose(*args, **kwargs)) is NotImplemented:
        raise unsupported(func)
    return result


torch_private.allow_foreach(ShardedTensor)
