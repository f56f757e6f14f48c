"""Keeps accelerator work in order when a value passes from one thread to another.

Tensors travel through host memory, by blocking copies on the current stream of each end.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

Marks = Sequence[tuple[torch.device, torch.Event]]


def mark(devices: Iterable[torch.device]) -> Marks:
    """Where the current streams have got to."""
    return [(each, torch.accelerator.current_stream(each).record_event()) for each in devices]


def follow(marks: Marks, tensors: Iterable[torch.Tensor] = ()) -> None:
    """Makes the current streams wait for `marks`, and keeps `tensors` from reuse until they end."""
    for device, event in marks:
        torch.accelerator.current_stream(device).wait_event(event)
    for tensor in tensors:
        tensor.record_stream(torch.accelerator.current_stream(tensor.device))
