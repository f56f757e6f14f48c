"""Rules that map one model's names and shapes to another's.

They apply in order, each to the names that the ones before it left. In a pattern, `*` stands for
any text, and `{name}` for one part between dots. Nothing is copied: `resolve` turns the rules into
links from boxes of sources to boxes of targets.
"""

from anyshard.planner.rules.files import Rules, as_rules
from anyshard.planner.rules.kinds import Fuse, Ignore, Rename, Rule, Split, Stack, Transpose
from anyshard.planner.rules.resolution import Resolution, resolve
from anyshard.planner.rules.views import View

__all__ = [
    "Fuse",
    "Ignore",
    "Rename",
    "Resolution",
    "Rule",
    "Rules",
    "Split",
    "Stack",
    "Transpose",
    "View",
    "as_rules",
    "resolve",
]
