"""`ServedModel`: all that the shared code needs to know of one engine's model."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Any

import torch

from anyshard.integrations.engines.fit import Fit
from anyshard.integrations.engines.layers import Layer


class ServedModel(ABC):
    """One worker's part of the model. Making it raises if the model can't be updated correctly."""

    model: Any  # which has `load_weights`
    device: torch.device
    fit: Fit
    checkpoint: str  # the folder or hub id that the engine was started from
    needs_whole: bool  # it reworks its weights in ways that only a load of whole tensors repeats
    unloaded: Collection[str] = ()  # the modules whose parameters no publication has

    @abstractmethod
    def layers(self) -> dict[str, Layer]:
        """The modules whose kernels may repack their weights, by name."""

    @abstractmethod
    def derive(self) -> None:
        """Computes again what modules keep of other modules' weights, in the same memory."""

    @abstractmethod
    def reload(self, load: Callable[[], None], is_partial: bool) -> list[str]:
        """Runs `load`, which gives the model whole tensors, and makes the model ready to serve.

        Returns the layers that got nothing. Unless `is_partial`, it raises if there are any.
        """
