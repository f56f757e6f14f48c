"""What PyTorch's operators do on a `ShardedTensor`.

Each operator gets a handler, which runs below autograd, the first time that it is met.
"""

from __future__ import annotations

from typing import Any

from anyshard.errors import UnsupportedError
from anyshard.tensor import private
from anyshard.tensor.operators import elementwise, lists
from anyshard.tensor.operators.table import HANDLERS, REMEDY
from anyshard.tensor.sharded import Handler, ShardedTensor


def handler_of(func: Any) -> Handler:
    name = private.operator_name(func).removeprefix("aten::")
    found = HANDLERS.get(name) or lists.handler(func, name) or elementwise.handler(func, name)
    return found or _decomposed


def _decomposed(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """In inference mode, operators that autograd would have broken into simpler ones come whole."""
    if (result := func.decompose(*args, **kwargs)) is NotImplemented:
        raise UnsupportedError(f"{func} is not supported on a ShardedTensor. {REMEDY}")
    return result


private.allow_foreach(ShardedTensor)
