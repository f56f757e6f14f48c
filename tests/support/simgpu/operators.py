"""Operators that PyTorch expects of an accelerator, and that have no kernel on the CPU."""

from functools import partial

import torch

_LOWERED = ("addmm", "baddbmm", "bmm", "linear", "matmul", "mm")
_IN_FLOAT32 = ("group_norm", "layer_norm")


def _can_swap_data(*pair):
    """Without this, `module.to("sim")` makes new parameters, and so unties them."""
    return all(tensor.layout == torch.strided and not tensor.is_meta for tensor in pair)


def _autocast(name, *args, **kwargs):
    def cast(value):
        is_eligible = torch.is_tensor(value) and value.is_floating_point() and value.is_sim
        return value.to(dtype) if is_eligible and value.dtype != torch.float64 else value

    dtype = torch.get_autocast_dtype("sim") if name in _LOWERED else torch.float32
    keys = torch.DispatchKeySet(torch.DispatchKey.AutocastPrivateUse1)
    with torch._C._ExcludeDispatchKeyGuard(keys):
        return getattr(torch.ops.aten, name)(*map(cast, args), **kwargs)


def _gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        from_input, from_hidden = from_input + input_bias, from_hidden + hidden_bias
    (*inputs, input_new), (*hiddens, hidden_new) = from_input.chunk(3, 1), from_hidden.chunk(3, 1)
    reset, update = ((a + b).sigmoid() for a, b in zip(inputs, hiddens, strict=True))
    new = (input_new + reset * hidden_new).tanh()
    return new + update * (hidden - new), torch.cat([reset, update, new, hidden, hidden_new], 1)


def _gru_cell_backward(gradient, saved, has_bias):
    reset, update, new, hidden, hidden_new = saved.chunk(5, 1)
    by_new = gradient * (1 - update) * (1 - new * new)
    by_update = gradient * (hidden - new) * update * (1 - update)
    by_reset = by_new * hidden_new * reset * (1 - reset)
    gates = [torch.cat([by_reset, by_update, last], 1) for last in (by_new, by_new * reset)]
    return *gates, gradient * update, *(each.sum(0) if has_bias else None for each in gates)


def register():
    aten, others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        aten.impl("_has_compatible_shallow_copy_type", _can_swap_data, key)
    aten.impl("_thnn_fused_gru_cell", _gru_cell, "PrivateUse1")
    aten.impl("_thnn_fused_gru_cell_backward", _gru_cell_backward, "PrivateUse1")
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in (*_LOWERED, *_IN_FLOAT32):
        aten.impl(name, partial(_autocast, name), "AutocastPrivateUse1")
    return aten, others
