"""Other programs' files, beside those programs' own readers. It needs 7 GiB in TMPDIR."""

import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import safetensors
import safetensors.torch
import torch

import anyshard as ash
from benchmarks.checkpoints import command
from benchmarks.harness import MIB, medians, mib, ms, on_ranks, show, verdict
from tests.foreign import deepspeed_runs

STATES = {
    "16 of 16 MiB": [(2048, 2048)] * 16,
    "a model's 300, 320 MiB": [(1024, 768), (768,), (768, 1152), (1152,), (768, 512), (96, 768)]
    * 40
    + [(64,)] * 60,
    "10,000 of 4 KiB": [(32, 32)] * 10_000,
}


def with_safetensors(file, into):
    with safetensors.safe_open(file, "pt") as opened:
        for key, tensor in into.items():
            tensor.copy_(opened.get_tensor(key))


def with_torch_load(file, into):
    for key, tensor in torch.load(file, mmap=True).items():
        into[key].copy_(tensor)


def settle():
    """PyTorch's threads spin for a while after a copy, on cores that the next loader needs."""
    time.sleep(0.05)


FORMATS = {  # how it is saved, the peer, and the targets for large and small tensors
    "safetensors": (safetensors.torch.save_file, with_safetensors, 1.0, 1.0),
    "torch.save": (torch.save, with_torch_load, 0.7, 1.5),
}


def one_process(folder):
    rows = []
    for label, shapes in STATES.items():
        state = {f"layers.{n}.weight": torch.randn(shape) for n, shape in enumerate(shapes)}
        into = {key: torch.zeros_like(tensor) for key, tensor in state.items()}
        for name, (save, peer, *targets) in FORMATS.items():
            save(state, file := f"{folder}/weights.{name}")
            os.sync()
            loaders = [lambda: ash.load(file, into=into), lambda: peer(file, into)]  # noqa: B023
            for loader in loaders:
                loader()
                assert all(torch.equal(into[key], tensor) for key, tensor in state.items())
                torch._foreach_zero_(list(into.values()))
            (ours, theirs), target = medians(loaders, between=settle), targets[len(shapes) > 1000]
            rows.append([name, label, ms(ours), ms(theirs), f"{theirs / ours:.2f}x", f"{target}x"])
            rows[-1].append(verdict(theirs / ours >= target))
    header = ["file", "tensors", "anyshard", "its own reader", "ratio", "target", ""]
    show(
        f"A cached file into tensors, in one process with {torch.get_num_threads()} threads",
        header,
        rows,
    )


def write_zero3(folder):
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(80)))
    engine = deepspeed_runs.start(model, torch.optim.AdamW(model.parameters()), 3)
    engine.backward(engine(torch.randn(1, 2048)).square().mean())
    engine.step()
    engine.save_checkpoint(folder)


def zero3(folder):
    on_ranks(2, write_zero3, run := f"{folder}/run")
    os.environ["DS_ACCELERATOR"] = "cpu"
    commands = {
        "ours": [
            "-m",
            "anyshard",
            "convert",
            run,
            f"{folder}/ours",
            "--to",
            "huggingface",
            "--json",
        ],
        "theirs": [f"{run}/zero_to_fp32.py", run, f"{folder}/theirs", "--safe_serialization"],
    }
    runs = {name: [] for name in commands}
    for _ in range(3):
        for name, arguments in commands.items():
            shutil.rmtree(f"{folder}/{name}", ignore_errors=True)
            os.sync()
            runs[name].append(command(*arguments))
    found, expected = (
        safetensors.torch.load_file(f"{folder}/{name}/model.safetensors") for name in runs
    )
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    (ours, peak), (theirs, their_peak) = (
        map(statistics.median, zip(*each, strict=True)) for each in runs.values()
    )
    size = sum(file.stat().st_size for file in Path(run).rglob("*.pt"))
    rows = [
        ["time", ms(ours), ms(theirs), f"{theirs / ours:.2f}x", "2x", verdict(theirs >= 2 * ours)],
        ["peak memory", mib(peak), mib(their_peak), "", "500 MiB", verdict(peak < 500 * MIB)],
    ]
    header = ["", "anyshard", "zero_to_fp32", "ratio", "target", ""]
    show(f"A ZeRO-3 run of {size / 1e9:.1f} GB to a Hugging Face folder", header, rows)


def main():
    for measure in (one_process, zero3):
        with tempfile.TemporaryDirectory() as folder:
            measure(folder)


if __name__ == "__main__":
    main()
