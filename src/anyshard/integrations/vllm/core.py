"""What an update means for vLLM's scheduler, which runs apart from the workers.

Caches of the old weights' results are dropped, and an engine whose weights are partly written
fails its requests. That takes three wrappers, on the one object of an engine that has our backend.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from anyshard import patches
from anyshard.errors import AnyshardError, InvalidValueError
from anyshard.integrations.vllm.peers import Peers, Verdict

log = logging.getLogger("anyshard")

_CONNECT, _START = "init_weight_transfer_engine", "start_weight_update"
_UPDATE, _FINISH = "update_weights", "finish_weight_update"

_MIXED = "the data-parallel engines, which share their experts, did not all get the same version"


class _Outcome(NamedTuple):
    """Of one step of an update, in one worker."""

    error: tuple[type[Exception], str] | None
    version: int | None  # that the step has put in place
    is_torn: bool
    is_staging: bool


def watch_engines() -> None:
    """Has each engine that starts with our backend get an `_Updates`."""
    patches.VLLM_ENGINE.install(_attaching)


def _attaching(initialize: Callable[..., Any]) -> Callable[..., Any]:
    def initialize_kv_caches(core: Any, config: Any) -> Any:
        transfer = config.weight_transfer_config
        if transfer is not None and transfer.backend == "anyshard":
            updates = _Updates(core)
            core.collective_rpc = updates.collective_rpc
            core.step = partial(updates.guarded, core.step)
            core.step_with_batch_queue = partial(updates.guarded, core.step_with_batch_queue)
        return initialize(core, config)

    return initialize_kv_caches


class _Updates:
    """Follows the updates of one `EngineCore`."""

    def __init__(self, core: Any) -> None:
        self._core, self._call_workers = core, core.collective_rpc
        self._torn_by: str | None = None  # the error that left the weights partly written
        self._is_staging = False
        self._peers: Peers | None = None

    def collective_rpc(
        self, method: Any, timeout: Any = None, args: Any = (), kwargs: Any = None
    ) -> Any:
        if method not in (_CONNECT, _START, _UPDATE, _FINISH):
            return self._call_workers(method, timeout, args, kwargs)
        version = None
        try:
            if self._writes(method, [*args, *(kwargs or {}).values()]):
                self._prepare_to_write()
            outcomes = self._call_workers(_take_step, timeout, (method, args, kwargs or {}))
            error = next((outcome.error for outcome in outcomes if outcome.error), None)
            self._follow(outcomes, error and error[1])
            version = outcomes[0].version
            if error is not None:
                raise error[0](error[1])
        except Exception:
            if method in (_UPDATE, _FINISH):
                self._end_update(timeout)
            raise
        finally:
            if method in (_UPDATE, _FINISH) and (peers := self._find_peers()) is not None:
                peers.post(version, self._torn_by is not None)
        return [None] * len(outcomes)

    def _writes(self, method: str, arguments: list[Any]) -> bool:
        """Whether this step may change the weights."""
        if method == _UPDATE:
            return not any(isinstance(info, dict) and info.get("stage") for info in arguments)
        return method == _FINISH and self._is_staging

    def _prepare_to_write(self) -> None:
        if "weights" in self._core.model_executor.sleeping_tags:
            raise InvalidValueError(
                'the engine is asleep, so its weights have no memory; call wake_up(["weights"])'
            )
        if (peers := self._find_peers()) is not None:
            peers.meet(is_busy=self._core.engines_running)

    def _find_peers(self) -> Peers | None:
        """The engines whose experts this one's requests pass through, if any."""
        if self._peers is None and (store := getattr(self._core, "dp_store", None)) is not None:
            parallel = self._core.vllm_config.parallel_config
            self._peers = Peers(store, parallel.data_parallel_rank, parallel.data_parallel_size)
        return self._peers

    def _end_update(self, timeout: Any) -> None:
        self._call_workers(_end_update, timeout, (self._torn_by is not None,))

    def _follow(self, outcomes: list[_Outcome], error: str | None) -> None:
        self._is_staging = outcomes[0].is_staging
        versions = {outcome.version for outcome in outcomes}
        if len(versions) > 1 or any(outcome.is_torn for outcome in outcomes):
            self._torn_by = error or self._torn_by or ""
        elif (version := versions.pop()) is not None:
            self._torn_by = "its caches could not be reset"
            self._core._reset_caches()  # running requests are computed again, with the new weights
            self._core.set_weight_version(str(version))
            self._torn_by = None

    def guarded(self, step: Callable[[], Any]) -> Any:
        """Takes a step of the engine's, unless its requests would meet mixed weights."""
        core, may_be_mixed = self._core, self._torn_by is not None or self._peers is not None
        if not (may_be_mixed and core.scheduler.has_unfinished_requests()):
            return step()
        if self._torn_by is not None:
            return _fail_requests(core, self._torn_by), False
        assert self._peers is not None
        if (verdict := self._peers.verdict()) is Verdict.SAME:
            return step()
        return _fail_requests(core, _MIXED) if verdict is Verdict.MIXED else {}, False


def _take_step(worker: Any, method: str, args: Any, kwargs: dict[str, Any]) -> _Outcome:
    """Runs one step of an update in a worker, and returns any error instead of raising it.

    After an exception vLLM would leave the other workers' replies unread, and take them for the
    replies to its next call.
    """
    receiver, error = worker.weight_transfer_engine.receiver, None
    receiver.landed = None
    if method == _START:  # the last trainer may have died in the middle of an update
        _end_update(worker, receiver.is_torn)
    step: Callable[..., None] = getattr(worker, method)
    try:
        step(*args, **kwargs)
    except AnyshardError as caught:
        error = type(caught), str(caught)
    except Exception as caught:
        log.exception("%s failed", method)
        error = RuntimeError, str(caught) if type(caught) is RuntimeError else repr(caught)  # type: ignore[assignment]
    return _Outcome(error, receiver.landed, receiver.is_torn, receiver.is_staging)


def _end_update(worker: Any, is_torn: bool) -> None:
    """Ends the update on every worker. vLLM would end a failed one only where it failed."""
    worker = getattr(worker, "worker", worker)  # within its wrapper
    worker._weight_update_active = False
    if hasattr(worker, "_weight_update_kv_cache_loan"):
        worker._weight_update_kv_cache_loan.close()
    if hasattr(worker, "_incomplete_weight_updates") and not is_torn:
        worker._incomplete_weight_updates.clear()  # or the server would say that it isn't ready
    worker.weight_transfer_engine.receiver.is_torn = is_torn


def _fail_requests(core: Any, cause: str) -> dict[int, Any]:
    """Fails the running requests through their outputs, since an exception would end the engine."""
    from vllm.v1.engine import EngineCoreOutput, EngineCoreOutputs, FinishReason
    from vllm.v1.request import RequestStatus

    from anyshard.integrations.engines.receiver import torn_message

    log.error(reason := torn_message(cause))
    outputs: dict[int, Any] = defaultdict(lambda: EngineCoreOutputs(finished_requests=set()))
    for request in core.scheduler.finish_requests(None, RequestStatus.FINISHED_ERROR):
        own, name = outputs[request.client_index], request.request_id
        own.finished_requests.add(name)
        own.outputs.append(
            EngineCoreOutput(name, [], finish_reason=FinishReason.ERROR, stop_reason=reason)
        )
    return dict(outputs)
