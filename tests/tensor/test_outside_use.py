"""A parameter that is used outside its unit's forward gives the unsharded result, or names it."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.experimental import implicit_replication

import anyshard as ash
from tests.support.jobs import DEVICE, on_devices, on_ranks
from tests.support.training import Net, assert_same, pair, squared, train, whole

two_ranks = on_devices(2, transports=["auto"])
both_modes = pytest.mark.parametrize("as_dtensor", [False, True])


class Child(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.matrix = nn.Parameter(torch.ones(4)), nn.Parameter(torch.eye(4))
        self.scale = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        return x @ self.matrix * self.weight * self.scale


class Parent(nn.Module):
    def __init__(self):
        super().__init__()
        self.child, self.bias = Child(), nn.Parameter(torch.zeros(4))

    def forward(self, x, use):
        return use(x + self.bias, self.child)


def family(as_dtensor, has_root=True):
    model = Parent().to(DEVICE)
    for module in (model.child, model)[: 1 + has_root]:
        ash.fully_shard(module, as_dtensor=as_dtensor)
    return model


def naming(name):
    return pytest.raises(RuntimeError, match=f"parameter '{name}' of .*Child")


def implicitly(x, child):
    with implicit_replication():
        return x * child.weight


USES = [
    ("weight", lambda x, c: x * c.weight),
    ("weight", lambda x, c: x * (1 + c.weight.float())),
    ("weight", lambda x, c: x * (1 - c.weight)),
    ("weight", lambda x, c: c.weight[None].expand(2, 4) + x),
    ("weight", lambda x, c: x * c.weight.detach()),
    ("weight", lambda x, c: x - c.weight.data),
    ("weight", lambda x, c: c.weight * x.mean()),
    ("weight", lambda x, c: (c.weight * 2).mul_(x)),
    ("weight", lambda x, c: (c.weight * 2).mul_(x.mean())),
    ("weight", lambda x, c: x.mul_(c.weight)),
    ("weight", lambda x, c: torch.cat([x, c.weight])),
    ("weight", lambda x, c: torch.where(x > 2, c.weight, 0)),
    ("weight", lambda x, c: F.layer_norm(x, (4,), c.weight)),
    ("weight", implicitly),
    ("matrix", lambda x, c: F.linear(x, c.matrix)),
    ("matrix", lambda x, c: F.embedding(x.long(), c.matrix)),
    ("(scale|weight)", lambda x, c: x.mean() * c.scale * c.weight),
]


@two_ranks
def test_a_shard_never_meets_a_batch(rank):
    x = torch.full((4,), 1.0 + 2 * rank, device=DEVICE)
    for has_root in (True, False):
        model = family(False, has_root)
        (1 - torch.ones_like(model.child.weight)).data.sum()
        for name, use in USES:
            for grad_mode in (torch.enable_grad, torch.no_grad):
                with grad_mode(), naming(name):
                    result = model(x, use)
                    # Outside any sharded module, it may wait until the ranks combine their shards.
                    assert not has_root
                    result.full_tensor()
    changed = family(False).double().to_empty(device=DEVICE).float()
    for each in (model, copy.deepcopy(model), changed):
        with naming("weight"):
            x * each.child.weight
        with torch.inference_mode(), naming("weight"):
            x * each.child.weight


@two_ranks
def test_a_rank_own_scalar_is_compared_when_the_shards_are_combined(rank):
    weight = family(False).child.weight.detach()
    own, common = (torch.tensor(value, device=DEVICE) for value in (1.0 + rank, 3.0))
    assert (weight * own).to_local().tolist() == [1 + rank] * 2
    for combine in (torch.sum, lambda x: (x + 1).full_tensor(), lambda x: x.gather(0)):
        with naming("weight"):
            combine(weight * own)
    assert (weight * common).sum().item() == 12


@two_ranks
def test_a_failed_step_leaves_no_exemption_behind(rank):
    model = family(False)
    with pytest.raises(ZeroDivisionError):
        torch.optim.SGD(model.parameters()).step(lambda: 1 / 0)
    with torch.no_grad(), naming("weight"):
        torch.full((4,), 1.0 + rank, device=DEVICE) * model.child.weight


@two_ranks
def test_pytorch_refuses_to_mix_a_dtensor_with_a_batch(rank):
    with pytest.raises(RuntimeError, match=r"mixed torch\.Tensor and DTensor"):
        family(True)(torch.ones(4, device=DEVICE), lambda x, c: x * c.weight)


@both_modes
@two_ranks
def test_a_replicas_gradient_must_be_the_same_on_every_rank(rank, as_dtensor):
    x = torch.full((4,), 1.0 + 2 * rank, device=DEVICE)
    uses = [
        lambda x, c: c(x).detach().sum() * c.scale.exp(),
        lambda x, c: (x.detach().sum() - c.scale).square(),
        lambda x, c: (x * c.scale.full_tensor()).sum(),
        lambda x, c: (x * c.weight.full_tensor()).sum(),
        lambda x, c: (x * c.weight.redistribute(placements=[Replicate()]).to_local()).sum(),
    ]
    if not as_dtensor:
        uses += [lambda x, c: c(x).sum() * c.scale.exp(), lambda x, c: (x.sum() - c.scale).square()]
        uses += [lambda x, c: (x * c.scale).sum(), lambda x, c: x.mul_(c.scale).sum()]
    for use in uses:
        with naming("(scale|weight)"):
            family(as_dtensor)(x, use).backward()

    model = family(as_dtensor)
    if rank == 0:  # as for a log
        model.child.scale * x.sum()
    model(x, lambda x, c: c(x).sum()).backward()
    assert whole(model.child.scale.grad) == 8


@both_modes
@two_ranks
def test_uses_that_mix_no_batches_work(rank, as_dtensor):
    def penalised(model, rank, step):
        penalty = sum(p.square().sum() for p in model.blocks.parameters())
        if as_dtensor and hasattr(penalty, "full_tensor"):
            penalty = penalty.full_tensor()
        return squared(model, rank, step) + 0.01 * penalty

    model, reference = pair(lambda: Net(depth=1), as_dtensor=as_dtensor)
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1) for m in (model, reference)]
    for step in range(2):
        penalised(model, rank, step).backward()
        (sum(penalised(reference, each, step) for each in range(2)) / 2).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same(model, reference)

    p, rate = model.first.weight, torch.tensor(1.0, device=DEVICE)
    full = whole(p).to(DEVICE)
    with implicit_replication():
        assert whole((p - full).abs().max()) == 0
    norm = p.detach().norm()
    norm = norm.redistribute(placements=[Replicate()])
    if rank == 0:  # so none of this may be collective
        norm / rate, p.detach() * rate
        with torch.no_grad(), implicit_replication():
            p.copy_(full), p.mul_(rate), p.data.mul_(torch.ones_like(full))
    train(model, reference, steps=1)
    if not as_dtensor:
        torch.save([p, model.state_dict()], file := io.BytesIO())
        assert b"the parameter" not in file.getvalue()


@two_ranks
def test_a_dtensor_shard_is_an_ordinary_one_between_forwards(rank):
    model, reference = pair(lambda: Net(depth=1), as_dtensor=True)
    train(model, reference, steps=1)
    assert all(type(p) is DTensor and "redistribute" not in vars(p) for p in model.parameters())


@two_ranks
def test_an_unsupported_operator_names_the_parameter(rank):
    model = family(as_dtensor=False)
    matrix = model.child.matrix
    for use in (matrix.inverse, lambda: matrix.data.cumsum(0), matrix.tolist):
        with pytest.raises(ash.AnyshardError, match=r"parameter 'matrix' of .*as_dtensor=True"):
            use()
    with naming("matrix") as caught:
        torch.ones(4, device=DEVICE) @ matrix
    assert "as_dtensor" not in str(caught.value)
    matrix.grad = torch.ones_like(matrix)
    remedies = {torch.optim.Muon: "as_dtensor=True", torch.optim.Adafactor: "another optimizer"}
    for kind, remedy in remedies.items():
        with pytest.raises(ash.AnyshardError, match=f"parameter 'matrix' of .*{remedy}"):
            kind([matrix]).step()


@both_modes
@on_ranks(2, transports=["auto"])
def test_resizing_sharded_embeddings_names_them(rank, as_dtensor):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1)
    model = ash.fully_shard(GPT2LMHeadModel(config).to(DEVICE), as_dtensor=as_dtensor)
    for by_mean in (True, False):
        named = None if as_dtensor else r"parameter 'transformer\.wte\.weight' of GPT2"
        with pytest.raises(RuntimeError, match=named):
            model.resize_token_embeddings(10, mean_resizing=by_mean)
