"""`ElasticSampler` gives one sequence of global batches, and a right mean, at any size."""

import itertools

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import anyshard as ash
from tests.support.jobs import on_ranks


def epochs(sampler, loader=None):
    while True:
        yield from sampler.batches(loader)


def take(sampler, count, loader=None):
    return list(itertools.islice(epochs(sampler, loader), count))


@pytest.mark.parametrize("options", [{}, {"drop_last": True}, {"shuffle": False}])
@on_ranks(3, 4, transports=["auto"])
def test_the_ranks_shares_make_the_batches_of_one_rank(rank, options):
    alone = ash.ElasticSampler(23, batch_size=7, seed=5, group=ash.LOCAL, **options)
    shares = [None] * dist.get_world_size()
    dist.all_gather_object(shares, take(ash.ElasticSampler(23, batch_size=7, seed=5, **options), 9))
    for (batch, weight), parts in zip(take(alone, 9), zip(*shares, strict=True), strict=True):
        assert weight == 1 and [i for indices, w in parts if w for i in indices] == batch
        means = [w * sum(indices) / len(indices) for indices, w in parts]
        assert sum(means) / len(parts) == pytest.approx(sum(batch) / len(batch))


def test_each_epoch_has_every_sample_once_in_a_new_order_that_never_changes():
    sampler = ash.ElasticSampler(10, batch_size=4, seed=1)
    first, second = ([i for batch, _ in sampler.batches() for i in batch] for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(10)) and first != second
    assert (len(sampler), sampler.epoch, sampler.step) == (3, 2, 6)
    assert first == [0, 9, 3, 4, 5, 7, 8, 6, 1, 2]


@pytest.mark.parametrize("workers", [0, 2])
def test_it_resumes_in_mid_epoch_though_the_loader_has_fetched_ahead(tmp_path, workers):
    def make():
        sampler = ash.ElasticSampler(40, batch_size=3, seed=2)
        loader = DataLoader(range(40), batch_sampler=sampler, num_workers=workers)
        return sampler, loader

    expected, before = [batch for batch, _ in take(make()[0], 20)], torch.get_rng_state()
    sampler, loader = make()
    seen = take(sampler, 5, loader)
    ash.save({"data": sampler}, tmp_path)
    sampler, loader = make()
    ash.load(tmp_path, into={"data": sampler})
    seen += take(sampler, 15, loader)
    assert [batch.tolist() for batch, _ in seen] == expected
    assert torch.equal(torch.get_rng_state(), before)


def test_a_load_within_the_loop_takes_effect_at_once():
    sampler = ash.ElasticSampler(12, batch_size=2, shuffle=False)
    loader = DataLoader(range(12), batch_sampler=sampler, num_workers=1, persistent_workers=True)
    seen, saved = [], None
    for batch, _ in sampler.batches(loader):
        seen.append(int(batch[0]))
        if len(seen) == 1:
            saved = sampler.state_dict()
        if len(seen) == 3:
            sampler.load_state_dict(saved)
    assert seen == [0, 2, 4, 2, 4, 6, 8, 10]


def test_a_load_at_the_last_batch_does_not_add_an_epoch():
    sampler = ash.ElasticSampler(6, batch_size=2)
    for _ in itertools.islice(sampler.batches(), 10):
        sampler.load_state_dict(sampler.state_dict())
    assert sampler.step == 3


def test_what_would_lose_or_repeat_samples_is_refused():
    sampler = ash.ElasticSampler(12, batch_size=2)
    with pytest.raises(ash.MismatchError, match="batch_size=2, and now has 3"):
        ash.ElasticSampler(12, batch_size=3).load_state_dict(sampler.state_dict())
    with pytest.raises(ValueError, match="does not read this sampler"):
        next(sampler.batches(DataLoader(range(12))))
    with pytest.raises(ValueError, match="in_order"):
        next(sampler.batches(DataLoader(range(12), batch_sampler=sampler, in_order=False)))
    next(iter(DataLoader(range(12), batch_sampler=sampler)))
    with pytest.raises(ValueError, match=r"sampler\.batches\(loader\)"):
        sampler.state_dict()
    with pytest.raises(ValueError, match="no batch"):
        ash.ElasticSampler(3, batch_size=4, drop_last=True)
