"""Rules that map one model's names and shapes to another's, for any `rules=` argument.

They apply in order, each to the names that the ones before it left. In a pattern, `*` stands for
any text, and `{name}` for one part between dots. Nothing is copied: `resolve` turns the rules into
maps from boxes of sources to boxes of targets.
"""

from anyshard.rules.files import Rules as Rules
from anyshard.rules.files import as_rules as as_rules
from anyshard.rules.kinds import Fuse, Ignore, Rename, Split, Stack, Transpose
from anyshard.rules.kinds import Rule as Rule
from anyshard.rules.resolution import Resolution as Resolution
from anyshard.rules.resolution import resolve as resolve
from anyshard.rules.views import View as View

__all__ = ["Fuse", "Ignore", "Rename", "Split", "Stack", "Transpose"]
