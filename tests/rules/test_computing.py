"""`Quantize`, `Dequantize`, `Pad` and `Unstack`, wherever rules apply."""

import itertools
import json
import random

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

import anyshard as ash
from anyshard import Shard
from anyshard.cli import main
from anyshard.rules import (
    Dequantize,
    Fuse,
    Ignore,
    Pad,
    Quantize,
    Stack,
    Transpose,
    Unstack,
    as_rules,
)
from tests.support.jobs import on_devices, on_ranks
from tests.support.random_layouts import anyhow, assert_same, blank
from tests.support.tensors import ramp, sliced, world_mesh

FP8 = torch.float8_e4m3fn


def blocks(shape, block):
    """Each block's place among the scales, and its slices."""
    steps = [1] * (len(shape) - len(block)) + [*block]
    steps = [size if step == -1 else step for size, step in zip(shape, steps, strict=True)]
    grid = [-(-size // step) for size, step in zip(shape, steps, strict=True)]
    places = list(itertools.product(*map(range, grid)))
    return grid, [
        (at, tuple(slice(i * step, (i + 1) * step) for i, step in zip(at, steps, strict=True)))
        for at in places
    ]


def quantized(weight, block, dtype=FP8):
    grid, cuts = blocks(weight.shape, block)
    top = torch.finfo(dtype).max if dtype.is_floating_point else 127
    values, scales = weight.float() * 0, torch.zeros(grid)
    for at, cut in cuts:
        scales[at] = weight[cut].float().abs().max() / top
        if scales[at]:
            values[cut] = (weight[cut].float() / scales[at]).clamp(-top, top)
    return (values if dtype.is_floating_point else values.round()).to(dtype), scales


def dequantized(values, scales, block):
    weight = values.float()
    for at, cut in blocks(values.shape, block)[1]:
        weight[cut] *= scales[at]
    return weight


def random_case(seed):
    """Weights, the rules that quantise them and undo that, and the results of both."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    wide, narrow, back, there, again = {}, {}, {}, [], []
    for key in "abc":
        shape = [rng.choice([1, 3, 8, 13]) for _ in range(rng.randint(1, 3))]
        block = [rng.choice([-1, -1, 1, 2, 4, 5]) for _ in range(rng.randint(1, len(shape)))]
        weight = torch.randn(shape, generator=generator) * 10 ** rng.randint(-3, 3)
        weight[0] *= rng.random() < 0.5
        wide[key] = weight.to(rng.choice([torch.float32, torch.bfloat16]))
        pair = quantized(wide[key], block, rng.choice([FP8, torch.float8_e5m2, torch.int8]))
        narrow[key], narrow[f"{key}_scale"] = pair
        back[key] = dequantized(*pair, block).to(wide[key].dtype)
        there.append(Quantize(key, f"{key}_scale", block, pair[0].dtype))
        again.append(Dequantize(key, f"{key}_scale", block, wide[key].dtype))
    return rng, [(wide, there, narrow), (narrow, again, back), (wide, there + again, back)]


@on_devices(3, transports=["auto"])
@pytest.mark.parametrize("way", ["transfer", "load", "export", "pull"])
def test_the_result_is_the_same_under_every_sharding(rank, way, tmp_path):
    with ash.Publisher("tcp://127.0.0.1:0") as pub, ash.Subscriber(pub.address) as sub:
        for seed in range(4):
            rng, cases = random_case(seed + 10 * len(way) + ord(way[0]))
            for number, (before, rules, after) in enumerate(cases):
                source, target = anyhow(rng, before), anyhow(rng, blank(after))
                options = {"rules": rules, "max_buffer_bytes": rng.choice([8192, 1 << 20])}
                folder = tmp_path / f"{seed} {number}"
                if way == "transfer":
                    ash.transfer(source, into=target, **options)
                elif way == "load":
                    ash.save(source, folder)
                    ash.load(folder, into=target, **options)
                elif way == "export":
                    ash.export(source, folder, **options)
                    target = load_file(folder / "model.safetensors")
                else:
                    pub.publish(source)
                    sub.pull(target, verify=bool(seed % 2), delta=seed > 1, **options)
                assert_same(target, after)


def test_scales_for_a_tensor_or_for_rows_follow_their_targets_shape():
    weight = torch.randn(6, 10)
    for shape, block in [((), (-1, -1)), ((1,), (-1, -1)), ((6,), (1, -1)), ((6, 1), (1, -1))]:
        target = {"w": torch.empty(6, 10, dtype=torch.int8), "s": torch.empty(shape)}
        ash.transfer({"w": weight}, into=target, rules=[Quantize("w", "s")])
        values, scales = quantized(weight, block, torch.int8)
        assert_same(target, {"w": values, "s": scales.view(shape)})
        ash.transfer(target, into=(back := {"w": torch.empty(6, 10)}), rules=[Dequantize("w", "s")])
        assert_same(back, {"w": dequantized(values, scales, block)})


@on_devices(2, transports=["auto"])
def test_rules_before_and_after_quantising(rank):
    rng, q, k = random.Random(0), ramp(6, 5), -ramp(3, 5)
    rules = [
        Fuse(["q", "k"], "w"),
        Pad("w", multiple=4),
        Quantize("w", "s", (4, 2)),
        Transpose("*"),
    ]
    values, scales = quantized(torch.cat([q, k, torch.zeros(3, 5)]), (4, 2))
    after = {"w": values.t(), "s": scales.t()}
    ash.transfer(anyhow(rng, {"q": q, "k": k}), into=(t := anyhow(rng, blank(after))), rules=rules)
    assert_same(t, after)


@on_devices(3, transports=["auto"])
def test_padding_and_unstacking(rank, tmp_path):
    rng, experts, embed = random.Random(1), ramp(3, 4, 2), ramp(5, 3)
    source = anyhow(rng, {"experts.w": experts, "embed": embed, "none": ramp(0, 2)})
    after = {f"experts.{i}.w": experts[:, i] for i in range(4)} | {
        "embed": torch.nn.functional.pad(embed, (0, 1, 0, 3), value=-1),
        "none": torch.zeros(2, 2),
    }
    rules = [Unstack("experts.w", "experts.{e}.w", 1), Pad("embed", value=-1), Pad("none")]
    ash.transfer(source, into=(target := anyhow(rng, blank(after))), rules=rules)
    assert_same(target, after)
    ash.save(source, tmp_path / "saved")
    ash.load(tmp_path / "saved", into=(target := anyhow(rng, blank(after))), rules=rules)
    assert_same(target, after)
    rules = [rules[0], Stack("experts.{e}.w", "experts.w"), Pad("embed", size=6), Ignore("none")]
    ash.export(source, tmp_path / "exported", rules=rules)
    wanted = {"experts.w": experts.transpose(0, 1), "embed": torch.cat([embed, torch.zeros(1, 3)])}
    assert_same(load_file(tmp_path / "exported/model.safetensors"), wanted)


@on_ranks(2, transports=["auto"])
def test_a_block_fp8_checkpoint_loads_into_a_bfloat16_model(rank, tmp_path):
    torch.manual_seed(0)
    values, scales = quantized(torch.randn(200, 300), (128, 128))
    stored = {"0.weight": values, "0.weight_scale_inv": scales, "1.weight": ramp(200).bfloat16()}
    save_file(stored, path := tmp_path / f"{rank}.safetensors")
    dist.barrier()
    path = path.with_name("0.safetensors")
    layers = torch.nn.Linear(300, 200, bias=False), torch.nn.RMSNorm(200)
    model = ash.fully_shard(torch.nn.Sequential(*layers).bfloat16())
    ash.load(path, into=model, rules=[Dequantize("*.weight", "*.weight_scale_inv", (128, 128))])
    weight = dequantized(values, scales, (128, 128)).bfloat16()
    assert_same(model.state_dict(), {"0.weight": weight, "1.weight": stored["1.weight"]})
    with pytest.raises(ash.MismatchError, match="Dequantize"):
        ash.load(path, into=model, rules=[Ignore("*_scale_inv")])


@on_ranks(2, transports=["auto"])
def test_only_quantised_bytes_reach_a_subscriber(rank):
    mesh, weight = world_mesh(), ramp(64, 256)
    after = dict(zip("ws", quantized(weight, (48, 48)), strict=True))
    target = {key: sliced(full, mesh, Shard(1)) for key, full in blank(after).items()}
    with ash.Publisher("tcp://127.0.0.1:0") as pub, ash.Subscriber(pub.address) as sub:
        pub.publish({"w": sliced(weight, mesh, Shard(0))})
        sub.pull(target, rules=[Quantize("w", "s", (48, 48))], verify=True)
        assert_same(target, after)
        assert 0 <= sub.bytes_received - 64 * 256 // 2 <= 128
        rules = [Quantize("w", "s", (48, 48), FP8)]
        assert_same(dict(sub.stream(rules=rules, dtype=torch.bfloat16, again=True)), after)


@pytest.mark.parametrize("dtype", [FP8, torch.int8])
def test_a_cast_that_leaves_a_scale_out_is_refused(dtype):
    target = {"w": torch.empty(4, 4, dtype=dtype), "w_scale": torch.ones(())}
    with ash.Publisher("tcp://127.0.0.1:0") as pub, ash.Subscriber(pub.address) as sub:
        pub.publish(source := {"w": torch.randn(4, 4).bfloat16()})
        with pytest.raises(ash.MismatchError, match="Quantize"):
            sub.pull(target, rules=[Ignore("w_scale")], verify=True)
        with pytest.warns(UserWarning, match="Quantize"):  # the target may have no scale at all
            sub.pull({"w": target["w"]}, verify=True)
    with pytest.raises(ash.MismatchError, match="Quantize"):
        ash.transfer(source, into=target, rules=[Ignore("w_scale")])


def test_a_dtype_leaves_quantised_weights_and_their_scales_alone(tmp_path):
    values, scales = quantized(torch.randn(4, 4), (1, -1))
    state = {"a.weight": values, "a.weight_scale": scales, "b.weight": torch.randn(3)}
    wanted = state | {"b.weight": state["b.weight"].bfloat16()}
    with ash.Publisher("tcp://127.0.0.1:0") as pub, ash.Subscriber(pub.address) as sub:
        pub.publish(state)
        assert_same(dict(sub.stream(dtype=torch.bfloat16)), wanted)
    ash.export(state, tmp_path / "model", dtype=torch.bfloat16)
    assert_same(load_file(tmp_path / "model/model.safetensors"), wanted)


@on_ranks(2, transports=["auto"])
def test_what_cannot_be_computed_is_refused_on_every_rank(rank):
    mesh, weight = world_mesh(), ramp(4, 4)
    narrow = {"w": torch.zeros(4, 4, dtype=FP8), "s": torch.zeros(2, 2)}
    spoiled = weight.where(weight != 16, torch.nan)
    for source, target, rules, text in [
        ({"w": spoiled}, narrow, [Quantize("w", "s", (2, 2))], "infinity or a NaN"),
        ({"w": weight}, narrow, [Quantize("w", "s")], "give block"),
        ({"w": weight}, narrow, [Quantize("w", "s", (3, 1))], "shape"),
        ({"w": weight}, narrow, [Quantize("w", "s", (2, 2), "int8")], "one float8 or int8"),
        ({"w": weight}, {"w": narrow["w"]}, [Quantize("w", "s")], "nothing takes its scales"),
        (narrow, {"w": weight}, [Dequantize("w", "s", (1, 2))], r"needs scales of shape \(4, 2\)"),
        ({"w": weight}, narrow, [Quantize("v", "s")], "matches no name"),
        (
            narrow | {"s": ramp(1, 4)},
            {"w": weight},
            [Dequantize("w", "s", (1, -1))],
            "needs scales",
        ),
        ({"w": weight}, {"w": ramp(5, 4).long()}, [Pad("w", value=0.5)], "padded with 0.5"),
        ({"w": weight}, {"w": ramp(5, 4).byte()}, [Pad("w", value=-1)], "padded with -1"),
        (
            {"w": narrow["w"]},
            {"w": ramp(5, 4).to(FP8)},
            [Pad("w", value=-torch.inf)],
            "padded with",
        ),
        ({"w": weight}, {"w": ramp(3, 4)}, [Pad("w")], "cannot grow"),
        ({"w": weight}, {"w": ramp(5, 5)}, [Pad("w", dim=0)], "shape"),
    ]:
        source = {key: sliced(full, mesh, Shard(0)) for key, full in source.items()}
        with pytest.raises(ash.AnyshardError, match=text):
            ash.transfer(source, into=target, rules=rules)


def test_tiny_weights_survive_float16_scales():
    weight, target = ramp(8) * 1e-6, {"w": torch.empty(8, dtype=FP8), "s": torch.empty(()).half()}
    ash.transfer({"w": weight}, into=target, rules=[Quantize("w", "s")])
    torch.testing.assert_close(target["w"].float() * target["s"].float(), weight, rtol=0.07, atol=0)


def test_a_dequantised_folder_does_not_claim_to_be_float8(tmp_path):
    state = dict(zip(["a.weight", "a.weight_scale"], quantized(ramp(2, 2), (-1, -1)), strict=True))
    config = {"quantization_config": {"quant_method": "fp8"}}
    for rules in ([], [Dequantize("*.weight", "*.weight_scale")]):
        ash.export(state, tmp_path / "model", rules=rules, config=config)
        assert ("fp8" in (tmp_path / "model/config.json").read_text()) == (not rules)


def test_rule_files_and_the_command_line(tmp_path):
    rules = [
        Unstack("e", "e.{n}", -1),
        Pad("e.*", 0, multiple=4, value=1.5),
        Quantize("e.{n}", "s.{n}", (None,), torch.int8),
        Dequantize("e.0", "s.0", [-1], torch.float16),
    ]
    (path := tmp_path / "rules.json").write_text(
        json.dumps({"rules": [r.to_data() for r in rules]})
    )
    assert list(as_rules(path)) == rules
    ash.save({"e": (stacked := ramp(3, 2))}, tmp_path / "saved")
    words = ["convert", tmp_path / "saved", tmp_path / "out", "--to", "hf", "--rules", path]
    with pytest.raises(SystemExit, match="0"):
        main(list(map(str, words)))
    first, second = (
        quantized(torch.cat([column, torch.tensor([1.5])]), (-1,), torch.int8)
        for column in stacked.t()
    )
    wanted = {"e.0": dequantized(*first, (-1,)).half(), "e.1": second[0], "s.1": second[1]}
    assert_same(load_file(tmp_path / "out/model.safetensors"), wanted)
