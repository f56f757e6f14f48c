"""Rules that map one model's names and shapes to another's, for any `rules=` argument."""

from anyshard.planner.rules import Fuse, Ignore, Rename, Split, Stack, Transpose

__all__ = ["Fuse", "Ignore", "Rename", "Split", "Stack", "Transpose"]
