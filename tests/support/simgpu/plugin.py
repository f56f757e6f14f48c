"""Registers the device "sim" and its "nccl". `import torch` calls `install`, as an entry point."""

import types

import _sim
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from tests.support.simgpu import operators
from tests.support.simgpu.nccl import ProcessGroupNCCL


def _index(device):
    """-1 stands for the current device."""
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return -1 if index is None else index


def _generator(device=None):
    return _sim.default_generator(_index(device))


def _seed_all(seed):
    for index in range(_sim.DEVICES):
        _generator(index).manual_seed(seed)


def _stream(device=None, priority=0):
    return torch.Stream("sim" if device is None else device, priority=priority)


def _device_module():
    """`torch.sim`, with as much of `torch.cuda` as PyTorch's own code asks for."""
    accelerator, module = torch.accelerator, types.ModuleType("torch.sim")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=_sim.has_allocated,
        _is_in_bad_fork=lambda: False,
        _lazy_init=lambda: None,
        device_count=lambda: _sim.DEVICES,
        current_device=accelerator.current_device_index,
        set_device=accelerator.set_device_index,
        device=lambda device: accelerator.device_index(_index(device)),
        get_device_properties=lambda device: types.SimpleNamespace(uuid=f"sim-{_index(device)}"),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        synchronize=accelerator.synchronize,
        Stream=_stream,
        Event=lambda **_: torch.Event("sim"),
        current_stream=accelerator.current_stream,
        set_stream=accelerator.set_stream,
        stream=lambda stream: stream or accelerator.device_index(None),
        manual_seed=lambda seed: _generator().manual_seed(seed),
        manual_seed_all=_seed_all,
        get_rng_state=lambda device=None: _generator(device).get_state(),
        set_rng_state=lambda state, device=None: _generator(device).set_state(state),
    )
    return module


def install():
    module = _device_module()
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", module)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)

    c10d._NCCL_AVAILABLE = True
    c10d.ProcessGroupNCCL = dist.ProcessGroupNCCL = ProcessGroupNCCL
    dist.Backend.default_device_backend_map["sim"] = "nccl"
    dist.Backend.backend_capability.update(nccl=["sim"], gloo=["cpu"])

    module.libraries = operators.register()  # a registration lasts as long as its library
