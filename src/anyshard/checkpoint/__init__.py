"""Checkpoints: files as one more end of a move."""

from anyshard.checkpoint.exporting import export
from anyshard.checkpoint.loading import load
from anyshard.checkpoint.objects import PerRank
from anyshard.checkpoint.saving import async_save, save

__all__ = ["PerRank", "async_save", "export", "load", "save"]
