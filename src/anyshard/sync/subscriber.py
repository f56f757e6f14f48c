"""`Subscriber`: the serving job's end of a weight sync."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

import msgspec
import torch

from anyshard import settings
from anyshard.comm.call import Call
from anyshard.comm.job import Group
from anyshard.comm.world import as_group, current_job
from anyshard.errors import AnyshardError, InvalidValueError, PeerError, PeerTimeoutError
from anyshard.move.dtypes import dtype_name
from anyshard.move.program import PARTLY_WRITTEN, accelerator_of
from anyshard.net.addresses import Address
from anyshard.planner.schedule import DEFAULT_BUFFER_BYTES, check_cap
from anyshard.rules import Rules, as_rules
from anyshard.runtime import devices, memory, patches
from anyshard.state.describe import TARGET, LocalState, PlanCache
from anyshard.state.walk import flatten
from anyshard.sync.coordinator import Grant, HubClient, HubStore, Offer
from anyshard.sync.pull import Agreed, Bridge, Bucket, Document, PullOptions, Sides, summarise
from anyshard.tensor.local import as_local

T = TypeVar("T")

_SUCCESSION = 3.0  # seconds in which a new publisher may take a lost one's place unremarked


class _Turn(NamedTuple):
    """A publication that the hub has granted, and that the publisher's ranks now wait to send."""

    publisher: str
    offer: Offer
    bridge: Bridge


class _WaitVote(msgspec.Struct, array_like=True):
    """How the wait for a publication stands. The first rank's grant and clock decide."""

    publisher: str | None  # that this rank is connected to
    grant: Grant | None
    is_late: bool
    is_lost: bool  # the publisher has gone, and no successor has come


class Subscriber:
    """Pulls weights from the `Publisher` at `address`, which may start earlier or later.

    Making it, `pull`, `stream` and `poll` are collective over `group`: the whole job by default, a
    mesh, a process group, or `LOCAL`. After an error, the next call connects afresh, so it finds
    a restarted publisher.
    """

    def __init__(
        self, address: str, *, group: Any = None, secret: str | bytes | None = None
    ) -> None:
        # Calls of its own, so that a pull may wait in one thread while others make calls.
        group, self._own_job = as_group(group), current_job()
        self._group: Group = group.named(f"subscriber {group.name}".strip())
        self._address, self._index = address, self._group.index
        self._summaries = PlanCache[Document](1)
        self._news = threading.Event()
        self._bridge: Bridge | None = None
        self._publisher: str | None = None  # whom all ranks were last connected to
        self._pulled: tuple[str, Offer] | None = None
        self._turn: _Turn | None = None
        self._buckets_left = 0  # of the stream that has the turn
        self._is_closed = False
        self._bytes_received = 0

        def body(call: Call) -> None:
            with ExitStack() as on_failure:
                with call.attempt():
                    Address.parse(address)
                    self._client = HubClient(secret, self._on_notice)
                    on_failure.callback(self._client.close)
                call.agree({"address": address})
                self._job = call.new_token()
                on_failure.pop_all()

        self._group.barrier("Subscriber")
        self._run("Subscriber", body)
        self._group = self._group.named(f"subscriber {self._job}")

    @property
    def version(self) -> int | None:
        """The version that was last pulled whole, if any."""
        return self._pulled and self._pulled[1].version

    @property
    def bytes_received(self) -> int:
        """All that this rank has received from publishers."""
        return self._bytes_received

    def poll(self) -> bool:
        """Whether there is a publication that this job has not pulled. It does not wait for one."""

        def body(call: Call) -> bool:
            offer = None
            if self._publisher is not None and self._publishers(call) != [self._publisher]:
                self._reset()
            if self._connect(call, 0) and self._index == 0:
                with suppress(PeerError):
                    offer = self._client.peek()
            offer = call.gather(offer, Offer | None)[0].value
            return offer is not None and offer.serial != self._pulled_serial()

        self._open_group().barrier("poll")
        return self._run("poll", body)

    @patches.collector_paused()
    def pull(
        self,
        into: Any,
        timeout: float | None = None,
        *,
        rules: Rules = None,
        strict: bool = True,
        verify: bool = False,
        skip_unchanged: bool = False,
        max_buffer_bytes: int = DEFAULT_BUFFER_BYTES,
    ) -> int:
        """Fills a module or a state dict with a publication that this job hasn't pulled.

        It waits up to `timeout` seconds for one (by default `ANYSHARD_TIMEOUT`). Every rank returns
        its version, or every rank raises an error whose `touched` says if `into` may have changed.

        Args:
            rules: map the publisher's names and shapes to these: see `anyshard.rules`.
            strict: also refuse published tensors that have no target and no `Ignore` rule.
            verify: compare the fingerprints of what was sent and what landed.
            skip_unchanged: leave out tensors that have changed on neither side since the last pull.
        """
        self._give_up_stream()
        with self._pulling(touched=False):
            self._open_group().barrier("pull")  # so that it pairs, whatever became of the last
            with self._group.refusing("pull"):
                seconds, targets = settings.seconds(timeout), LocalState(flatten(into), TARGET)
                options = _options(
                    rules, max_buffer_bytes, verify, strict=strict, skip_unchanged=skip_unchanged
                )
                targets.require_writable()

            def describe(call: Call) -> Document:
                plan, terms = partial(summarise, call, targets), {"arguments": repr(options)}
                return self._summaries.agree(call, [targets], plan, terms)[0]

            documents = [Document.of(options), self._run("pull", describe)]
            device = accelerator_of(targets.shards.values())
            turn, agreed = self._begin(documents, device, seconds)
        with self._pulling(touched=True):
            targets.mark_written(targets.tensors)
            self._carry(turn, agreed, agreed.plan.buckets[0], targets.shards, device)
        return self._finish(turn)

    def stream(
        self,
        timeout: float | None = None,
        *,
        rules: Rules = None,
        dtype: torch.dtype | None = None,
        device: Any = "cpu",
        verify: bool = False,
        max_buffer_bytes: int = DEFAULT_BUFFER_BYTES,
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """As `pull`, but yields `(name, whole tensor)` on every rank, for an engine's own loader.

        Tensors are new, and are fetched in buckets of half of `max_buffer_bytes`; a larger one
        comes alone. The publication counts as pulled, and `version` is set, at the end.

        Args:
            dtype: what floating-point tensors are cast to.
            device: where they go, or a map to that from the publisher's device types, such as
                `{"cuda": "cuda:1"}`. Types that it lacks go to the CPU.
        """
        self._give_up_stream()
        with self._pulling(touched=False):
            self._open_group().barrier("stream")
            with self._group.refusing("stream"):
                seconds, places = settings.seconds(timeout), _device_map(device)
                if dtype is not None and not getattr(dtype, "is_floating_point", False):
                    raise InvalidValueError(f"dtype must be a floating torch.dtype: got {dtype!r}")
                name = None if dtype is None else dtype_name(dtype)
                options = _options(rules, max_buffer_bytes, verify, dtype=name)
                check_cap(max_buffer_bytes // 2)
            self._run("stream", lambda call: call.agree({"arguments": repr(options)}))
            wire = next(filter(devices.is_accelerator, places.values()), None)
            turn, agreed = self._begin([Document.of(options)], wire, seconds)
        for index, bucket in enumerate(agreed.plan.buckets):
            if self._turn is not turn:
                raise InvalidValueError("this stream was given up when the next call began")
            with self._pulling(touched=index > 0):
                new = _new_tensors(agreed, bucket, places)
                self._carry(
                    turn, agreed, bucket, {k: as_local(t, k).shards for k, t in new.items()}, wire
                )
            self._buckets_left = len(agreed.plan.buckets) - index - 1
            try:
                while new:
                    yield (key := next(iter(new))), new.pop(key)
            except GeneratorExit:
                if self._turn is turn:
                    self._give_up_stream()
                raise
        self._finish(turn)

    def _give_up_stream(self) -> None:
        """Leaves a stream that is half read, so that nobody waits for this rank's next bucket."""
        if self._turn is not None and self._buckets_left:
            self._reset()
            self._group.leave("pull", PeerError("it stopped reading the stream"))
        self._turn = None

    def _begin(
        self, documents: list[Document], device: torch.device | None, seconds: float
    ) -> tuple[_Turn, Agreed]:
        turn = self._turn = self._run("pull", lambda call: self._await_turn(call, seconds))
        return turn, self._together(lambda: turn.bridge.open(documents, {}, device))

    def _carry(self, turn: _Turn, agreed: Agreed, bucket: Bucket, own: Any, device: Any) -> None:
        traffic = self._together(lambda: turn.bridge.carry(agreed, bucket, own, device))
        self._bytes_received += traffic.bytes_received

    def _finish(self, turn: _Turn) -> int:
        self._pulled, self._turn = (turn.publisher, turn.offer), None
        return turn.offer.version

    def _together(self, step: Callable[[], T]) -> T:
        """Runs a step of the bridge, and raises on all of this job's ranks if it failed on any."""

        def body(call: Call) -> T:
            with call.attempt():
                return step()

        return self._run("pull", body)

    @contextmanager
    def _pulling(self, touched: bool) -> Iterator[None]:
        """After an error, drops the connection, and adds whether the target was `touched`."""
        try:
            yield
        except BaseException as error:
            if self._turn is not None:
                self._reset()
            if isinstance(error, AnyshardError):
                state = "may be partly written" if touched else "was not touched"
                text = str(error).removesuffix(f". {PARTLY_WRITTEN}")
                error.args = (f"{text}\nThe subscriber's target {state}.",)
                error.touched = touched  # type: ignore[attr-defined]
            raise

    def _await_turn(self, call: Call, seconds: float) -> _Turn:
        """Waits for a grant, in short steps in which the ranks see each other's failures."""
        deadline, give_up = time.monotonic() + seconds, math.inf
        while True:
            patches.limit_pause()
            pause = max(min(settings.pause(), deadline - time.monotonic()), 0)
            had_one, grant = self._publisher is not None, None
            self._news.clear()
            if is_connected := self._connect(call, pause):
                give_up = math.inf
                if self._index == 0:
                    with suppress(PeerError):
                        size, pulled = len(self._group.ranks), self._pulled_serial()
                        grant = self._client.claim(self._job, size, pulled)
            now = time.monotonic()
            own = _WaitVote(self._client.publisher, grant, now >= deadline, now >= give_up)
            votes: list[_WaitVote] = [vote for vote, _ in call.gather(own, _WaitVote)]
            first = votes[0]
            if is_connected and any(vote.publisher != self._publisher for vote in votes):
                self._reset()
                give_up = min(time.monotonic() + _SUCCESSION, deadline)
                if had_one:  # look for a successor at least once
                    continue
            elif first.grant is not None:
                return self._take(call, first.grant)
            if first.is_lost:
                raise PeerError(
                    f"the publisher at {self._address} has died or closed; "
                    "call again to wait for its successor"
                )
            if first.is_late:
                what = "published nothing new" if is_connected else "did not answer"
                raise PeerTimeoutError(
                    f"the publisher at {self._address} {what} within {seconds:g} s"
                )
            if self._publisher is not None and self._index == 0:
                self._news.wait(pause)

    def _take(self, call: Call, grant: Grant) -> _Turn:
        """Takes up a grant. The first from each publisher makes the bridge to it."""
        assert self._publisher is not None
        if self._bridge is None:
            sides = Sides(self._client.publisher_size, len(self._group.ranks))
            try:
                with call.attempt():
                    store = HubStore(self._client, grant.bridge)
                    self._bridge = Bridge(
                        store, self._address, sides, sides.publishers + self._index
                    )
            except BaseException:
                self._reset()
                raise
        return _Turn(self._publisher, grant.offer, self._bridge)

    def _connect(self, call: Call, seconds: float) -> bool:
        """Tries for `seconds` to connect all ranks to one publisher, unless they have been."""
        if self._publisher is not None:
            return True
        with call.attempt():
            try:
                if self._client.publisher is None:
                    self._client.connect(self._address, seconds)
            except PeerError as error:
                if isinstance(error, PermissionError):
                    raise
        publishers = self._publishers(call)
        self._publisher = publishers[0] if len(publishers) == 1 else None
        return self._publisher is not None

    def _publishers(self, call: Call) -> list[str | None]:
        """The distinct publishers that the ranks are connected to, with None for none."""
        return [publisher for publisher, _ in call.gather(self._client.publisher, str | None)]

    def _pulled_serial(self) -> int | None:
        """The serial of the last pull, or None if it came from an earlier publisher."""
        return (
            self._pulled[1].serial if self._pulled and self._pulled[0] == self._publisher else None
        )

    def _on_notice(self, notice: str, *arguments: Any) -> None:
        if notice == "gone" and (bridge := self._bridge) is not None:
            bridge.interrupt(arguments[0])
        self._news.set()

    def _reset(self) -> None:
        """Drops the connection, which makes the publisher drop its end of the bridge."""
        bridge, self._bridge, self._publisher, self._turn = self._bridge, None, None, None
        self._client.hang_up()
        if bridge is not None:
            bridge.close()

    def _run(self, label: str, body: Callable[[Call], T]) -> T:
        return self._open_group().run(label, body)

    def _open_group(self) -> Group:
        if self._is_closed:
            raise InvalidValueError("this Subscriber is closed")
        if current_job() is not self._own_job:
            raise InvalidValueError("the process group has changed; make the Subscriber after it")
        return self._group

    def close(self) -> None:
        """Leaves the publisher. Not collective."""
        if not self._is_closed:
            self._is_closed = True
            self._give_up_stream()
            self._reset()
            self._client.close()
            self._group.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _options(rules: Rules, cap: int, verify: bool, **more: Any) -> PullOptions:
    return PullOptions(
        [rule.to_data() for rule in as_rules(rules)], check_cap(cap), bool(verify), **more
    )


def _new_tensors(
    agreed: Agreed, bucket: Bucket, places: Mapping[str | None, torch.device]
) -> dict[str, torch.Tensor]:
    """The tensors that a bucket of a stream fills."""
    new: dict[str, torch.Tensor] = {}
    for source, key, _ in bucket.pairs:
        if key not in new:
            place = places.get(agreed.device_types[source], places.get(None, devices.CPU))
            new[key] = memory.empty(agreed.plan.want[key].shape, agreed.plan.want[key].dtype, place)
    return new


def _device_map(device: Any) -> dict[str | None, torch.device]:
    """The device for each of the publisher's device types. The key None stands for any type."""
    places = {}
    for kind, place in device.items() if isinstance(device, Mapping) else [(None, device)]:
        try:
            places[kind and torch.device(kind).type] = torch.empty(0, device=place).device
        except (RuntimeError, TypeError, AssertionError) as error:
            raise InvalidValueError(f"device={device!r} cannot be used here: {error}") from None
    return places
