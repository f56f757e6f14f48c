"""The parts of the engines' plugins that need no engine."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import anyshard as ash
from anyshard.errors import UnsupportedError
from anyshard.integrations.engines.fit import Fit
from anyshard.integrations.engines.quantising import rules_like
from anyshard.integrations.engines.same_memory import in_the_same_memory
from anyshard.integrations.vllm.peers import Peers, Verdict
from anyshard.rules import Quantize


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


def test_engines_write_together_or_not_at_all(monkeypatch):
    monkeypatch.setenv("ANYSHARD_TIMEOUT", "0.2")
    store = dist.HashStore()
    engines = [Peers(store, index, 3) for index in range(3)]

    def outcomes(some):
        with ThreadPoolExecutor(3) as pool:
            meetings = [pool.submit(engine.meet, True) for engine in some]
        return [meeting.exception() is None for meeting in meetings]

    assert outcomes(engines[:2]) == [False, False]
    assert outcomes(engines[2:]) == [False]  # which was in a forward pass
    monkeypatch.setenv("ANYSHARD_TIMEOUT", "60")
    assert outcomes(engines) == outcomes(engines) == [True] * 3


def test_a_new_kernel_takes_the_memory_of_the_first():
    def kernel(value):
        scales = (torch.full((2,), value), torch.full((3,), -value))
        return SimpleNamespace(experts=SimpleNamespace(scales=scales), value=value)

    method = SimpleNamespace(kernel=kernel(1.0))
    captured, method.kernel.workspace = method.kernel.experts.scales, torch.zeros(1)
    workspace = weakref.ref(method.kernel.workspace)
    for value in (2.0, 3.0):
        with in_the_same_memory([method]):
            method.kernel = kernel(value)
        assert [each.tolist() for each in captured] == [[value] * 2, [-value] * 3]
        assert all(map(torch.Tensor.is_set_to, captured, method.kernel.experts.scales))
    assert method.kernel.value == 3 and workspace() is not None


@pytest.mark.parametrize("block", [(2, 4), (1, -1), None])
def test_the_rules_quantise_as_a_checkpoint_is_quantised(block, tmp_path):
    names = [f"layers.{n}.{part}.weight" for n in range(3) for part in ("up", "down", "norm")]
    weights = {name: torch.randn(4, 8) for name in names}
    rules = [
        Quantize(pattern, f"{pattern}_scale", block, torch.float8_e4m3fn)
        for pattern in ("*.up.weight", "layers.1.down.weight")
    ]
    config = {"quantization_config": {"weight_block_size": block == (2, 4) and list(block)}}
    ash.export(weights, tmp_path / "theirs", rules=rules, config=config)
    found = rules_like(str(tmp_path / "theirs"))
    ash.export(weights, tmp_path / "ours", rules=found, config=config)
    assert len(found) == 2
    assert ash.fingerprint(ash.load(tmp_path / "ours")) == ash.fingerprint(
        ash.load(tmp_path / "theirs")
    )


@pytest.mark.parametrize(
    ("dtype", "form"), [(torch.float8_e8m0fnu, None), (torch.uint8, None), (torch.float32, "ue8m0")]
)
def test_scales_that_are_powers_of_two_are_refused(dtype, form, tmp_path):
    weights = {
        "up.weight": torch.ones(4, 8).to(torch.float8_e4m3fn),
        "up.weight_scale_inv": torch.ones(2, 2).to(dtype),
    }
    settings = {"weight_block_size": [2, 4], "scale_fmt": form}
    ash.export(weights, tmp_path, config={"quantization_config": settings})
    with pytest.raises(UnsupportedError, match="powers of two"):
        rules_like(str(tmp_path))


def test_a_larger_mixture_is_refused_under_data_parallelism():
    def check(index, shares):
        Fit("vLLM", engines=2, position=index).check_shares(shares)

    check(0, {"mlp.experts.up_proj": 2 / 3})
    check(1, {"mlp.experts.up_proj": 1 / 3})
    for index, shares in [(0, {"mlp.experts.up_proj": 0.4}), (1, {"q_proj.weight": 0.5})]:
        with pytest.raises(ash.MismatchError, match="only a part"):
            check(index, shares)
