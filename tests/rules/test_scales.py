"""No rule or cast changes what a quantised weight's scales mean."""

import itertools
import random
from contextlib import suppress

import pytest
import torch
from safetensors.torch import load_file

import anyshard as ash
from anyshard.rules import (
    Dequantize,
    Fuse,
    Pad,
    Quantize,
    Rename,
    Split,
    Stack,
    Transpose,
    Unstack,
    resolve,
)
from tests.support.engines import ends

FP8 = torch.float8_e4m3fn
FUSE = [Fuse(["a", "b"], "w"), Fuse(["a_scale", "b_scale"], "w_scale")]


def quantise(block):
    return Quantize("{n}", "{n}_scale", block, FP8)


def problems(rules, **shapes):
    return " ".join(resolve(rules, shapes).problems)


@pytest.mark.parametrize("rows", list(itertools.product((3, 4, 6, 8), (3, 4, 5))))
def test_fused_parts_give_the_weight_or_an_error(rows):
    parts = {"a": torch.rand(rows[0], 4) + 1, "b": (torch.rand(rows[1], 4) + 1) * 9}
    weight = torch.cat(list(parts.values()))
    target = {"w": weight.to(FP8), "w_scale": torch.zeros(-(-len(weight) // 4), 1)}
    rules = [quantise((4, 4)), *FUSE]
    if rows[0] % 4:
        with pytest.raises(ash.MismatchError, match="Quantize after"):
            ash.transfer(parts, into=target, rules=rules)
    else:
        ash.transfer(parts, into=target, rules=rules)
        scales = target["w_scale"].repeat_interleave(4, 0)[: len(weight)]
        torch.testing.assert_close(target["w"].float() * scales, weight, rtol=0.07, atol=0)


def test_what_parts_values_from_their_scales_is_refused():
    blocks, stored = quantise((4, 4)), {"a_scale": (2, 2), "b_scale": (2, 2)}
    cut = [Split("a", ["x", "y"], sizes=[2, 6]), Split("a_scale", ["x_scale", "y_scale"])]
    crossed = [Split("a", ["x", "y"]), Split("a_scale", ["y.scale", "x.scale"])]
    unnamed = [FUSE[0], Fuse(["s", "t"], "u"), Dequantize("w", "u", (4, 4))]
    for number, found in enumerate(
        [
            problems([blocks, Transpose("a")], a=(8, 8)),
            problems([quantise((1, -1)), Transpose("a")], a=(8, 8)),
            problems([blocks, Transpose("a_scale")], a=(8, 8)),
            problems([blocks, *cut], a=(8, 8)),
            problems([blocks, *crossed, Rename("{n}", "{n}.weight")], a=(8, 8)),
            problems([blocks, Pad("a", size=12)], a=(8, 8)),
            problems(
                [blocks, FUSE[0], Fuse(["b_scale", "a_scale"], "w_scale")], a=(4, 4), b=(4, 4)
            ),
            problems([quantise(None), FUSE[0]], a=(4, 4), b=(4, 4)),
            problems([blocks, *FUSE, Dequantize("w", "w_scale", (4, 4))], a=(3, 4), b=(3, 4)),
            problems([blocks, Dequantize("a", "a_scale", (3, 4))], a=(6, 4)),
            problems(FUSE, a=(6, 8), b=(8, 8), **stored),
            problems(FUSE, a=(3, 4), b=(3, 4), a_scale=(1, 1), b_scale=(1, 1)),
            problems([Transpose("a")], a=(8, 8), **stored),
            problems(unnamed, a=(3, 4), b=(3, 4), s=(1, 1), t=(1, 1)),
        ]
    ):
        assert "another block's scale" in found, number


def test_what_keeps_them_together_is_allowed():
    blocks, rows = quantise((4, 4)), quantise((1, -1))
    stack = [Rename("{n}_scale", "s.{n}"), Stack("s.{n}", "s"), Stack("{n}", "w")]
    unstack = [Unstack("a", "{e}.w"), Unstack("a_scale", "{e}.w_scale")]
    each = [Rename("a_scale", "s.0"), Rename("b_scale", "s.1"), Stack("s.{n}", "s"), FUSE[0]]
    for found in [
        problems([blocks, Transpose("*")], a=(7, 10)),
        problems([rows, *FUSE], a=(3, 4), b=(5, 4)),
        problems([rows, Transpose("a")], a=(3, 4)),
        problems([blocks, Pad("a", multiple=4)], a=(6, 4)),
        problems([blocks, Pad("a", size=12), Pad("a_scale", size=3, value=1)], a=(6, 4)),
        problems([blocks, *stack], **{"0": (6, 6), "1": (6, 6)}),
        problems([blocks, *unstack], a=(3, 6, 6)),
        problems([quantise(None), *each], a=(8, 4), b=(2, 4)),
        problems([quantise(None), Split("a", ["x", "y"])], a=(8, 4)),
        problems([blocks, *FUSE, Dequantize("w", "w_scale", (4, 4))], a=(4, 4), b=(3, 4)),
        problems(FUSE, a=(256, 256), b=(576, 256), a_scale=(2, 2), b_scale=(5, 2)),
        problems(FUSE, a=(3, 4), b=(5, 4), a_scale=(3,), b_scale=(5,)),
        problems([Rename("*", "x.*")], a=(6, 100), a_scale=(2, 7)),
    ]:
        assert not found


@pytest.mark.parametrize(
    "values, scales",
    [
        (torch.float8_e5m2, torch.float32),
        (torch.int8, torch.float32),
        (FP8, torch.float16),
        (FP8, torch.float8_e8m0fnu),
    ],
)
def test_a_cast_that_rounds_values_or_scales_is_refused(values, scales, tmp_path):
    source = {"w": torch.ones(2, 2).to(FP8), "w_scale": torch.tensor([3e-9])}
    target = {"w": torch.empty(2, 2, dtype=values), "w_scale": torch.empty(1, dtype=scales)}
    ash.export(source, tmp_path)
    with pytest.raises(ash.MismatchError, match="rounds it"):
        ash.transfer(source, into=target)
    with pytest.raises(ash.MismatchError, match="rounds it"):
        ash.load(tmp_path, into=target)


def test_another_weights_scale_is_no_reason_to_refuse():
    source = {"a": torch.ones(2).to(FP8), "b": torch.ones(2).to(FP8), "b_scale": torch.ones(())}
    ash.transfer(source, into=(target := {"a": torch.zeros(2)}))
    assert target["a"].tolist() == [1, 1]
    source = {"mask": torch.ones(2).byte(), "logit_scale": torch.ones(())}
    ash.transfer(source, into={key: t.bfloat16() for key, t in source.items()})


def test_a_dtype_leaves_scales_alone_under_any_new_name(tmp_path):
    source = {"w": torch.ones(2, 2).to(FP8), "w_scale": torch.tensor([8.005])}
    options = {"rules": [Rename("w_scale", "s")], "dtype": torch.bfloat16}
    ash.export(source, tmp_path, **options)
    with ends() as (pub, sub):
        pub.publish(source)
        for found in (load_file(tmp_path / "model.safetensors"), dict(sub.stream(**options))):
            assert found["w"].dtype == FP8 and torch.equal(found["s"], source["w_scale"])


def test_a_stream_joins_parts_in_a_dtype_that_holds_them_all():
    with ends() as (pub, sub):
        pub.publish({"a": torch.ones(1).bfloat16(), "b": torch.tensor([8.005])})
        assert torch.equal(dict(sub.stream(rules=FUSE))["w"], torch.tensor([1, 8.005]))
        pub.publish({"a": torch.ones(1).to(FP8), "b": torch.tensor([1000.0])})
        with pytest.raises(ash.MismatchError, match="Dequantize the parts"):
            dict(sub.stream(rules=FUSE))


@pytest.mark.parametrize("is_stored", [False, True])
def test_random_rearrangements_give_the_weight_or_an_error(is_stored):
    """A reader that knows the block gets from the result what it would from the parts."""
    rng, accepted = random.Random(0), 0

    def weight_of(state, key):
        values, scales = state[key].float(), state[f"{key}_scale"]
        scales = scales.repeat_interleave(4, 0).repeat_interleave(4, 1)
        return values * scales[: values.shape[0], : values.shape[1]]

    def blank(key, shape):
        grid = [-(-size // 4) for size in shape]
        return {key: torch.empty(shape, dtype=FP8), f"{key}_scale": torch.empty(grid)}

    for _ in range(100):
        width, flips = rng.choice([4, 7, 8]), rng.choice([[], [], ["w"], ["w_scale"], ["w*"]])
        wide = {key: torch.randn(rng.choice([3, 4, 6, 8]), width) for key in "ab"}
        stored = blank("a", wide["a"].shape) | blank("b", wide["b"].shape)
        ash.transfer(wide, into=stored, rules=[quantise((4, 4))])
        wanted = torch.cat([weight_of(stored, key) for key in "ab"])
        wanted = wanted.t() if flips in (["w"], ["w*"]) else wanted
        scales = Fuse(
            rng.choice([["a_scale", "b_scale"]] * 3 + [["b_scale", "a_scale"]]), "w_scale"
        )
        rules = [quantise((4, 4))] * (not is_stored) + [FUSE[0], scales, *map(Transpose, flips)]
        with suppress(ash.MismatchError):
            ash.transfer(
                stored if is_stored else wide, target := blank("w", wanted.shape), rules=rules
            )
            assert torch.equal(weight_of(target, "w"), wanted)
            accepted += 1
    assert accepted > 15
