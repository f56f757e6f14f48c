"""Random fills, `torch.nn.init`, and `materialize`."""

import copy
import math
import random
import time
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import anyshard as ash
from anyshard.runtime import (
    c10d_private,
)
from anyshard.tensor.operators import fills, shared_seed
from tests.support import oracle
from tests.support.jobs import DEVICE, Job, on_accelerators, on_devices, on_ranks, run_on_shared_job
from tests.support.operators import check
from tests.support.tensors import sliced, world_mesh

FILLS = [
    lambda x: x.normal_(1, 2),
    lambda x: x.uniform_(-1, 1),
    lambda x: x.random_(3, 99),
    lambda x: x.exponential_(2),
    lambda x: x.bernoulli_(0.3),
    lambda x: nn.init.trunc_normal_(x, a=-0.5, b=0.5),
    lambda x: nn.init.trunc_normal_(x, a=1, b=1.1),
    lambda x: x.normal_(generator=torch.Generator(x.device).manual_seed(torch.initial_seed())),
    lambda x: torch.randn_like(x, dtype=torch.bfloat16),
    lambda x: torch.randint_like(x, 5, 50) + torch.rand_like(x),
    lambda x: torch.normal(torch.ones_like(x), 2.0),
    lambda x: torch.bernoulli(torch.full_like(x, 0.5)),
    lambda x: nn.functional.dropout(torch.ones_like(x)),
]


def blank(shape, sharding, device=DEVICE):
    return ash.distribute_tensor(torch.zeros(shape, device=device), sharding, src_data_rank=None)


def alone(fill, shape, seed, device=DEVICE):
    """What a fill gives on a mesh of this rank only."""
    torch.manual_seed(seed)
    return fill(blank(shape, ash.Sharding.replicated([dist.get_rank()]))).to_local()


@on_devices(4, transports=["auto"])
def test_a_fill_depends_on_the_first_ranks_seed_and_not_on_the_sharding(rank):
    rng = random.Random(0)
    for i in range(8 * len(FILLS)):
        shape = rng.choice([(300, 270), (70000,), (3, 200, 150)]) if i % 5 == 0 else None
        shape = shape or oracle.random_shape(rng)
        sharding = oracle.random_sharding(rng, shape, mesh := oracle.random_mesh(rng, 4))
        fill = FILLS[i % len(FILLS)]
        expected = alone(fill, shape, i + mesh.ranks[0])
        torch.manual_seed(i + rank)
        check(fill(blank(shape, sharding)), expected, i)


@on_devices(1)
def test_the_values_are_fresh_and_well_distributed(rank):
    x = blank((512, 1024), ash.Sharding.replicated([0]))
    torch.manual_seed(0)
    a, b = (x.normal_().to_local().clone() for _ in range(2))
    assert abs(a.mean()) < 0.005 and abs(a.std() - 1) < 0.005 and abs((a * b).mean()) < 0.005
    tiles = a.view(4, 128, 4, 256).transpose(1, 2).reshape(16, -1)
    assert (tiles.corrcoef().cpu() - torch.eye(16)).abs().max() < 0.025
    assert nn.init.trunc_normal_(x, a=-1, b=1).abs().max() <= 1
    assert x.std().item() == pytest.approx(0.5396, abs=0.002)


@on_ranks(2, transports=["auto"])
def test_the_cost_follows_the_local_part(rank):
    for dim in (0, 1):
        shape, drawn = [512, 512], []
        shape[dim] = 1 << 30
        sharding = ash.Sharding(ash.Mesh([0, 1]), [ash.Shard(dim, sizes=[512, (1 << 30) - 512])])
        if rank == 0:  # the other rank's part is two terabytes
            x = ash.ShardedTensor.from_local(torch.empty(512, 512), sharding, shape=shape)
            fills._fill(x, "count", lambda tile, _, n=drawn: n.append(tile.numel()), None)
            assert sum(drawn) == 512 * 512 + 1
    with pytest.raises(RuntimeError, match="std"):
        sliced(torch.zeros(1), world_mesh(device=DEVICE), ash.Shard(0)).normal_(0, -1)


def fills_out_of_step(rank):
    shared_seed.PATIENCE = 0.5
    x = sliced(torch.zeros(4, 3), world_mesh(device=DEVICE), ash.Replicate())

    def all_agree(seed):
        expected = alone(torch.Tensor.normal_, (4, 3), seed)
        torch.manual_seed(seed + rank)
        assert torch.equal(x.normal_().to_local(), expected)

    for i, meet in enumerate([dist.barrier, x.full_tensor]):
        if rank == 0:
            x.normal_(), x.normal_(), nn.init.trunc_normal_(x)
        meet()
        all_agree(10 + i)
        meet()
        if rank == 1:
            with pytest.warns(RuntimeWarning, match="rank 1 goes on alone") as told:
                x.normal_(), x.normal_(), nn.init.trunc_normal_(x)
            assert len(told) == 1
        meet()
        all_agree(20 + i)

    for sender, receiver in [(0, 1), (1, 2), (1, 2)]:  # these make ranks count differently
        if rank in (sender, receiver):
            (dist.send if rank == sender else dist.recv)(torch.ones(1), sender + receiver - rank)
        all_agree(30 + sender)
        all_agree(40 + sender)

    x.full_tensor()
    torch.manual_seed(rank)
    if rank == 0:
        time.sleep(2)
        with pytest.raises(ash.MismatchError, match="same seed"):
            x.uniform_()
    else:
        warnings.simplefilter("ignore")  # whichever rank gives up first warns
        x.uniform_()


def test_a_fill_on_one_rank_does_not_hang_or_put_later_ones_out_of_step():
    with Job(3) as job:
        job.run(fills_out_of_step)


def keys_in_the_store():
    dist.barrier()
    count = c10d_private.default_store().num_keys()
    dist.barrier()
    return count


def many_fills(rank):
    mesh, seeds = world_mesh(device=DEVICE), range(0, 4500, 500)
    tensors = [sliced(torch.zeros(size), mesh, ash.Replicate()) for size in range(1, 10)]
    expected = [alone(torch.Tensor.normal_, (1 + seed % 9,), seed) for seed in seeds]
    tensors[0].full_tensor()
    before, drawn = keys_in_the_store(), []
    for i in range(4500):
        torch.manual_seed(i + rank)
        x = tensors[i % 9].normal_()
        if i in seeds:
            drawn.append(x.to_local().clone())
    assert keys_in_the_store() == before
    torch.testing.assert_close(drawn, expected, rtol=0, atol=0)

    for _ in range(3):  # fills that the others never make
        for _ in range(20 * (rank == 0)):
            x.uniform_()
        x.full_tensor()
    x.normal_()
    assert keys_in_the_store() == before


@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.integration)])
def test_fills_leave_nothing_in_the_store(size):
    with Job(size) as job:
        job.run(many_fills)


@on_devices(3, transports=["auto"])
def test_initialisers(rank):
    mesh = world_mesh(device=DEVICE)
    for placement in (ash.Shard(0), ash.Shard(1), ash.Flat()):
        for shape in ((4, 7), (7, 4)):
            x = nn.Parameter(sliced(torch.zeros(shape), mesh, placement))
            torch.manual_seed(rank)
            q = nn.init.orthogonal_(x, 2).full_tensor().detach()
            torch.testing.assert_close(
                q @ q.T if shape[0] == 4 else q.T @ q, 4 * torch.eye(4, device=DEVICE)
            )
            for init in (nn.init.xavier_normal_, nn.init.kaiming_uniform_):
                expected = alone(init, shape, 0)
                torch.manual_seed(rank)
                check(init(x).detach(), expected)
            check(nn.init.eye_(x).detach(), torch.eye(*shape))
            torch.manual_seed(0)
            zeros = (nn.init.sparse_(x, 0.5).full_tensor() == 0).sum(0)
            assert zeros.tolist() == [math.ceil(shape[0] / 2)] * shape[1]
        kernel = sliced(torch.ones(4, 4, 3), mesh, placement)
        check(nn.init.dirac_(kernel), nn.init.dirac_(torch.ones(4, 4, 3)))
    if rank:
        with pytest.raises(ash.MismatchError, match="other indices"):
            x.data[torch.tensor([rank])] = 0
    else:
        x.data[torch.tensor([rank])] = 0


def shard(model, mesh):
    made = {}
    for module in model.modules():
        for name, p in module.named_parameters(recurse=False):
            placement = ash.Shard(0) if p.ndim else ash.Replicate()
            made.setdefault(p, nn.Parameter(sliced(p.data, mesh, placement), p.requires_grad))
            setattr(module, name, made[p])
    return model


class Toy(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 4, padding_idx=5)
        self.linear, self.norm = nn.Linear(4, 6), nn.BatchNorm1d(6)
        self.attention = nn.MultiheadAttention(4, 2)
        self.head = nn.Linear(4, 7, bias=False)
        self.head.weight = self.embed.weight
        self.scale = nn.Parameter(torch.ones(()), requires_grad=False)
        self.register_buffer("steps", torch.arange(3), persistent=False)

    def reset_parameters(self):
        self.scale.data.fill_(2)
        self.steps = torch.arange(3)


def materialized_toy(rank):
    torch.manual_seed(rank)
    with torch.device("meta"):
        model = shard(Toy(), world_mesh(device=DEVICE))
        before = list(model.parameters())
        assert ash.materialize(model) is model
    assert list(map(id, before)) == list(map(id, model.parameters()))
    assert model.head.weight is model.embed.weight and not model.scale.requires_grad
    assert model.steps.tolist() == [0, 1, 2] and model.norm.running_var.tolist() == [1] * 6
    return {name: p.full_tensor().tolist() for name, p in model.named_parameters()}


def test_one_seed_gives_the_same_model_at_every_size():
    first, *others = (w for n in (1, 2, 3) for w in run_on_shared_job(n, "auto", materialized_toy))
    assert others == [first] * 5
    assert [not any(row) for row in first["embed.weight"]] == [i == 5 for i in range(7)]
    assert len(set(map(tuple, first["linear.weight"]))) == 6 and first["scale"] == 2


class Forgetful(nn.Module):
    def __init__(self):
        super().__init__()
        self.fine = nn.Linear(2, 2)
        self.never, self.partly, self.scaled = (nn.Parameter(torch.ones(2)) for _ in range(3))
        self.register_buffer("mask", torch.ones(3, dtype=torch.bool), persistent=False)
        self.register_buffer("ids", torch.arange(3))

    def reset_parameters(self):
        self.partly[0] = 1
        self.scaled.mul_(2)


@on_devices(3, transports=["auto"])
def test_every_rank_names_what_nothing_initialised(rank):
    with torch.device("meta"):
        model = shard(Forgetful(), world_mesh(device=DEVICE))
    with pytest.raises(ash.AnyshardError) as caught:
        ash.materialize(model)
    named = [line.split()[0] for line in str(caught.value).splitlines()[1:]]
    assert named == ["never", "partly", "scaled", "mask", "ids"]
    assert model.never.is_meta and model.mask.is_meta
    kept = model.fine.weight.full_tensor()

    with pytest.raises((ZeroDivisionError, ash.AnyshardError), match="division by zero"):
        ash.materialize(model, init=lambda module: 1 / rank)

    def ones(module):
        for tensor in (*module.parameters(), *module.buffers()):
            tensor.fill_(1)

    ash.materialize(model, init=ones)
    assert torch.equal(model.fine.weight.full_tensor(), kept)
    assert model.partly.full_tensor().tolist() == [1, 1] and model.mask.all()


@on_devices(2, transports=["auto"])
def test_dtensors_and_plain_parameters(rank):
    mesh = world_mesh(device=DEVICE)
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4), nn.Linear(4, 4), nn.Linear(4, 4))
    model[3].weight = model[2].weight
    reference = weakref.ref(model[2].weight)  # which prevents a swap
    parallelize_module(model, mesh.to_torch(), {"0": ColwiseParallel(), "1": RowwiseParallel()})
    first = model[0].weight
    torch.manual_seed(0)
    ash.materialize(model)
    assert model[0].weight is first and model[3].weight is model[2].weight is not reference()
    expected = alone(lambda x: nn.init.kaiming_uniform_(x, 5**0.5), (6, 4), 0)
    assert torch.equal(first.full_tensor(), expected)
    model(torch.ones(2, 4, device=DEVICE)).sum().backward()
    assert all(p.grad is not None for p in model.parameters())


@on_devices(2, transports=["auto"])
def test_transformers_models(rank):
    import transformers as hf

    sizes = {"vocab_size": 50, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 64}
    tokens = {"pad_token_id": 3, "bos_token_id": 1, "eos_token_id": 2}
    llama = hf.LlamaConfig(**sizes, **tokens, intermediate_size=24, tie_word_embeddings=True)
    for kind, config in [
        (hf.LlamaForCausalLM, llama),
        (hf.GPT2LMHeadModel, hf.GPT2Config(**sizes, **tokens, n_positions=32)),
        (hf.BertForMaskedLM, hf.BertConfig(**sizes, intermediate_size=24)),
        (hf.T5ForConditionalGeneration, hf.T5Config(**sizes, d_kv=8, d_ff=24, num_layers=1)),
    ]:
        torch.manual_seed(0)
        real = kind(config).to(DEVICE)
        with torch.device("meta"):
            model, loaded = shard(kind(config), world_mesh(device=DEVICE)), kind(config)
        ash.materialize(model)
        assert dict(model.named_parameters()).keys() == dict(real.named_parameters()).keys()
        for (name, p), x in zip(real.named_parameters(), model.parameters(), strict=True):
            full = x.full_tensor()
            assert torch.equal(full == 0, p == 0), name
            assert full.std().item() == pytest.approx(p.std().item(), rel=0.4), name
        loaded.load_state_dict(real.state_dict(), assign=True)
        weights = {name: p.clone() for name, p in real.named_parameters()}
        ash.materialize(loaded)  # only the non-persistent buffers are left
        torch.testing.assert_close(dict(real.named_parameters()), weights, rtol=0, atol=0)
        for ours in (model, loaded):
            torch.testing.assert_close(dict(ours.named_buffers()), dict(real.named_buffers()))


@on_devices(2, transports=["auto"])
def test_a_model_that_was_sharded_on_meta_trains_like_a_whole_one(rank):
    def build():
        model = nn.Sequential(nn.Embedding(7, 5, padding_idx=6), nn.Linear(5, 5), nn.Linear(5, 7))
        model[2].weight = model[0].weight
        return model

    torch.manual_seed(rank)
    with torch.device("meta"):
        model = build()
        ash.fully_shard(model[1])
        ash.fully_shard(model)
    ash.materialize(model)
    whole = build().to(DEVICE)
    whole.load_state_dict(ash.full_state_dict(model, rank=None))
    assert model[2].weight is model[0].weight and not whole[0].weight[6].any()
    for twin in (model, whole):
        scaler, optimizer = torch.amp.GradScaler(DEVICE), torch.optim.SGD(twin.parameters(), 1)
        for _ in range(3):
            twin.load_state_dict(copy.deepcopy(twin.state_dict()))
            scaler.scale(twin(torch.arange(6, device=DEVICE)).square().mean()).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(twin.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    torch.testing.assert_close(ash.full_state_dict(model, rank=None), whole.cpu().state_dict())


@on_accelerators(2)
def test_on_an_accelerator(rank):
    mesh = world_mesh(device=DEVICE)
    for fill in FILLS:
        for placement in (ash.Shard(0), ash.Shard(1), ash.Flat()):
            expected = alone(fill, (301, 270), 0)
            torch.manual_seed(rank)
            x = fill(blank((301, 270), ash.Sharding(mesh, [placement])))
            assert torch.equal(x.full_tensor(), expected)
    with torch.device("meta"):
        model = shard(Toy(), mesh)
    ash.materialize(model)
    assert {t.device.type for t in (*model.parameters(), *model.buffers())} == {DEVICE}
