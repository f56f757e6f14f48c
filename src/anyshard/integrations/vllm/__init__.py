"""The "anyshard" backend of vLLM's weight transfer, which vLLM finds by an entry point."""

from __future__ import annotations

from functools import cache
from typing import Any

from anyshard.runtime.imports import after_import


@cache
def register() -> None:
    """Every process of vLLM calls this, so it imports nothing before vLLM does."""
    after_import("vllm.distributed.weight_transfer.factory", _add_backend)
    after_import("vllm.v1.engine.core", _watch_core)


def _add_backend(module: Any) -> None:
    module.WeightTransferEngineFactory.register_engine("anyshard", f"{__name__}.backend", "Backend")
    module.WeightTransferTrainerFactory.register_engine("anyshard", f"{__name__}.trainer", "Sender")


def _watch_core(module: Any) -> None:
    from anyshard.integrations.vllm.core import watch_engines

    watch_engines()
