"""An update in one of SGLang's schedulers, each of which is also a worker.

The whole update is one request, so no step of the engine comes between its parts, and a trainer
that dies leaves nothing open.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
import torch.distributed as dist

from anyshard.errors import AnyshardError, InvalidValueError
from anyshard.geometry.mesh import Mesh
from anyshard.integrations.engines.options import InitInfo, UpdateInfo, parsed
from anyshard.integrations.engines.receiver import Receiver, torn_message
from anyshard.integrations.engines.releases import require_release
from anyshard.integrations.sglang import HANDLER
from anyshard.integrations.sglang.served import SglangModel

log = logging.getLogger("sglang.anyshard")

OLDEST = NEWEST = (1, 0)


class _Payload(msgspec.Struct, forbid_unknown_fields=True):
    init_info: Any = None
    update_info: Any = None
    commit: bool = False


def handling(handle_others: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Wraps `plugin_weight_update`, so that it takes anyshard's requests too."""

    def plugin_weight_update(manager: Any, request: Any) -> Any:
        if request.handler != HANDLER:
            return handle_others(manager, request)
        from sglang.srt.distributed.communication_op import control_request_all_gather_object
        from sglang.srt.managers.io_struct import PluginWeightUpdateReqOutput

        receiver: Receiver = manager._plugin_state.setdefault(HANDLER, Receiver(log))
        receiver.landed, error = None, None
        try:  # an exception would end the engine
            _take_steps(manager, receiver, parsed(request.payload, _Payload, "payload"))
        except AnyshardError as caught:
            error = str(caught)
        except Exception as caught:
            log.exception("the weight update failed")
            error = repr(caught)
        outcomes = control_request_all_gather_object((error, receiver.landed, receiver.is_torn))
        errors, versions, are_torn = zip(*outcomes, strict=True)
        error = next(filter(None, errors), None)
        receiver.is_torn = any(are_torn) or len(set(versions)) > 1
        if receiver.is_torn:
            _fail_requests(manager.scheduler, torn_message(error or "an earlier error"))
        elif receiver.landed is not None:
            _serve_again(manager, request.weight_version or str(receiver.landed))
        version = receiver.subscriber and receiver.subscriber.version
        message = error or f"the weights are version {version}"
        return PluginWeightUpdateReqOutput(success=error is None, message=message)

    return plugin_weight_update


def _take_steps(manager: Any, receiver: Receiver, payload: _Payload) -> None:
    runner, scheduler = manager.tp_worker.model_runner, manager.scheduler
    info = None
    if payload.update_info is not None:
        info = parsed(payload.update_info, UpdateInfo, "update_info")
    if payload.commit or (info is not None and not info.stage):
        _require_idle(manager)
    scheduler.wait_for_launched_forward()
    with runner.weight_updater.weight_scope():
        if payload.init_info is not None:
            require_release("sglang", OLDEST, NEWEST)
            options = parsed(payload.init_info, InitInfo, "init_info")
            if runner.server_args.enable_memory_saver:  # a relay's memory must stay mapped
                options = msgspec.structs.replace(options, relay=False)
            workers = Mesh(list(range(dist.get_world_size())))
            receiver.connect(partial(SglangModel, runner), workers, options)
        if info is not None:
            receiver.update(info)
        if payload.commit:
            receiver.commit()


def _require_idle(manager: Any) -> None:
    from sglang.srt.distributed.communication_op import control_request_all_gather_object

    if "weights" in manager.offload_tags:
        raise InvalidValueError("the weights have no memory; call resume_memory_occupation first")
    if manager._session is not None:
        raise InvalidValueError("SGLang's own update is open; call end_weight_update first")
    _drop_finished_requests(manager.scheduler)
    is_idle = manager.is_fully_idle(ignore_waiting=manager.scheduler.pause_state.paused)
    if not all(control_request_all_gather_object(is_idle)):
        raise InvalidValueError(
            "running requests hold results of the old weights. Let them finish, or pause "
            'generation with the mode "retract"'
        )


def _drop_finished_requests(scheduler: Any) -> None:
    """Empties the scheduler's batches if all their requests have finished.

    SGLang answers a request first, and takes it out of its batch a step or two later. An update can
    arrive in between. A pause in the mode "retract" ends those steps at once.
    """
    from sglang.srt.managers.io_struct import ContinueGenerationReqInput, PauseGenerationReqInput
    from sglang.srt.runtime_context import get_parallel

    if scheduler.pause_state.paused or get_parallel().pp_size > 1:
        return
    batches = [each for each in (scheduler.running_batch, scheduler.last_batch) if each is not None]
    requests = [request for batch in batches for request in batch.reqs]
    if requests and all(each.finished() for each in requests):
        scheduler.pause_generation(PauseGenerationReqInput(mode="retract"))
        scheduler.continue_generation(ContinueGenerationReqInput(torch_empty_cache=False))


def _serve_again(manager: Any, version: str) -> None:
    if not manager.flush_cache(empty_cache=False):
        return _fail_requests(manager.scheduler, torn_message("its caches could not be reset"))
    manager.record_weight_version_after_update(version)
    vars(manager.scheduler).pop("_set_or_validate_priority", None)


def _fail_requests(scheduler: Any, reason: str) -> None:
    """Fails the waiting requests, and each new one, in the check that admits it to the queue."""
    from sglang.srt.managers.io_struct import AbortReq

    def refuse(request: Any) -> bool:
        scheduler._abort_unavailable(request, message=reason)
        return False

    log.error(reason)
    scheduler._set_or_validate_priority = refuse
    scheduler.abort_request(AbortReq(abort_all=True, abort_message=reason))
