"""`Backend`: a vLLM worker's `Subscriber`, behind the steps of vLLM's weight updates."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain, islice
from typing import Any, TypeVar

import msgspec
import torch
import torch.distributed as dist
from vllm.distributed.weight_transfer.base import WeightTransferEngine

from anyshard.comm.world import as_group
from anyshard.errors import InvalidValueError, UnsupportedError
from anyshard.geometry.mesh import Mesh
from anyshard.integrations.vllm.reloading import Reloaded, Shapes, check_workers, reload
from anyshard.integrations.vllm.weights import Weights
from anyshard.planner.schedule import DEFAULT_BUFFER_BYTES
from anyshard.rules import as_rules
from anyshard.runtime import devices
from anyshard.runtime.threads import in_thread
from anyshard.sync import Subscriber
from anyshard.sync.staged import Staged

log = logging.getLogger("vllm.anyshard")

T = TypeVar("T")


class InitInfo(msgspec.Struct, forbid_unknown_fields=True):
    """The arguments of vLLM's `init_weight_transfer_engine` for this backend."""

    address: str
    name: str | None = None
    secret: str | None = None
    relay: bool | None = None
    rules: Any = None
    partial: bool = False
    whole: bool = False


class UpdateInfo(msgspec.Struct, forbid_unknown_fields=True):
    """The arguments of vLLM's `update_weights` for this backend."""

    timeout: float | None = None
    verify: bool = False
    delta: bool = False
    again: bool = False
    stage: bool = False
    max_buffer_bytes: int = DEFAULT_BUFFER_BYTES


class Backend(WeightTransferEngine):  # type: ignore[misc]
    """The weight transfer engine that vLLM makes in each worker."""

    supports_draft_weight_update = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.subscriber: Subscriber | None = None
        self.landed: int | None = None  # the version that the latest step has put in place
        self.is_torn = False  # whether the weights may be a mix of versions
        self._rules: Any = None
        self._is_partial = False
        self._fitting: Shapes = {}  # the whole tensors that vLLM's reload is known to take uncut
        self._weights: Weights | None = None  # None if all goes through vLLM's own reload
        self._staging: Callable[[], Staged] | None = None  # waits for what is being staged

    def parse_init_info(self, given: Any) -> InitInfo:
        return _parsed(given, InitInfo, "init_info")

    def parse_update_info(self, given: Any) -> UpdateInfo:
        return _parsed(given, UpdateInfo, "update_info")

    def init_transfer_engine(self, info: InitInfo) -> None:
        config, parallel = self.vllm_config, self.parallel_config
        if parallel.enable_eplb or config.offload_config.prefetch.offload_group_size:
            raise UnsupportedError(
                "weights can't be updated while vLLM moves them about; start it without expert "
                "load balancing and without prefetch offloading"
            )
        rules = as_rules(info.rules)
        self.shutdown()
        # Such models rework their weights in ways that only vLLM's own reload knows of.
        is_reworked = hasattr(self.model, "process_weights_after_loading")
        is_whole = info.whole or is_reworked or self.model_config.quantization == "torchao"
        self._rules, self._is_partial, self._weights = rules, info.partial, None
        if is_whole:
            log.info("anyshard: this engine takes whole tensors, through vLLM's own reload")
        else:
            self._weights = Weights(self.model, config, self.device, info.partial)
            if self.is_torn:
                self._weights.mark_dirty(is_all=True)
        first = dist.get_rank() // parallel.world_size * parallel.world_size
        index = parallel.data_parallel_index
        workers = Mesh(list(range(first, first + parallel.world_size)))
        self._workers = as_group(workers).named("vLLM's workers")
        self.subscriber = Subscriber(
            info.address,
            name=f"{info.name}/{index}" if info.name and index else info.name,
            relay=False if self.model_config.enable_sleep_mode else info.relay,
            group=workers,
            secret=info.secret,
        )

    def start_weight_update(self) -> None:
        self._subscriber()

    def update_weights(self, update_info: Any) -> None:
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, info: UpdateInfo) -> None:
        subscriber, weights = self._subscriber(), self._weights
        if self._staging is not None and info.stage:
            return
        self.finish_weight_update()
        options: dict[str, Any] = {
            "timeout": info.timeout,
            "rules": self._rules,
            "verify": info.verify,
            "again": info.again or self.is_torn,
            "max_buffer_bytes": info.max_buffer_bytes,
        }
        if weights is None:
            if info.stage or info.delta:
                raise UnsupportedError(
                    "this engine takes whole tensors, through vLLM's own reload; "
                    "leave out stage and delta"
                )
            self._reload(subscriber.stream(device=self.device, unwrap=True, **options))
            return
        options |= {"into": weights.targets, "loader": weights, "delta": info.delta}
        if not info.stage:
            with self._writing():
                subscriber.pull(**options)
                self._together(weights.repack)
        else:  # through the host, since the engine's own collectives go on meanwhile
            self._staging = self._stage(weights, partial(subscriber.stage, device="cpu", **options))

    def _stage(self, weights: Weights, stage: Callable[[], Staged]) -> Callable[[], Staged]:
        """A trace swaps the model's tensors, so it has to run between the engine's steps."""
        if not weights.is_learned:
            staged = stage()
            return lambda: staged
        future = _in_background(stage, self.device)  # each of its waits has a deadline
        return lambda: stage() if future.exception() and weights.is_outdated else future.result()

    def finish_weight_update(self) -> None:
        staging, self._staging = self._staging, None
        if staging is not None:
            staged, weights = staging(), self._weights
            assert weights is not None

            def commit() -> None:
                staged.commit()
                weights.repack()

            with self._writing():
                self._together(commit)

    def _reload(self, stream: Any) -> None:
        first = list(islice(stream, 1))  # a timeout or a misfit leaves the model as it is
        is_partial = self._is_partial and not self.is_torn

        def load() -> Reloaded:
            with closing(stream):
                weights = chain(first, stream)
                found = reload(self.model, self.model_config, weights, is_partial, self._fitting)
                deque(stream, 0)
            return found

        with self._writing(is_touched=True):
            self._fitting |= check_workers(self._together(load, Reloaded), self.vllm_config)

    def _together(self, step: Callable[[], T], kind: Any = None) -> list[T]:
        """Runs a step of this worker's, and raises on all the engine's workers if it fails on any.

        Returns their distinct results. Otherwise a worker that schedules for itself, as under
        vLLM's external launcher, would wait in a forward pass that the failed one never starts.
        """
        with self._workers.refusing("the weight update"):
            own = step()
        answers = self._workers.run("the weight update", lambda call: call.gather(own, kind))
        return [answer.value for answer in answers]

    @contextmanager
    def _writing(self, is_touched: bool = False) -> Iterator[None]:
        was_torn, self.is_torn = self.is_torn, True
        try:
            yield
        except Exception as error:
            is_touched = is_touched or getattr(error, "touched", True)
            self.is_torn = was_torn or is_touched
            if is_touched and self._weights is not None:
                self._weights.mark_dirty()
            raise
        if devices.is_accelerator(self.device):
            devices.synchronize(self.device)
        subscriber = self._subscriber()
        self.is_torn, self.landed = False, subscriber.version
        text = "anyshard: the weights are version %s; this worker has received %d bytes in all"
        log.info(text, self.landed, subscriber.bytes_received)

    def _subscriber(self) -> Subscriber:
        if self.subscriber is None:
            raise InvalidValueError(
                "call init_weight_transfer_engine first, with the publisher's address in init_info"
            )
        return self.subscriber

    def shutdown(self) -> None:
        subscriber, self.subscriber = self.subscriber, None
        if self._staging is not None:
            self._staging = _dropped
        if subscriber is not None:
            subscriber.close()


def _parsed(given: Any, kind: type[T], name: str) -> T:
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        known = ", ".join(kind.__struct_fields__)  # type: ignore[attr-defined]
        raise InvalidValueError(f"{name} is not valid: {error}. It takes {known}") from None


def _dropped() -> Staged:
    raise InvalidValueError("what was being staged was dropped with its connection; update again")


def _in_background(task: Callable[[], T], device: torch.device) -> Future[T]:
    def run() -> T:
        devices.select(device)
        return task()

    return in_thread(run, "stage")
