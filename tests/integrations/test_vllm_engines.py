"""What data-parallel engines of a mixture of experts decide, which needs no vLLM."""

import pytest
import torch.distributed as dist

import anyshard as ash
from anyshard.integrations.engines.fit import Fit
from anyshard.integrations.vllm.peers import Peers, Verdict


def test_no_engine_computes_until_all_have_one_version():
    store = dist.HashStore()
    first, second = Peers(store, 0, 2), Peers(store, 1, 2)
    assert first.verdict() is Verdict.SAME
    second.post(None, is_torn=False)  # it has timed out, while the first is still pulling
    assert second.verdict() is Verdict.PENDING
    first.post(1, is_torn=False)
    assert first.verdict() is second.verdict() is Verdict.MIXED
    second.post(1, is_torn=False)
    assert first.verdict() is second.verdict() is Verdict.SAME
    first.post(2, is_torn=False)
    second.post(None, is_torn=True)
    assert first.verdict() is Verdict.MIXED


def test_a_larger_mixture_is_refused_under_data_parallelism():
    def check(index, shares):
        Fit("vLLM", engines=2, position=index).check_shares(shares)

    check(0, {"mlp.experts.up_proj": 2 / 3})
    check(1, {"mlp.experts.up_proj": 1 / 3})
    for index, shares in [(0, {"mlp.experts.up_proj": 0.4}), (1, {"q_proj.weight": 0.5})]:
        with pytest.raises(ash.MismatchError, match="only a part"):
            check(index, shares)
