"""Stand-ins for the compiled parts of the CPU model runner of vLLM's earlier releases."""

from vllm.v1.worker.block_table import BlockTable
from vllm.v1.worker.cpu_model_runner import CPUModelRunner
from vllm.v1.worker.gpu_model_runner import GPUModelRunner


def map_slots(table, count, starts, positions):
    size, bounds = table.block_size, starts.tolist()
    for row in range(len(bounds) - 1):
        own = slice(bounds[row], bounds[row + 1])
        blocks = table.block_table.gpu[row, positions[own] // size]
        table.slot_mapping.gpu[own] = blocks * size + positions[own] % size


def with_stage_inputs(runner, *args, **kwargs):
    """A pipeline stage makes this buffer in its warm-up, which an eager CPU worker skips."""
    if runner.intermediate_tensors is None:
        runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
            runner.max_num_tokens, runner.model_config.dtype, runner.device
        )
    return GPUModelRunner.sync_and_gather_intermediate_tensors(runner, *args, **kwargs)


CPUModelRunner.sync_and_gather_intermediate_tensors = with_stage_inputs
BlockTable.compute_slot_mapping = map_slots
