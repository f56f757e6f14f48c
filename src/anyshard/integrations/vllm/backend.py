"""`Backend`: a vLLM worker's `Subscriber`, behind the steps of vLLM's weight updates."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import msgspec
import torch
import torch.distributed as dist
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.model_executor.model_loader import reload

from anyshard.errors import InvalidValueError, UnsupportedError
from anyshard.geometry.mesh import Mesh
from anyshard.integrations.vllm.weights import Weights
from anyshard.planner.schedule import DEFAULT_BUFFER_BYTES
from anyshard.rules import as_rules
from anyshard.runtime import devices
from anyshard.sync import Subscriber
from anyshard.sync.staged import Staged

log = logging.getLogger("vllm.anyshard")

T = TypeVar("T")


class InitInfo(msgspec.Struct, forbid_unknown_fields=True):
    address: str
    name: str | None = None
    secret: str | None = None
    relay: bool | None = None
    rules: Any = None
    partial: bool = False
    whole: bool = False


class UpdateInfo(msgspec.Struct, forbid_unknown_fields=True):
    timeout: float | None = None
    verify: bool = False
    delta: bool = False
    again: bool = False
    stage: bool = False
    max_buffer_bytes: int = DEFAULT_BUFFER_BYTES


class Backend(WeightTransferEngine):  # type: ignore[misc]
    supports_draft_weight_update = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.subscriber: Subscriber | None = None
        self.landed: int | None = None  # the version that the latest step has put in place
        self.is_torn = False  # whether the weights may be a mix of versions
        self._rules: Any = None
        self._weights: Weights | None = None  # None if all goes through vLLM's own reload
        self._staging: Future[Staged] | None = None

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
        self._rules, self._weights = rules, None
        if not is_whole:
            self._weights = Weights(self.model, self.model_config.dtype, self.device, info.partial)
        first = dist.get_rank() // parallel.world_size * parallel.world_size
        index = parallel.data_parallel_index
        self.subscriber = Subscriber(
            info.address,
            name=f"{info.name}/{index}" if info.name and index else info.name,
            relay=False if self.model_config.enable_sleep_mode else info.relay,
            group=Mesh(list(range(first, first + parallel.world_size))),
            secret=info.secret,
        )

    def start_weight_update(self) -> None:
        self._subscriber()

    def update_weights(self, update_info: Any) -> None:
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, info: UpdateInfo) -> None:
        subscriber, weights = self._subscriber(), self._weights
        if self._staging is not None:
            raise InvalidValueError("a version is being staged; call finish_weight_update first")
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
            self._reload(subscriber.stream(device=self.device, **options))
            return
        options |= {"into": weights.targets, "loader": weights, "delta": info.delta}
        if not info.stage:
            with self._writing():
                subscriber.pull(**options)
                weights.repack()
        else:  # through the host, since the engine's own collectives go on meanwhile
            stage = partial(subscriber.stage, device="cpu", **options)
            self._staging = (
                _in_background(stage, self.device) if weights.is_learned else _done(stage())
            )

    def finish_weight_update(self) -> None:
        staging, self._staging = self._staging, None
        if staging is not None and self._weights is not None:
            staged = staging.result()  # each of its waits has a deadline
            with self._writing():
                staged.commit()
                self._weights.repack()

    def _reload(self, stream: Iterator[tuple[str, torch.Tensor]]) -> None:
        first = next(stream, None)  # a timeout or a misfit leaves the model as it is

        def everything() -> Iterator[tuple[str, torch.Tensor]]:
            yield from [first] if first else ()
            yield from stream

        with self._writing():
            reload.initialize_layerwise_reload(self.model)
            try:
                self.model.load_weights(everything())
                for _ in stream:
                    pass
            except Exception as error:
                stream.close()  # type: ignore[attr-defined]
                error.touched = True  # type: ignore[attr-defined]
                raise
            finally:
                reload.finalize_layerwise_reload(self.model, self.model_config)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        was_torn, self.is_torn = self.is_torn, True
        try:
            yield
        except Exception as error:
            self.is_torn = was_torn or getattr(error, "touched", True)
            raise
        if devices.is_accelerator(self.device):
            devices.settle(self.device)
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
        subscriber, self.subscriber, self._staging = self.subscriber, None, None
        if subscriber is not None:
            subscriber.close()


def _parsed(given: Any, kind: type[T], name: str) -> T:
    try:
        return msgspec.convert(given, kind)
    except msgspec.ValidationError as error:
        known = ", ".join(kind.__struct_fields__)  # type: ignore[attr-defined]
        raise InvalidValueError(f"{name} is not valid: {error}. It takes {known}") from None


def _done(result: T) -> Future[T]:
    future = Future[T]()
    future.set_result(result)
    return future


def _in_background(task: Callable[[], T], device: torch.device) -> Future[T]:
    future = Future[T]()

    def run() -> None:
        try:
            devices.select(device)
            future.set_result(task())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="anyshard-stage", daemon=True).start()
    return future
