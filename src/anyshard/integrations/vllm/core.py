"""What an update means for vLLM's scheduler, which runs apart from the workers.

Caches of the old weights' results are dropped, and an engine whose weights are partly written
fails its requests. An engine with another backend is left as it is.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from anyshard import patches
from anyshard.errors import AnyshardError
from anyshard.integrations.vllm.peers import Peers, Verdict

log = logging.getLogger("anyshard")

_UPDATES = ("update_weights", "finish_weight_update")
_STEPS = ("init_weight_transfer_engine", "start_weight_update", *_UPDATES)

_torn: WeakKeyDictionary[Any, str] = WeakKeyDictionary()  # engines, each with its error
_peers: WeakKeyDictionary[Any, Peers] = WeakKeyDictionary()  # engines that share their experts

_MIXED = "the data-parallel engines, which share their experts, did not all get the same version"


class _UpdateOutcome(NamedTuple):
    error: tuple[type[Exception], str] | None
    version: int | None  # that the step has put in place
    is_torn: bool


def watch_engines() -> None:
    """Wraps the methods of `EngineCore`. Without them, an update would leave stale caches."""
    patches.VLLM_ENGINE.install(_following_updates, _guarded, _guarded)


def _following_updates(call_workers: Callable[..., Any]) -> Callable[..., Any]:
    def collective_rpc(
        self: Any, method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None
    ) -> Any:
        config = self.vllm_config.weight_transfer_config
        if config is None or config.backend != "anyshard" or method not in _STEPS:
            return call_workers(self, method, timeout, args, kwargs)
        outcomes = call_workers(self, _take_step, timeout, (method, args, kwargs or {}))
        error = next((outcome.error for outcome in outcomes if outcome.error), None)
        try:
            _follow(self, outcomes, error and error[1])
        finally:
            if method in _UPDATES:
                _tell_peers(self, outcomes[0].version)
        if error is not None and method in _UPDATES:
            call_workers(self, _end_update, timeout, (self in _torn,))
        if error is not None:
            raise error[0](error[1])
        return [None] * len(outcomes)

    return collective_rpc


def _guarded(step: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def guarded(core: Any) -> Any:
        if _torn and core in _torn and core.scheduler.has_unfinished_requests():
            return _fail_requests(core, _torn[core]), False
        if _peers and core in _peers and core.scheduler.has_unfinished_requests():
            verdict = _peers[core].verdict()
            if verdict is not Verdict.SAME:
                return _fail_requests(core, _MIXED) if verdict is Verdict.MIXED else {}, False
        return step(core)

    return guarded


def _take_step(worker: Any, method: str, args: Any, kwargs: dict[str, Any]) -> _UpdateOutcome:
    """Runs one step of an update in a worker, and returns any error instead of raising it.

    After an exception vLLM would leave the other workers' replies unread, and take them for the
    replies to its next call.
    """
    backend, error = worker.weight_transfer_engine, None
    backend.landed = None
    step: Callable[..., None] = getattr(worker, method)
    try:
        step(*args, **kwargs)
    except AnyshardError as caught:
        error = type(caught), str(caught)
    except Exception as caught:
        log.exception("%s failed", method)
        error = RuntimeError, str(caught) if type(caught) is RuntimeError else repr(caught)  # type: ignore[assignment]
    return _UpdateOutcome(error, backend.landed, backend.is_torn)


def _end_update(worker: Any, is_torn: bool) -> None:
    """Ends the update on every worker. vLLM would end a failed one only where it failed."""
    getattr(worker, "worker", worker)._weight_update_active = False  # within its wrapper
    worker.weight_transfer_engine.is_torn = is_torn


def _follow(core: Any, outcomes: list[_UpdateOutcome], error: str | None) -> None:
    versions = {outcome.version for outcome in outcomes}
    if len(versions) > 1 or any(outcome.is_torn for outcome in outcomes):
        _torn[core] = error or _torn.get(core, "")
    elif (version := versions.pop()) is not None:
        _torn[core] = "its caches could not be reset"
        core._reset_caches()  # running requests are computed again, with the new weights
        core.set_weight_version(str(version))
        del _torn[core]


def _tell_peers(core: Any, landed: int | None) -> None:
    if (store := getattr(core, "dp_store", None)) is None:  # its requests see no other engine
        return
    if core not in _peers:
        parallel = core.vllm_config.parallel_config
        _peers[core] = Peers(store, parallel.data_parallel_rank, parallel.data_parallel_size)
    _peers[core].post(landed, core in _torn)


def _fail_requests(core: Any, cause: str) -> dict[int, Any]:
    """Fails the running requests through their outputs, since an exception would end the engine."""
    from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
    from vllm.v1.request import RequestStatus

    reason = (
        "this engine's weights are partly updated, so it fails all requests until an update "
        f"succeeds. The last one ended with: {cause}"
    )
    log.error(reason)
    outputs: dict[int, Any] = defaultdict(lambda: EngineCoreOutputs(finished_requests=set()))
    for request in core.scheduler.finish_requests(None, RequestStatus.FINISHED_ERROR):
        own, name = outputs[request.client_index], request.request_id
        own.finished_requests.add(name)
        own.outputs.append(
            EngineCoreOutput(name, [], finish_reason=FinishReason.ERROR, stop_reason=reason)
        )
    return dict(outputs)
