"""What an operator costs on a ShardedTensor and on a DTensor, and what a random fill costs."""

import torch
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor

import anyshard as ash
from benchmarks import harness

CALLS = 500
OPERATORS = {
    "x + y": lambda x, y: x + y,
    "x * 2": lambda x, y: x * 2,
    "x.sqrt()": lambda x, y: x.sqrt(),
    "x.add_(y, alpha=0.5)": lambda x, y: x.add_(y, alpha=0.5),
    "x.addcmul_(y, y)": lambda x, y: x.addcmul_(y, y),
}


def both(full, mesh):
    return (
        ash.distribute_tensor(full, mesh, [Shard(0)], src_data_rank=None),
        distribute_tensor(full.clone(), mesh.to_torch(), [Shard(0)], src_data_rank=None),
    )


def repeated(operator, x, y):
    def run():
        for _ in range(CALLS):
            operator(x, y)

    return run


def tiny(mesh):
    rows = []
    for name, operator in OPERATORS.items():
        pairs = list(zip(*(both(torch.rand(8, 4), mesh) for _ in range(2)), strict=True))
        times = harness.medians([repeated(operator, *pair) for pair in pairs], repeats=21)
        ours, theirs = (operator(*pair).full_tensor() for pair in pairs)
        assert torch.equal(ours, theirs)
        rows.append((name, *(time / CALLS for time in times)))
    return rows


def training(mesh):
    """The optimizer's share of a step, for a model of 100 small parameters."""
    models = list(zip(*(both(torch.rand(8, 4), mesh) for _ in range(100)), strict=True))
    models = [[nn.Parameter(x) for x in model] for model in models]
    for model in models:
        for p in model:
            p.grad = p.detach().cos()
    rows = []
    for style in ("loop", "foreach", "fused"):
        flags = {"foreach": False} if style == "loop" else {style: True}
        steps = [torch.optim.AdamW(model, **flags).step for model in models]
        rows.append((f"AdamW, {style}, 100 parameters", *harness.medians(steps)))
    clips = [lambda model=model: nn.utils.clip_grad_norm_(model, 1.0) for model in models]
    rows.append(("clip_grad_norm_, 100 parameters", *harness.medians(clips)))
    for ours, theirs in zip(*models, strict=True):
        torch.testing.assert_close(ours.to_local(), theirs.to_local())
        torch.testing.assert_close(ours.grad.to_local(), theirs.grad.to_local())
    return rows


def fills(mesh):
    rows = []
    for dim in (0, 1):
        x = ash.distribute_tensor(torch.empty(4096, 4096), mesh, [Shard(dim)], src_data_rank=None)
        plain = torch.empty_like(x.to_local())
        times = harness.medians([x.normal_, plain.normal_], repeats=5, warmups=1)
        assert abs(x.std().item() - 1) < 0.01
        rows.append((f"normal_, 4096 x 4096, Shard({dim})", *times))
    return rows


def measure():
    mesh = ash.init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    return tiny(mesh), training(mesh), fills(mesh)


def main():
    operators, steps, draws = harness.on_ranks(2, measure)
    harness.show(
        "Operators on an 8 x 4 tensor, 2 ranks. Target: no more than on a DTensor",
        ["operator", "anyshard", "DTensor", "speed-up", "target"],
        [
            (
                name,
                f"{a * 1e6:.1f} us",
                f"{b * 1e6:.1f} us",
                f"{b / a:.2f}x",
                harness.verdict(a <= b),
            )
            for name, a, b in operators
        ],
    )
    for title, peer, rows in [
        ("Optimizers and clipping, 2 ranks", "DTensor", steps),
        ("Random fills, 2 ranks", "a plain tensor of the local size", draws),
    ]:
        harness.show(
            title,
            ["work", "anyshard", peer, "speed-up"],
            [(name, harness.ms(a), harness.ms(b), f"{b / a:.2f}x") for name, a, b in rows],
        )


if __name__ == "__main__":
    main()
