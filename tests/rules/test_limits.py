"""Rules are quick, or are refused."""

import random
import re
import time

import pytest

from anyshard.rules import Dequantize, Fuse, Ignore, Pad, Quantize, Rename, Split, Unstack, resolve
from anyshard.rules.patterns import Pattern


@pytest.mark.parametrize("blank", ["*", "{n}"])
@pytest.mark.parametrize("key", ["a" * 60, "b" + "a" * 500])
def test_a_pattern_with_many_blanks_is_quick(blank, key):
    start = time.process_time()
    assert list(resolve([Ignore(f"{blank}a" * 6 + "*b")], {key: (1,)}).views) == [key]
    assert time.process_time() - start < 0.5


def test_many_blanks_match_as_a_regular_expression_does():
    rng = random.Random(0)
    for _ in range(3000):
        tokens = [rng.choice(["*", "*", f"{{n{i}}}", "a", "b", "."]) for i in range(7)]
        parts = ("(.*)" if t == "*" else "([^.]+)" if t[0] == "{" else re.escape(t) for t in tokens)
        key = "".join(rng.choices("aab.", k=rng.randrange(12)))
        wanted, found = re.fullmatch("".join(parts), key), Pattern("".join(tokens)).match(key)
        assert (wanted and wanted.groups()) == (None if found is None else tuple(found.values()))


@pytest.mark.parametrize(
    "rules, text",
    [
        ([Rename("{a}", "{a}{a}")] * 40, "characters"),
        ([Fuse(["*", "*"], "*")] * 40, "parts"),
        ([Split("*", ["*a", "*b"], dim=1)] * 40, "parts"),
        ([Pad("w", size=10**12), Unstack("w", "w.{n}")], "tensors"),
        ([Pad("w", size=size) for size in range(3, 43)], "use fewer"),
        ([Quantize("w", "s", dtype="int8"), Dequantize("w", "s")] * 40, "use fewer"),
    ],
)
def test_rules_that_double_their_work_are_refused(rules, text):
    start = time.process_time()
    assert (
        text in resolve(rules, {"w": (2, 0) if isinstance(rules[0], Split) else (2,)}).problems[0]
    )
    assert time.process_time() - start < 2
