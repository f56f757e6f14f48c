"""The state of this process's random generators, as tensors and plain values."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch

from anyshard.runtime import devices


def get_state(device: torch.device) -> dict[str, Any]:
    """Python's, numpy's and PyTorch's, on the CPU and on `device`."""
    version, words, gauss = random.getstate()
    kind, keys, *rest = np.random.get_state()
    state = {
        "python": [version, torch.tensor(words, device=devices.CPU), gauss],
        "numpy": [kind, torch.from_numpy(np.asarray(keys, np.int64)), *rest],
        "cpu": torch.get_rng_state(),
    }
    if devices.is_accelerator(device):
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def set_state(state: dict[str, Any], device: torch.device) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    kind, keys, *rest = state["numpy"]
    np.random.set_state((kind, keys.numpy().astype(np.uint32), *rest))
    torch.set_rng_state(state["cpu"])
    if devices.is_accelerator(device) and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
