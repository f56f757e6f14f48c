"""Moves a real model's weights through four layouts on four ranks, and proves that they arrive.

torchrun --standalone --nproc-per-node 4 examples/reshard_model.py [HUB_ID | FILE.safetensors]
"""

import argparse
import os
import sys
import time
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors import SafetensorError
from safetensors.torch import load_file

import anyshard as ash

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHARED = ("a 2x2 grid",)


def read_weights(model):
    """The weights, and where they are from. Only the default model has a stand-in."""
    if model and (Path(model).exists() or model.endswith(".safetensors")):
        path = Path(model, "model.safetensors") if Path(model).is_dir() else model
        return load_file(path), str(path)
    try:
        from huggingface_hub import hf_hub_download

        name = model or DEFAULT_MODEL
        return load_file(hf_hub_download(name, "model.safetensors")), name
    except Exception as error:
        if model:
            raise OSError(f"it is no file, and the hub gave {type(error).__name__}") from error
        shapes = {"embed": (49152, 576), "scale": ()}
        for i in range(30):
            shapes |= {f"{i}.qkv": (960, 576), f"{i}.mlp": (1536, 576), f"{i}.norm": (576,)}
        weights = {key: torch.randn(shape, dtype=torch.bfloat16) for key, shape in shapes.items()}
        return weights, f"generated weights ({DEFAULT_MODEL} is out of reach: offline?)"


def layouts():
    """For each layout, a function from a tensor's shape to its sharding."""
    line = ash.init_device_mesh(None, (4,))
    grid = ash.init_device_mesh(None, (2, 2), mesh_dim_names=("dp", "tp"))
    pair = ash.DeviceMesh(None, [3, 1])

    def split(shape, dim):
        return ash.Shard(dim) if shape else ash.Replicate()

    def ragged(shape):
        return ash.Flat(offsets=[shape.numel() * percent // 100 for percent in (0, 7, 43, 45)])

    return {
        "row shards": lambda shape: ash.Sharding(line, [split(shape, 0)]),
        "a 2x2 grid": lambda shape: ash.Sharding(grid, [split(shape, 0), split(shape, -1)]),
        "ragged flat ranges": lambda shape: ash.Sharding(line, [ragged(shape)]),
        "two of the four ranks": lambda shape: ash.Sharding(pair, [split(shape, -1)]),
    }, line


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", help=f"default: {DEFAULT_MODEL}")
    model = parser.parse_args().model
    if os.environ.get("WORLD_SIZE") != "4":
        parser.error("start it with torchrun --standalone --nproc-per-node 4")
    if torch.accelerator.device_count() < 4:  # too few for a rank each
        dist.init_process_group("gloo")
    shardings, everyone = layouts()
    is_first = everyone.get_rank() == 0

    def say(text):
        if is_first:
            print(text, flush=True)

    state, specs = {}, [None]
    if is_first:
        try:
            state, origin = read_weights(model)
            specs = [{key: (tensor.shape, tensor.dtype) for key, tensor in state.items()}]
            size = sum(tensor.nbytes for tensor in state.values())
            say(f"{origin}: {len(state)} tensors, {size / 2**20:.1f} MiB")
        except (OSError, SafetensorError) as error:
            print(f"cannot read {model}: {error}", file=sys.stderr)
    dist.broadcast_object_list(specs)
    if specs[0] is None:
        return 1

    expected = ash.fingerprint(state, group=everyone)
    say(f"\n{'move':<54}{'bytes moved':>14}{'time':>10}  fingerprints  carried by")
    previous, all_match = "rank 0", True
    for name, sharding_of in shardings.items():
        target = {
            key: ash.distribute_tensor(
                torch.zeros((), dtype=dtype).expand(shape), sharding_of(shape), src_data_rank=None
            )
            for key, (shape, dtype) in specs[0].items()
        }
        dist.barrier()
        start = time.perf_counter()
        traffic = ash.transfer(state, into=target)
        dist.all_reduce(moved := torch.tensor(traffic.bytes_sent))
        took = time.perf_counter() - start
        dist.all_gather_object(ways := [None] * 4, traffic.received_by)
        carried = ", ".join(way for way, _ in sum(map(Counter, ways), Counter()).most_common())
        match = ash.fingerprint(target, group=everyone) == expected
        outcome = "match" if match else "DIFFER"
        figures = f"{moved.item():>14,}{took * 1e3:>7.0f} ms"
        say(f"{f'{previous} -> {name}':<54}{figures}  {outcome:<12}  {carried or 'nothing'}")
        if name in SHARED:  # the next move's receivers can then map their sources
            name += " (shared)"
            for tensor in target.values():
                tensor.share_memory_()
        state, previous, all_match = target, name, all_match and match
    return 0 if all_match else 1


if __name__ == "__main__":
    status = main()
    dist.destroy_process_group()
    sys.exit(status)
