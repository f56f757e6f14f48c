"""`ash.Muon` gives the bits that `torch.optim.Muon` gives on whole matrices."""

import inspect
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import anyshard as ash
from anyshard.optim import muon
from anyshard.optim.owners import MatrixLayout, assign_owners
from tests.support.jobs import DEVICE, in_both_modes, on_devices, run_on_shared_job
from tests.support.training import Net, assert_same, pair, squared, whole

AUTO = ["auto"]
R, S = ash.Replicate(), ash.Shard
OPTIONS = [
    {},
    {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 3, "weight_decay": 0.0},
]


def matrices(model):
    return [p for p in model.parameters() if p.ndim == 2]


def test_it_takes_pytorchs_arguments():
    ours, theirs = (inspect.signature(kind).parameters for kind in (ash.Muon, torch.optim.Muon))
    assert [(n, p.default) for n, p in ours.items()][:-1] == [
        (n, p.default) for n, p in theirs.items()
    ]
    with pytest.raises(ValueError, match=r"'bias' is torch.float32 of shape \(2,\).*AdamW"):
        ash.Muon(nn.Linear(2, 2).named_parameters())
    for bad in ({"lr": -1}, {"adjust_lr_fn": "other"}, {"ns_steps": 100}):
        with pytest.raises(ValueError, match=next(iter(bad))):
            ash.Muon([torch.zeros(2, 2)], **bad)


@on_devices(4, transports=("auto", "collectives"))
def test_any_layout_and_stacked_experts(rank):
    mesh = ash.init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("a", "b"))
    layouts = [
        ((9, 5), mesh, [S(0), S(0)]),
        ((3, 11), mesh, [R, S(1)]),
        ((6, 6), mesh, [ash.Flat(), R]),
        ((7, 4), mesh["b"], [S(0)]),
        ((3, 6, 4), mesh, [S(0), S(0)]),
        ((3, 5, 7), mesh, [S(0), S(2)]),
        ((4, 5, 3), mesh, [R, S(0)]),
        ((2, 5, 3), mesh, [R, ash.Flat()]),
        ((2, 4, 3), None, None),
    ]
    for options, cap in zip(OPTIONS, (1 << 20, 512), strict=True):
        torch.manual_seed(0)
        wholes = [torch.randn(shape).to(DEVICE) for shape, _, _ in layouts]

        def spread(x, layout):
            return x.clone() if layout[1] is None else ash.distribute_tensor(x, *layout[1:])

        ours = [nn.Parameter(spread(x, each)) for x, each in zip(wholes, layouts, strict=True)]
        theirs = [[nn.Parameter(m) for m in x.view(-1, *x.shape[-2:])] for x in wholes]
        optimizers = [
            ash.Muon(ours, lr=0.1, max_buffer_bytes=cap, **options),
            torch.optim.Muon([m for stack in theirs for m in stack], lr=0.1, **options),
        ]
        for step in range(3):
            for index, (p, stack) in enumerate(zip(ours, theirs, strict=True)):
                gradient = torch.randn(p.shape).to(DEVICE)
                is_used = (step, index) != (1, 0)
                p.grad = spread(gradient, layouts[index]) if is_used else None
                for m, each in zip(stack, gradient.view(-1, *p.shape[-2:]), strict=True):
                    m.grad = each if is_used else None
            for optimizer in optimizers:
                optimizer.step()
        for p, expected in zip(ours, wholes, strict=True):
            torch.testing.assert_close(whole(p), expected.cpu())


@in_both_modes(3, transports=AUTO)
def test_each_matrix_has_one_owner_and_ranks_must_have_the_same_gradients(rank):
    model, reference = pair()
    optimizer = ash.Muon(matrices(model), lr=0.1)
    squared(model, rank, 0).backward()
    for ours, theirs in zip(matrices(model), matrices(reference), strict=True):
        theirs.grad = ours.grad.full_tensor()
    with mock.patch.object(muon, "_orthogonalise", side_effect=muon._orthogonalise) as spy:
        optimizer.step()
    torch.optim.Muon(matrices(reference), lr=0.1).step()
    assert_same(model, reference)
    dist.all_reduce(count := torch.tensor(spy.call_count))
    assert count == len(matrices(model)) and spy.call_count >= 2

    if rank == 1:
        model.last.weight.grad = None
    with pytest.raises(ash.MismatchError, match="the matrices that have gradients"):
        optimizer.step()
    ash.barrier()
    assert_same(model, reference)


def take_steps(rank, folder, steps, as_dtensor):
    model, _ = pair(as_dtensor=as_dtensor)
    state = {"model": model, "optimizer": ash.Muon(matrices(model), lr=0.1)}
    if steps[0]:
        ash.load(folder, into=state)
    for step in steps:
        for p in matrices(model):
            p.grad = (p.detach() * (step + 1)).sin()
        state["optimizer"].step()
    ash.save(state, folder)


def test_it_resumes_at_another_size(tmp_path):
    run_on_shared_job(3, "auto", take_steps, tmp_path, [0, 1], as_dtensor=False)
    run_on_shared_job(2, "auto", take_steps, tmp_path, [2, 3], as_dtensor=True)
    torch.manual_seed(0)
    optimizer = torch.optim.Muon(matrices(reference := Net()), lr=0.1)
    for step in range(4):
        for p in matrices(reference):
            p.grad = (p.detach() * (step + 1)).sin()
        optimizer.step()
    torch.testing.assert_close(ash.load(tmp_path)["model"], dict(reference.state_dict()))


@pytest.mark.parametrize("size", [2, 8, 1024])
def test_owners_are_balanced_within_the_room(size):
    rng, room = random.Random(size), 1 << 26
    sharding = ash.Sharding(ash.Mesh(list(range(size))), [S(0)])
    shapes = [(2048, 2048), (512, 2048), (8192, 2048), (2048, 8192)]
    layouts = [MatrixLayout(rng.choice(shapes), sharding) for _ in range(20 * size)]
    rounds = assign_owners(layouts, range(size), room)
    assert sorted(index for owners in rounds for index in owners) == list(range(len(layouts)))
    duration = 0
    for owners in rounds:
        costs, owned = [0] * size, [0] * size
        for index, rank in owners.items():
            costs[rank] += layouts[index].cost
            owned[rank] += layouts[index].nbytes
        assert max(owned) <= room
        duration += max(costs)
    assert duration <= 1.15 * sum(layout.cost for layout in layouts) / size
