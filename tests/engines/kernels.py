"""Stand-ins for vLLM's compiled CPU kernels, which its published wheel lacks.

They are attention, its cache, sampling, experts and float8 products. The scheduler, the models,
their loaders and their parallelism are vLLM's own. Workers import this for their extension class.
"""

import importlib.util
import os

import torch
import torch.distributed as dist
from torch.nn import functional
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.v1.worker.cpu_worker import CPUWorker

if importlib.util.find_spec("vllm.v1.worker.cpu_model_runner"):
    from tests.engines import first_runner  # noqa: F401
else:
    from tests.engines import second_runner  # noqa: F401

try:
    from vllm import _cpu_ops as ops
except ImportError:
    from vllm import _custom_ops as ops
try:
    from vllm.model_executor.kernels.linear.fp8.cpu import CPUFp8BlockLinearKernel as block_kernel
except ImportError:
    from vllm.model_executor.kernels.linear import CPUFp8BlockScaledMMKernel as block_kernel

library = torch.library.Library("_C", "FRAGMENT")
library.define("init_cpu_memory_env(int[] nodes) -> ()")
library.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
library.define("greedy_argmax(Tensor logits) -> Tensor")
library.impl("greedy_argmax", lambda logits: logits.argmax(-1), "CPU")
library.define("fused_gumbel_argmax(Tensor logits, Tensor seeds) -> Tensor")
library.define("static_scaled_fp8_quant(Tensor(a!) out, Tensor x, Tensor scale, int[]? g) -> ()")


@torch.library.impl(library, "fused_gumbel_argmax", "CPU")
def sample(logits, seeds):
    generator = torch.Generator().manual_seed(int(seeds[0]))
    return torch.multinomial(logits.softmax(-1), 1, generator=generator).view(-1)


@torch.library.impl(library, "static_scaled_fp8_quant", "CPU")
def quantise(out, x, scale, group):
    top = torch.finfo(out.dtype).max
    out.copy_((x.float() / scale).clamp(-top, top))


def write_cache(key, value, key_cache, value_cache, slots, *_, **__):
    size = key_cache.shape[2]
    key_cache[slots // size, :, slots % size] = key[: len(slots)]
    value_cache[slots // size, :, slots % size] = value[: len(slots)]


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, **more):
    for row, length in enumerate(seq_lens.tolist()):
        start, stop = query_start_loc[row : row + 2].tolist()
        blocks = more["block_table"][row, : -(-length // key_cache.shape[2])].long()
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length]
            for cache in (key_cache, value_cache)
        )
        mask = torch.ones(stop - start, length, dtype=torch.bool).tril(length - (stop - start))
        output[start:stop] = functional.scaled_dot_product_attention(
            query[start:stop].transpose(0, 1),
            keys,
            values,
            mask,
            scale=more["scale"],
            enable_gqa=True,
        ).transpose(0, 1)


def pack(weight, *_):
    """Changes the order of the elements and nothing else, so packing twice gives nonsense."""
    return weight.view(torch.uint8).flip(-2).view(weight.dtype)


def dequantised(packed, scales):
    weight = pack(packed).float()
    scales = scales.repeat_interleave(128, -2).repeat_interleave(128, -1)
    return weight * scales[..., : weight.shape[-2], : weight.shape[-1]]


def run_experts(output, x, first, second, weights, chosen):
    output.zero_()
    for expert in range(len(first)):
        gate, up = (x.float() @ first[expert].float().t()).chunk(2, -1)
        share = (weights * (chosen == expert)).sum(-1, keepdim=True)
        output += share * (functional.silu(gate) * up @ second[expert].float().t())


def plain_experts(output, x, first, second, _, __, weights, chosen, *rest):
    run_experts(output, x, pack(first), pack(second), weights, chosen)


def make_float8_experts(experts, *args, make=cpu_moe.CPUExpertsFp8.__init__, **kwargs):
    """As on GPUs, the kernel's object has scales of its own, and each repacking makes a new one."""
    make(experts, *args, **kwargs)
    experts.own_scales = experts.w1_scale.clone(), experts.w2_scale.clone()


captured = {}


def float8_experts(experts, output, hidden_states, w1, w2, topk_weights, topk_ids, **_):
    """As a CUDA graph does, it goes on reading the tensors of its first call."""
    first, second = captured.setdefault(w1.data_ptr(), experts.own_scales)
    weights = dequantised(w1, first), dequantised(w2, second)
    run_experts(output, hidden_states, *weights, topk_weights, topk_ids)


def float8_linear(x, weight, scales, block, bias, dtype, is_packed):
    return functional.linear(x.float(), dequantised(weight, scales), bias).to(dtype)


torch.ops._C.convert_weight_packed, torch.ops._C.fp8_scaled_mm_cpu = pack, float8_linear
block_kernel.is_supported = classmethod(lambda *_: (True, None))
cpu_moe.cpu_prepack_moe_weight, cpu_moe.cpu_fused_moe = pack, plain_experts
cpu_moe.X86CPUUnquantizedExperts._supports_current_device = staticmethod(lambda: False)
cpu_moe.CPUExpertsFp8._supports_current_device = staticmethod(lambda: True)
cpu_moe.CPUExpertsFp8.__init__, cpu_moe.CPUExpertsFp8.apply = make_float8_experts, float8_experts
ops.cpu_attn_get_scheduler_metadata = lambda **_: torch.empty(0)
ops.cpu_attn_reshape_and_cache, ops.cpu_attention_with_kv_cache = write_cache, attend

if os.environ.get("STAND_IN_PACKS"):  # as oneDNN does: vLLM then drops the plain weight
    ops._supports_onednn = True
    ops.create_onednn_mm = lambda weight, _: weight.detach().clone()
    ops.onednn_mm = lambda packed, x, bias: functional.linear(x, packed.t(), bias)


def sleep(worker, level=1):
    """The second level drops the weights."""
    for parameter in worker.get_model().parameters() if level == 2 else ():
        parameter.data.fill_(float("nan"))


def gather_rows(communicator, tensors, dim=0, sizes=None):
    """This and `sum_rows` carry tokens to and from the experts that engines share."""
    if not isinstance(tensors, list):
        return gather_rows(communicator, [tensors])[0]
    found = [None] * communicator.world_size
    dist.all_gather_object(found, tensors, group=communicator.cpu_group)
    return [torch.cat(parts) for parts in zip(*found, strict=True)]


def sum_rows(communicator, tensor, dim=0, sizes=None):
    dist.all_reduce(total := tensor.clone(), group=communicator.cpu_group)
    parts = total.split(sizes) if sizes else total.chunk(communicator.world_size)
    return parts[communicator.rank_in_group]


CPUWorker.sleep = sleep
CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = gather_rows, sum_rows


class Worker:
    """Methods for `collective_rpc`."""

    def bytes_received(self):
        return self.weight_transfer_engine.subscriber.bytes_received

    def parameters(self):
        found = self.model_runner.get_model().named_parameters()
        return {name: (each.data_ptr(), each.nbytes) for name, each in found}

    def error_of_an_update(self):
        try:
            self.start_weight_update()
            self.update_weights({"timeout": 20})
            self.finish_weight_update()
        except Exception as error:
            return repr(error)
        return None
