"""The "anyshard" handler of SGLang's `plugin_weight_update`, which it finds by an entry point."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any

from anyshard import patches
from anyshard.errors import PeerError
from anyshard.runtime.imports import after_import

HANDLER = "anyshard"


@cache
def register() -> None:
    """Every process of SGLang calls this, so it imports nothing before SGLang does."""
    after_import("sglang.srt.managers.scheduler_components.weight_updater", _add_handler)
    after_import("sglang.srt.model_loader.loader", _note_forms)


def _add_handler(module: Any) -> None:
    from anyshard.integrations.sglang.scheduler import handling

    patches.SGLANG_UPDATES.try_install(handling)


def _note_forms(module: Any) -> None:
    from anyshard.integrations.sglang.served import noting_forms

    patches.SGLANG_FORMS.try_install(noting_forms)


def update_weights(
    engine: Any,
    *,
    init_info: Mapping[str, Any] | None = None,
    update_info: Mapping[str, Any] | None = None,
    commit: bool = False,
) -> str:
    """For an `sglang.Engine`, what the route `/plugin_weight_update` does for a server.

    With `init_info` it connects to a publisher, and with `update_info` it takes a version. `commit`
    puts a staged one in place. Returns SGLang's message, or raises `PeerError` with it.
    """
    from sglang.srt.managers.io_struct import PluginWeightUpdateReqInput

    payload = {"init_info": init_info, "update_info": update_info, "commit": commit}
    request = PluginWeightUpdateReqInput(handler=HANDLER, payload=payload)
    reply = engine.loop.run_until_complete(engine.tokenizer_manager.plugin_weight_update(request))
    if not reply.success:
        raise PeerError(reply.message)
    return str(reply.message)
