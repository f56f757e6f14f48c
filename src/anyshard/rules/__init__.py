"""Rules that map one model's names and shapes to another's, for any `rules=` argument.

They apply in order, each to the names that the ones before it left. In a pattern, `*` stands for
any text, and `{name}` for one part between dots. Nothing is copied: `resolve` turns the rules into
maps from boxes of sources to boxes of targets, and into transforms for what must be computed.
"""

from anyshard.rules.computing import Dequantize, Pad, Quantize
from anyshard.rules.files import Rules as Rules
from anyshard.rules.files import as_rules as as_rules
from anyshard.rules.kinds import Fuse, Ignore, Rename, Split, Stack, Transpose, Unstack
from anyshard.rules.kinds import Rule as Rule
from anyshard.rules.resolution import Resolution as Resolution
from anyshard.rules.resolution import resolve as resolve
from anyshard.rules.views import View as View

__all__ = [
    "Dequantize",
    "Fuse",
    "Ignore",
    "Pad",
    "Quantize",
    "Rename",
    "Split",
    "Stack",
    "Transpose",
    "Unstack",
]
