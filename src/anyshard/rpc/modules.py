"""An `nn.Module` travels as its class's name and its attributes. No constructor runs."""

from __future__ import annotations

from functools import cache
from typing import Any

from torch import nn

from anyshard.errors import InvalidTypeError
from anyshard.rpc.exposure import Exposed, NotExposedError, already_defined, name_of

_ACTIVATIONS = ("elu", "gelu", "leaky_relu", "mish", "relu", "relu6", "selu", "silu", "tanh")


def state_of(module: nn.Module) -> Any:
    try:
        return module.__getstate__()
    except Exception as error:
        raise InvalidTypeError(
            f"a {type(module).__qualname__} can't be sent: {error}. Send its state_dict()"
        ) from None


def class_named(name: str, exposed: Exposed) -> type[nn.Module]:
    kind = already_defined(name) if name.startswith("torch.nn.modules.") else exposed.get(name)
    if isinstance(kind, type) and issubclass(kind, nn.Module) and name_of(kind) == name:
        return kind
    raise NotExposedError(
        f"a module of class {name[:200].replace(':', '.')} arrived, but the receiver has not "
        "exposed that class. Mark it with @rpc.expose there, or list it in rpc.Options(expose=)"
    )


def rebuilt(kind: type[nn.Module], state: Any) -> nn.Module:
    try:
        module = object.__new__(kind)
        module.__setstate__(state)
    except Exception as error:
        raise InvalidTypeError(
            f"{kind.__qualname__} is defined differently on the sender and the receiver: "
            f"{error!r:.200}"
        ) from None
    return module


@cache
def _activations() -> dict[str, Any]:
    return {name_of(each): each for each in (getattr(nn.functional, n) for n in _ACTIVATIONS)}


def activation(name: Any) -> Any:
    """One of the functions that PyTorch's own layers keep as attributes, or None."""
    return _activations().get(name)
