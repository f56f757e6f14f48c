import json
import random

import numpy as np
import pytest
import torch

import anyshard as ash
from anyshard.rules import Fuse, Ignore, Rename, Split, Stack, Transpose, as_rules, resolve
from tests.support import oracle
from tests.support.jobs import on_ranks
from tests.support.rule_cases import RULES, two_models
from tests.support.tensors import assert_holds, from_oracle, ramp

TOML = """
[[rules]]
rename = "model.*"
to = "*"

[[rules]]
fuse = ["*.q", "*.k"]
to = "*.qk"
dim = 1
"""
IN_TOML = (Rename("model.*", "*"), Fuse(["*.q", "*.k"], "*.qk", 1))


@on_ranks(1, 4)
def test_rules_apply_between_any_shardings(rank):
    rng, (old, new) = random.Random(0), two_models()
    world = torch.distributed.get_world_size()
    for _ in range(12):
        common = oracle.random_mesh(rng, world)

        def sharded(values, common=common):
            mesh = common if rng.random() < 0.6 else oracle.random_mesh(rng, world)
            sharding = oracle.random_sharding(rng, values.shape, mesh)
            return from_oracle(values, sharding, rng.choice([torch.float32, torch.float64]))

        sources = {key: sharded(values) for key, values in old.items()}
        targets = {key: sharded(np.full(values.shape, -5.0)) for key, values in new.items()}
        ash.transfer(sources, into=targets, rules=RULES, max_buffer_bytes=1024)
        for key, values in new.items():
            assert_holds(targets[key], values)


@on_ranks(2, transports=["auto"])
def test_ranks_need_the_same_rules_and_in_place_is_safe(rank):
    square = {"w": ramp(3, 3)}
    with pytest.raises(ash.MismatchError, match=r"rules - rank 0: \[\]; rank 1: \[Transpose"):
        ash.transfer(square, into=square, rules=[Transpose("w")] * rank)
    ash.transfer(square, into=square, rules=[Transpose("w")])
    assert torch.equal(square["w"], ramp(3, 3).T)
    with pytest.raises(ash.MismatchError, match=r"Rename.*matches nothing\n.*is it 'w'"):
        ash.transfer(square, into={"model.w": ramp(3, 3)}, rules=[Rename("v", "model.w")])


def test_missing_unexpected_and_ignored():
    found = resolve(
        [Ignore("*.mask")], {"a.mask": (1,), "x": (), "y": ()}, {"b.mask": (), "y": (), "z": ()}
    )
    assert (list(found.views), found.missing, found.unexpected) == (["y"], ["z"], ["x"])


@pytest.mark.parametrize(
    ("rule", "text"),
    [
        (Fuse(["e.0", "e.1"], "f"), "there is no 'e.1'"),
        (Fuse(["a", "b"], "f"), r"(2, 3), (2, 4) differ"),
        (Stack("e.{i}", "e"), "there is no number 1"),
        (Split("a", ["x", "y"], dim=1), "don't make 3"),
        (Split("a", ["x", "y"], dim=2), "no dim 2"),
        (Rename("a", "b"), "a second tensor the name 'b'"),
        (Transpose("c"), "matches no name"),
    ],
)
def test_rules_that_cannot_apply(rule, text):
    (problem,) = resolve([rule], {"a": (2, 3), "b": (2, 4), "e.0": (1,), "e.2": (1,)}).problems
    assert text in problem


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: Rename(r"layer\.(\d+)", "x"), "not a regular expression"),
        (lambda: Rename("a.{i}", "b.{j}"), "a blank that"),
        (lambda: Fuse("*.q", "*.qkv"), "a list of patterns"),
        (lambda: Stack("*.{e}", "*.{e}"), "exactly one blank"),
        (lambda: as_rules([{"rename": "a"}]), "rule 1, rename, takes to"),
        (lambda: as_rules([Ignore("a"), {"drop": "a"}]), "rule 2 must be one of"),
        (lambda: as_rules(Ignore("a")), "in a list"),
        (lambda: as_rules("absent.toml"), "absent.toml"),
    ],
)
def test_malformed_rules(make, text):
    with pytest.raises(ash.AnyshardError, match=text):
        make()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r", "  \n\t"])
def test_files_read_the_same_however_they_were_saved(tmp_path, encoding, line_end):
    listed = [
        {"rename ": " model.*", "to": "* "},
        {"fuse": ["*.q ", "*.k"], "to": "*.qk", "dim": 1},
    ]
    texts = {
        "a.toml": TOML,
        "b.TOML": TOML.replace(" = ", "\N{NO-BREAK SPACE}= "),
        "c.json": json.dumps(listed, indent=1),
        "d.txt": json.dumps({"rules": listed}, indent=1),
    }
    for name, text in texts.items():
        (tmp_path / name).write_bytes(text.replace("\n", line_end).encode(encoding))
        assert as_rules(tmp_path / name) == IN_TOML


@pytest.mark.parametrize("dim", [0, 1])
def test_an_interleaved_split_takes_each_groups_share_and_a_fuse_undoes_it(dim, tmp_path):
    qkv = ramp(18, 5)
    groups = qkv.view(3, 6, 5).split([4, 1, 1], dim=1)
    parts = {
        name: part.flatten(0, 1).movedim(0, dim) for name, part in zip("qkv", groups, strict=True)
    }
    ash.save({"qkv": qkv.movedim(0, dim)}, tmp_path)
    split = Split("qkv", list("qkv"), dim, sizes=[12, 3, 3], interleaved=3)
    torch.testing.assert_close(dict(ash.load(tmp_path, rules=[split])), parts)
    fuse = Fuse(list("qkv"), "again", dim, interleaved=3)
    assert torch.equal(ash.load(tmp_path, rules=[split, fuse])["again"], qkv.movedim(0, dim))
    with pytest.raises(ash.MismatchError, match="can't be shared among 2 groups"):
        ash.load(tmp_path, rules=[Split("qkv", list("qkv"), dim, [12, 3, 3], interleaved=2)])
