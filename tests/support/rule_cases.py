"""Two models, and the rules that map one to the other."""

import numpy as np

from anyshard.rules import Fuse, Ignore, Rename, Split, Stack, Transpose

RULES = (
    Rename("model.*", "*"),
    Ignore("*.mask"),
    Fuse(["h.{n}.q", "h.{n}.k", "h.{n}.v"], "h.{n}.qkv"),
    Transpose("*.qkv"),
    Split("*.gate_up", ["*.gate", "*.up"], dim=1),
    Stack("*.experts.{e}.w", "*.experts.w", dim=1),
    Split("*.experts.w", ["*.first", "*.rest"], dim=1, sizes=[1, 10]),
    Stack("scale.{i}", "scale"),
)


def two_models():
    shapes = {"q": (6, 5), "k": (2, 5), "v": (0, 5), "gate_up": (3, 7), "mask": (2,)}
    shapes |= {f"experts.{e}.w": (3, 2) for e in range(11)}
    rng = np.random.default_rng(0)
    old = {key: rng.integers(1, 99, shape).astype(float) for key, shape in shapes.items()}
    experts = np.stack([old[f"experts.{e}.w"] for e in range(11)], axis=1)
    new = {
        "qkv": np.concatenate([old["q"], old["k"], old["v"]]).T,
        "gate": old["gate_up"][:, :3],
        "up": old["gate_up"][:, 3:],
        "first": experts[:, :1],
        "rest": experts[:, 1:],
    }
    return (
        {f"model.h.0.{k}": v for k, v in old.items()}
        | {f"scale.{i}": np.array(i + 1.0) for i in (1, 0)},
        {f"h.0.{k}": v for k, v in new.items()} | {"scale": np.array([1.0, 2.0])},
    )
