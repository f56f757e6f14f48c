"""The private PyTorch names that RPC uses. `tests/test_rpc_values.py` fails when one changes."""

from collections.abc import Callable
from typing import Any

import torch

AnyFuture: Any = torch._C.Future  # what `then` and `collect_all` return; no `torch.futures.Future`


def raise_on_wait(future: torch.futures.Future[Any], check: Callable[[Any], None]) -> None:
    """Has PyTorch's own waits, such as `wait_all`, call `check` on the future's result."""
    future._set_unwrap_func(check)
