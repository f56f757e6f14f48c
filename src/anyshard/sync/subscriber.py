"""`Subscriber`: the serving job's end of a weight sync."""

from __future__ import annotations

import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Self, TypeVar

import torch

from anyshard.comm.call import Call
from anyshard.comm.world import as_group, current_job
from anyshard.errors import AnyshardError, InvalidValueError, PeerError, PeerTimeoutError
from anyshard.move.dtypes import dtype_name
from anyshard.move.program import PARTLY_WRITTEN, accelerator_of
from anyshard.net.addresses import Address
from anyshard.planner.schedule import DEFAULT_BUFFER_BYTES, check_cap
from anyshard.rules import Rules, as_rules
from anyshard.runtime import devices, memory, settings
from anyshard.state.describe import Inventory
from anyshard.state.walk import flatten
from anyshard.sync.bridge import Bridge, Sides, Terms
from anyshard.sync.deal import Load, Request
from anyshard.sync.hub import Offer
from anyshard.sync.line import HubStore, Line
from anyshard.sync.survey import Document, Surveyor
from anyshard.tensor.local import as_local

T = TypeVar("T")

_SUCCESSION = 3.0  # seconds in which a new publisher may take a lost one's place unremarked


class _Turn(NamedTuple):
    """A publication that the hub has granted, and that the publisher's ranks now wait to send."""

    publisher: str
    offer: Offer
    bridge: Bridge


class Subscriber:
    """Pulls weights from the `Publisher` at `address`, which may start earlier or later.

    Making it, `pull`, `stream` and `poll` are collective over `group`: the whole job by default, a
    mesh, a process group, or `LOCAL`. After an error, the next call connects afresh, so it finds
    a restarted publisher.
    """

    def __init__(
        self, address: str, *, group: Any = None, secret: str | bytes | None = None
    ) -> None:
        # A channel of its own, so that a pull may wait in one thread while others make calls.
        self._group, self._own_job = as_group(group).on_channel("subscriber"), current_job()
        self._address, self._index = address, self._group.index
        self._surveyor = Surveyor("target", reading=False)
        self._news = threading.Event()
        self._bridge: Bridge | None = None
        self._publisher: str | None = None  # whom all ranks were last connected to
        self._pulled: tuple[str, Offer] | None = None
        self._turn: _Turn | None = None
        self._loads_left = 0  # of the stream that has the turn
        self._is_closed = False
        self._bytes_received = 0

        def body(call: Call) -> None:
            with call.attempt():
                Address.parse(address)
                self._line = Line(secret, self._on_notice)
            self._job: str = call.agree({"address": address}, secrets.token_hex(8))[0].value

        self._run("Subscriber", body)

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
            if self._connect(call, 0) and self._index == 0:
                with suppress(PeerError):
                    offer = self._line.ask("peek")
            offer = call.gather(offer)[0].value
            return offer is not None and offer[0] != self._pulled_serial()

        return self._run("poll", body)

    @memory.collector_paused()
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

        def prepare(call: Call) -> tuple[Inventory, list[Document], float]:
            with call.attempt():
                seconds, targets = settings.seconds(timeout), Inventory(flatten(into))
                request = _request(
                    rules, max_buffer_bytes, verify, strict=strict, skip_unchanged=skip_unchanged
                )
                targets.require_writable()
            survey = self._surveyor.survey(call, targets, {"arguments": repr(request)})
            return targets, [Document.of(request), survey], seconds

        self._give_up_stream()
        with self._pulling(touched=False):
            targets, documents, seconds = self._run("pull", prepare)
            own = {key: tensor.shards for key, tensor in targets.tensors.items()}
            device = accelerator_of(own.values())
            turn, terms = self._begin(documents, device, seconds)
        with self._pulling(touched=True):
            torch.autograd.graph.increment_version([leaf.value for leaf in targets.leaves.values()])
            self._carry(turn, terms, terms.deal.loads[0], own, device)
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

        def prepare(call: Call) -> tuple[Request, dict[str | None, torch.device], float]:
            with call.attempt():
                seconds, places = settings.seconds(timeout), _device_map(device)
                if dtype is not None and not getattr(dtype, "is_floating_point", False):
                    raise InvalidValueError(f"dtype must be a floating torch.dtype: got {dtype!r}")
                name = None if dtype is None else dtype_name(dtype)
                request = _request(rules, max_buffer_bytes, verify, dtype=name)
                check_cap(max_buffer_bytes // 2)
            call.agree({"arguments": repr(request)})
            return request, places, seconds

        self._give_up_stream()
        with self._pulling(touched=False):
            request, places, seconds = self._run("stream", prepare)
            wire = next(filter(devices.is_accelerator, places.values()), None)
            turn, terms = self._begin([Document.of(request)], wire, seconds)
        for index, load in enumerate(terms.deal.loads):
            if self._turn is not turn:
                raise InvalidValueError("this stream was given up when the next call began")
            with self._pulling(touched=index > 0):
                bucket = {}
                for source, key, _ in load.pairs:
                    place = places.get(terms.device_types[source], places.get(None, devices.CPU))
                    if key not in bucket:
                        bucket[key] = memory.empty(*terms.deal.want[key][1:3], place)
                self._carry(
                    turn, terms, load, {k: as_local(t, k).shards for k, t in bucket.items()}, wire
                )
            self._loads_left = len(terms.deal.loads) - index - 1
            try:
                while bucket:
                    yield (key := next(iter(bucket))), bucket.pop(key)
            except GeneratorExit:
                if self._turn is turn:
                    self._give_up_stream()
                raise
        self._finish(turn)

    def _give_up_stream(self) -> None:
        """Leaves a stream that is half read, so that nobody waits for this rank's next load."""
        if self._turn is not None and self._loads_left:
            self._reset()
            self._group.leave("pull", "it stopped reading the stream")
        self._turn = None

    def _begin(
        self, documents: list[Document], device: torch.device | None, seconds: float
    ) -> tuple[_Turn, Terms]:
        turn = self._turn = self._run("pull", lambda call: self._await_turn(call, seconds))
        return turn, self._together(lambda: turn.bridge.open(documents, {}, device))

    def _carry(self, turn: _Turn, terms: Terms, load: Load, own: Any, device: Any) -> None:
        traffic = self._together(lambda: turn.bridge.carry(terms, load, own, device))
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
        """Waits in short steps, in which the ranks see each other's failures."""
        deadline, give_up = time.monotonic() + seconds, None
        while True:
            memory.limit_pause()
            pause = max(min(settings.pause(), deadline - time.monotonic()), 0)
            had_one, grant = self._publisher is not None, None
            self._news.clear()
            if is_connected := self._connect(call, pause):
                give_up = None
                if self._index == 0:
                    with suppress(PeerError):
                        grant = self._line.ask(
                            "claim", self._job, len(self._group.ranks), self._pulled_serial()
                        )
            elif had_one:
                give_up = time.monotonic() + _SUCCESSION
            now = time.monotonic()
            verdict = grant, now >= deadline, give_up is not None and now >= min(give_up, deadline)
            grant, is_late, is_lost = call.gather(verdict)[0].value
            if grant is not None:
                return self._take(call, grant[0], Offer(*grant[1]))
            if is_lost:
                raise PeerError(
                    f"the publisher at {self._address} has died or closed; "
                    "call again to wait for its successor"
                )
            if is_late:
                what = "published nothing new" if is_connected else "did not answer"
                raise PeerTimeoutError(
                    f"the publisher at {self._address} {what} within {seconds:g} s"
                )
            if is_connected and self._index == 0:
                self._news.wait(pause)

    def _take(self, call: Call, name: str, offer: Offer) -> _Turn:
        assert self._publisher is not None
        if self._bridge is None:
            sides = Sides(self._line.publisher_size, len(self._group.ranks))
            try:
                with call.attempt():
                    store = HubStore(self._line, name)
                    self._bridge = Bridge(
                        store, self._address, sides, sides.publishers + self._index
                    )
            except BaseException:
                self._reset()
                raise
        return _Turn(self._publisher, offer, self._bridge)

    def _connect(self, call: Call, seconds: float) -> bool:
        """Whether all ranks are connected to one publisher, after trying for `seconds`."""
        if self._publisher is not None:
            if [a.value for a in call.gather(self._line.publisher)] == [self._publisher]:
                return True
            self._reset()
        with call.attempt():
            try:
                if self._line.publisher is None:
                    self._line.connect(self._address, seconds)
            except PeerError as error:
                if isinstance(error, PermissionError):
                    raise
        publishers = [answer.value for answer in call.gather(self._line.publisher)]
        self._publisher = publishers[0] if len(publishers) == 1 else None
        return self._publisher is not None

    def _pulled_serial(self) -> int | None:
        """Of the publisher that is there now. A restarted one's publications are all new."""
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
        self._line.hang_up()
        if bridge is not None:
            bridge.close()

    def _run(self, label: str, body: Callable[[Call], T]) -> T:
        if self._is_closed:
            raise InvalidValueError("this Subscriber is closed")
        if current_job() is not self._own_job:
            raise InvalidValueError("the process group has changed; make the Subscriber after it")
        return self._group.run(label, body)

    def close(self) -> None:
        """Leaves the publisher. Not collective."""
        if not self._is_closed:
            self._is_closed = True
            self._give_up_stream()
            self._reset()
            self._line.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _request(rules: Rules, cap: int, verify: bool, **options: Any) -> Request:
    return Request(
        [rule.to_data() for rule in as_rules(rules)], check_cap(cap), bool(verify), **options
    )


def _device_map(device: Any) -> dict[str | None, torch.device]:
    """Places by the publisher's device type, with None for every type."""
    places = {}
    for kind, place in device.items() if isinstance(device, Mapping) else [(None, device)]:
        try:
            places[kind and torch.device(kind).type] = torch.empty(0, device=place).device
        except (RuntimeError, TypeError, AssertionError) as error:
            raise InvalidValueError(f"device={device!r} cannot be used here: {error}") from None
    return places
