"""`Receiver`: a worker's `Subscriber`, and whether its weights are whole."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain, islice
from typing import Any, TypeVar

import torch

from anyshard.comm.world import as_group
from anyshard.errors import InvalidValueError, UnsupportedError
from anyshard.geometry.mesh import Mesh
from anyshard.integrations.engines import quantising, whole
from anyshard.integrations.engines.options import InitInfo, UpdateInfo
from anyshard.integrations.engines.served import ServedModel
from anyshard.integrations.engines.weights import Weights
from anyshard.rules import as_rules
from anyshard.runtime import devices
from anyshard.runtime.threads import in_thread
from anyshard.sync import Subscriber
from anyshard.sync.staged import Staged

T = TypeVar("T")


class Receiver:
    """Updates one worker of an engine. Its methods are collective over the engine's workers."""

    def __init__(self, log: logging.Logger) -> None:
        self.subscriber: Subscriber | None = None
        self.landed: int | None = None  # the version that the latest step has put in place
        self.is_torn = False  # whether the weights may be a mix of versions
        self._log = log
        self._rules: Any = None
        self._is_partial = False
        self._fitting: whole.Shapes = {}  # the whole tensors that the engine is known to take uncut
        self._weights: Weights | None = None  # None if it takes whole tensors
        self._staging: Callable[[], Staged] | None = None  # waits for what is being staged

    @property
    def is_staging(self) -> bool:
        return self._staging is not None

    def connect(
        self, make_served: Callable[[], ServedModel], workers: Mesh, info: InitInfo
    ) -> None:
        """Subscribes to a publisher. If it refuses the model or the options, nothing changes."""
        self._workers = as_group(workers).named("the engine's workers")

        def prepare() -> tuple[ServedModel, Any, Weights | None]:
            served, rules = make_served(), list(as_rules(info.rules))
            if info.quantize:
                rules += quantising.rules_like(served.checkpoint)
            is_whole = info.whole or served.needs_whole
            return served, rules, None if is_whole else Weights(served, info.partial)

        served, rules, weights = self._workers.step("connecting the engine", prepare)
        self.close()
        self._served, self._rules, self._weights = served, rules, weights
        self._is_partial = info.partial
        if weights is None:
            self._log.info("anyshard: this engine takes whole tensors")
        elif self.is_torn:
            weights.mark_dirty(is_all=True)
        self.subscriber = Subscriber(
            info.address,
            name=info.name,
            relay=info.relay,
            group=workers,
            secret=info.secret,
            tied=served.fit.tied_patterns,
        )

    def update(self, info: UpdateInfo) -> None:
        """Takes the next version, or with `info.stage` begins to fetch it."""
        subscriber, weights = self.open_subscriber(), self._weights
        if self._staging is _dropped:
            self._staging = None
        if self._staging is not None and info.stage:
            return
        self.commit()
        options: dict[str, Any] = {
            "timeout": info.timeout,
            "rules": self._rules,
            "verify": info.verify,
            "again": info.again or self.is_torn,
            "max_buffer_bytes": info.max_buffer_bytes,
        }
        if weights is None:
            if info.stage or info.delta:
                raise UnsupportedError("this engine takes whole tensors; leave out stage and delta")
            self._reload(subscriber.stream(device=self._served.device, unwrap=True, **options))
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
        future = _in_background(stage, self._served.device)  # each of its waits has a deadline
        return lambda: stage() if future.exception() and weights.is_outdated else future.result()

    def commit(self) -> None:
        """Waits for the version that is being staged, if any, and puts it in place."""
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

        def load() -> whole.Reloaded:
            with closing(stream):
                found = whole.reload(self._served, chain(first, stream), is_partial, self._fitting)
                deque(stream, 0)
            return found

        with self._writing():
            try:
                workers = self._together(load, whole.Reloaded)
                self._fitting |= whole.check_workers(workers, self._served.fit)
            except Exception as error:
                error.touched = True  # type: ignore[attr-defined]
                raise

    def _together(self, step: Callable[[], T], kind: Any = None) -> list[T]:
        """Runs a step of this worker's, and raises on all the engine's workers if it fails on any.

        Returns their distinct results. Otherwise a worker that schedules for itself would wait in
        a forward pass that the failed one never starts.
        """
        with self._workers.refusing("the weight update"):
            own = step()
        answers = self._workers.run("the weight update", lambda call: call.gather(own, kind))
        return [answer.value for answer in answers]

    @contextmanager
    def _writing(self) -> Iterator[None]:
        was_torn, self.is_torn = self.is_torn, True
        try:
            yield
        except Exception as error:
            is_touched = getattr(error, "touched", True)
            self.is_torn = was_torn or is_touched
            if is_touched and self._weights is not None:
                self._weights.mark_dirty()
            raise
        if devices.is_accelerator(self._served.device):
            devices.synchronize(self._served.device)
        subscriber = self.open_subscriber()
        self.is_torn, self.landed = False, subscriber.version
        text = "anyshard: the weights are version %s; this worker has received %d bytes in all"
        self._log.info(text, self.landed, subscriber.bytes_received)

    def open_subscriber(self) -> Subscriber:
        if self.subscriber is None:
            raise InvalidValueError(
                "connect the engine first, with the publisher's address in init_info"
            )
        return self.subscriber

    def close(self) -> None:
        subscriber, self.subscriber = self.subscriber, None
        if self._staging is not None:
            self._staging = _dropped
        if subscriber is not None:
            subscriber.close()


def torn_message(cause: str) -> str:
    """What each request is told while the weights may be a mix of versions."""
    return (
        "this engine's weights are partly updated, so it fails all requests until an update "
        f"succeeds. The last one ended with: {cause}"
    )


def _dropped() -> Staged:
    raise InvalidValueError("what was being staged was dropped with its connection; update again")


def _in_background(task: Callable[[], T], device: torch.device) -> Future[T]:
    def run() -> T:
        devices.select(device)
        return task()

    return in_thread(run, "stage")
