"""Stand-ins for vLLM's compiled CPU kernels, which its published wheel lacks.

They are attention, its cache, sampling and a cast. The scheduler, the models, their
loaders and their parallelism are vLLM's own. Workers import this as their `worker_extension_cls`.
"""

import os

import torch
from torch.nn import functional
from vllm import _custom_ops as ops
from vllm.v1.worker.block_table import BlockTable
from vllm.v1.worker.cpu_model_runner import CPUModelRunner
from vllm.v1.worker.gpu_model_runner import GPUModelRunner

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


def map_slots(table, count, starts, positions):
    size, bounds = table.block_size, starts.tolist()
    for row in range(len(bounds) - 1):
        own = slice(bounds[row], bounds[row + 1])
        blocks = table.block_table.gpu[row, positions[own] // size]
        table.slot_mapping.gpu[own] = blocks * size + positions[own] % size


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


def with_stage_inputs(runner, *args, **kwargs):
    """A pipeline stage makes this buffer in its warm-up, which an eager CPU worker skips."""
    if runner.intermediate_tensors is None:
        runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
            runner.max_num_tokens, runner.model_config.dtype, runner.device
        )
    return GPUModelRunner.sync_and_gather_intermediate_tensors(runner, *args, **kwargs)


CPUModelRunner.sync_and_gather_intermediate_tensors = with_stage_inputs
BlockTable.compute_slot_mapping = map_slots
ops.cpu_attn_get_scheduler_metadata = lambda **_: torch.empty(0)
ops.cpu_attn_reshape_and_cache, ops.cpu_attention_with_kv_cache = write_cache, attend

if os.environ.get("STAND_IN_PACKS"):  # as oneDNN does: vLLM then drops the plain weight
    ops._supports_onednn = True
    ops.create_onednn_mm = lambda weight, _: weight.detach().clone()
    ops.onednn_mm = lambda packed, x, bias: functional.linear(x, packed.t(), bias)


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
