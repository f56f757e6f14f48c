"""`Subscriber`: the serving job's end of a weight sync."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import torch

from anyshard import patches, settings
from anyshard.comm.call import Call
from anyshard.comm.job import Group
from anyshard.comm.world import as_group, current_job
from anyshard.errors import InvalidTypeError, InvalidValueError
from anyshard.move.dtypes import dtype_name
from anyshard.move.program import accelerator_of
from anyshard.net.addresses import Address
from anyshard.planner.schedule import DEFAULT_BUFFER_BYTES, check_cap
from anyshard.rules import Rules, as_rules
from anyshard.rules.patterns import pattern
from anyshard.runtime import collector, devices
from anyshard.runtime.profiling import profiled
from anyshard.state.describe import TARGET, LocalState
from anyshard.state.walk import flatten
from anyshard.sync import staged
from anyshard.sync.description import Description
from anyshard.sync.fetch import Fetched, Fetcher, FetchRequest, Local, Places
from anyshard.sync.link import Link, Pulled
from anyshard.sync.loader_tracing.loader_plan import CacheKey
from anyshard.sync.loader_tracing.trace import Loader
from anyshard.sync.messages import PullOptions
from anyshard.sync.protocol import Claim
from anyshard.sync.same_job import SameJobLink, SameJobPublisher
from anyshard.sync.staged import Staged

_MAX_NAME = 256  # characters

Weights = Iterable[tuple[str, torch.Tensor]]


class Subscriber:
    """Pulls weights from the `Publisher` at `address`, which may start earlier or later.

    Making it, `describe`, `poll`, `pull`, `stage` and `stream` are collective over `group`: the
    whole job by default, a mesh, a process group, or `LOCAL`. After an error, the next call
    connects afresh, so it finds a restarted publisher.

    Args:
        name: by which the publisher lists this job, and knows it again after a restart.
        relay: pass each version on to jobs with the same layout, and get it from them, so that the
            publisher sends it once. Named subscribers do, unless this is False.
        tied: patterns of tensors that a `loader` or a stream's reader takes for one, such as a
            head and an embedding. A pull raises unless those with the same shape are equal.
    """

    def __init__(
        self,
        address: str | SameJobPublisher,
        *,
        name: str | None = None,
        relay: bool | None = None,
        group: Any = None,
        secret: str | bytes | None = None,
        tied: Sequence[str] = (),
    ) -> None:
        # Calls of its own, so that a pull may wait in one thread while others make calls.
        group, self._own_job = as_group(group), current_job()
        group.require_real_ranks("Subscriber")
        self._group: Group = group.named(f"subscriber {group.name}".strip())
        self._pulled: Pulled | None = None
        self._staged: Pulled | None = None  # if that is the latest to have been fetched
        self._is_closed = False
        relays, size = name is not None if relay is None else bool(relay), len(group.ranks)

        def body(call: Call) -> str:
            with ExitStack() as on_failure:
                with call.attempt():
                    _check_name(name)
                    self._tied = _checked_patterns(tied)
                    self._link = _link_to(address, secret, call.index, size)
                    on_failure.callback(self._link.close)
                call.agree({"address": str(address), "name": repr(name), "relay": str(relays)})
                job = call.new_token()
                on_failure.pop_all()
            return job

        self._group.barrier("Subscriber")
        job = self._group.run("Subscriber", body)
        self._group = self._group.named(f"subscriber {job}")
        self._fetcher = Fetcher(self._group, self._link, Claim(job, name, size), relays)
        if relays:  # a thread that is still inside torch would abort the process
            patches.AT_EXIT.install(self._leave)

    @property
    def version(self) -> int | None:
        """The version that was last pulled whole or committed, if any."""
        return self._pulled and self._pulled.offer.version

    @property
    def bytes_received(self) -> int:
        """All that this rank has received from publishers and relays."""
        return self._fetcher.bytes_received

    def poll(self) -> bool:
        """Whether there is a publication that this job has neither pulled nor staged.

        It does not wait for one.
        """
        self._open_group().barrier("poll")
        known = self._staged or self._pulled
        return self._group.run("poll", lambda call: self._link.has_news(call, known))

    def describe(self, timeout: float | None = None) -> Description:
        """The `version`, `shapes`, `dtypes` and plain `values` of what is on offer.

        It waits up to `timeout` seconds for an offer, and fetches no tensor.
        """
        self._open_group().barrier("describe")
        with self._group.refusing("describe"):
            seconds = settings.seconds(timeout)
        return Description.of(
            self._group.run("describe", lambda c: self._link.describe(c, seconds))
        )

    @collector.paused()
    @profiled("pull")
    def pull(
        self,
        into: Any,
        timeout: float | None = None,
        *,
        rules: Rules = None,
        loader: Loader | None = None,
        strict: bool = True,
        verify: bool = False,
        delta: bool = False,
        skip_unchanged: bool = False,
        again: bool = False,
        max_buffer_bytes: int = DEFAULT_BUFFER_BYTES,
    ) -> int:
        """Fills a module or a state dict with a publication that this job hasn't pulled.

        It waits up to `timeout` seconds for one (by default `ANYSHARD_TIMEOUT`). Every rank returns
        its version, or every rank raises an error whose `touched` says if `into` may have changed.

        Args:
            rules: map the publisher's names and shapes to these: see `anyshard.rules`.
            loader: a function that loads `(name, whole tensor)` pairs into `into`. The result is as
                if it got all of them, but only the boxes that it copies travel.
            strict: also refuse published tensors that have no target and no `Ignore` rule. With a
                `loader`, those that it passes over while it leaves a parameter unfilled.
            verify: compare the fingerprints of what was sent and what landed.
            delta: send only the elements that differ from those in `into`.
            skip_unchanged: leave out tensors that have changed on neither side since the last pull.
            again: take what is on offer even if this job has pulled it.
        """
        fetcher = self._begin()
        with fetcher.reporting():
            options = partial(
                _options,
                rules,
                max_buffer_bytes,
                verify,
                strict=bool(strict),
                delta=bool(delta),
                skip_unchanged=bool(skip_unchanged),
            )
            request = self._request("pull", into, timeout, options, loader, again, self._pulled)

            def in_place(targets: Local) -> Local:
                fetcher.is_touched = True
                request.targets.mark_written(request.targets.tensors)
                return targets

            fetched = fetcher.fetch(request, in_place)
            try:
                _load(fetched, self._streamed(fetched, request.device), request.targets)
            except BaseException as error:
                fetcher.give_up(f"its loader raised {error!r:.500}")
                raise
            if fetched.layout is not None:
                fetched.layout.judge(self._group, request.options.strict)
            fetcher.finish(fetched.turn, fetched, is_in_use=True)
        self._pulled, self._staged = fetched.turn.pulled, None
        return self._pulled.offer.version

    @collector.paused()
    def stage(
        self,
        into: Any,
        timeout: float | None = None,
        *,
        rules: Rules = None,
        loader: Loader | None = None,
        strict: bool = True,
        verify: bool = False,
        delta: bool = False,
        again: bool = False,
        device: Any = None,
        max_buffer_bytes: int = DEFAULT_BUFFER_BYTES,
    ) -> Staged:
        """As `pull`, but into new memory, so `into` stays as it is until the result's `commit()`.

        That memory is on the devices of `into`, or on `device`.
        """
        fetcher = self._begin()
        with fetcher.reporting():
            options = partial(
                _options, rules, max_buffer_bytes, verify, strict=bool(strict), delta=bool(delta)
            )
            known = self._staged or self._pulled
            request = self._request("stage", into, timeout, options, loader, again, known, device)
            place = None if device is None else _device(device)
            fetched = fetcher.fetch(request, lambda own: staged.buffers_like(own, place, delta))
            wholes = list(self._streamed(fetched, request.device))
            fetcher.finish(fetched.turn, fetched, is_in_use=False)
        self._staged = pulled = fetched.turn.pulled
        return Staged(pulled.offer.version, partial(self._commit, request, fetched, wholes, pulled))

    def _commit(
        self, request: FetchRequest, fetched: Fetched, wholes: Weights, pulled: Pulled
    ) -> None:
        """Copies a staged version into its target.

        It refuses once a later version has been staged.
        """
        now, relay = self._pulled, self._link.relay
        if now and now.publisher == pulled.publisher and now.offer.serial > pulled.offer.serial:
            raise InvalidValueError(
                f"version {pulled.offer.version} was staged before version {now.offer.version}, "
                "which the target has now"
            )
        targets = LocalState(flatten(request.into), TARGET)
        targets.require_writable()
        layout, before = fetched.layout, request.targets
        if targets.signature() != before.signature() or (
            layout
            and layout.cache_key != CacheKey.of(layout.cache_key.loader, request.options, targets)
        ):
            raise InvalidValueError("the target has other tensors than when it was staged for")
        places = (layout.places if layout else targets).shards
        targets.mark_written(targets.tensors)
        parts = [part for shards in fetched.landed.values() for part in shards.parts]
        staged.keep_for_this_stream(parts + [whole for _, whole in wholes])
        staged.copy(places, fetched.landed)
        _load(fetched, iter(wholes), targets)
        if layout is not None and len(self._group.ranks) == 1:  # else at the next call
            layout.judge(self._group, request.options.strict)
        self._pulled = pulled
        if self._staged == pulled:
            self._staged = None
        if relay is not None:
            relay.move(pulled.offer.serial, {key: places[key] for key in fetched.landed})
        self._fetcher.announce(pulled)

    def _request(
        self,
        label: str,
        into: Any,
        timeout: float | None,
        options: partial[PullOptions],
        loader: Loader | None,
        again: bool,
        known: Pulled | None,
        device: Any = None,
    ) -> FetchRequest:
        """Checks the arguments, on every rank and against each other's."""
        self._open_group().barrier(label)  # so that it pairs, whatever became of the last
        with self._group.refusing(label):
            seconds, targets = settings.seconds(timeout), LocalState(flatten(into), TARGET)
            checked = options(tied=self._tied)
            targets.require_writable()
            if loader is not None and not callable(loader):
                raise InvalidTypeError(f"loader must be a function of the weights, not {loader!r}")
            wire = accelerator_of(targets.shards.values()) if device is None else _device(device)
        terms = {"arguments": repr(checked), "loader": str(bool(loader)), "again": str(bool(again))}
        self._group.run(label, lambda call: call.agree(terms))
        cache_key = None if loader is None else CacheKey.of(loader, checked, targets)
        wire = wire if wire is not None and devices.is_accelerator(wire) else None
        return FetchRequest(
            into, targets, checked, cache_key, seconds, None if again else known, wire
        )

    def _streamed(self, fetched: Fetched, device: torch.device | None) -> Iterator[Any]:
        places: Places = {None: device or devices.CPU}
        return self._fetcher.stream(fetched.turn, fetched.agreed, places, device)

    def stream(
        self,
        timeout: float | None = None,
        *,
        rules: Rules = None,
        dtype: torch.dtype | None = None,
        device: Any = "cpu",
        unwrap: bool = False,
        verify: bool = False,
        again: bool = False,
        max_buffer_bytes: int = DEFAULT_BUFFER_BYTES,
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """As `pull`, but yields `(name, whole tensor)` on every rank, for an engine's own loader.

        Tensors are new, and are fetched in buckets of half of `max_buffer_bytes`; a larger one
        comes alone. The publication counts as pulled, and `version` is set, at the end.

        Args:
            dtype: what floating-point tensors are cast to, except quantised ones and their scales,
                and those that a published transformers model keeps in float32.
            device: where they go, or a map to that from the publisher's device types, such as
                `{"cuda": "cuda:1"}`. Types that it lacks go to the CPU.
            unwrap: leave out of the names the prefixes that DDP and `torch.compile` add.
        """
        fetcher = self._begin()
        with fetcher.reporting():
            self._open_group().barrier("stream")
            with self._group.refusing("stream"):
                seconds, places = settings.seconds(timeout), _device_map(device)
                if dtype is not None and not getattr(dtype, "is_floating_point", False):
                    raise InvalidValueError(f"dtype must be a floating torch.dtype: got {dtype!r}")
                name = None if dtype is None else dtype_name(dtype)
                options = _options(
                    rules,
                    max_buffer_bytes,
                    verify,
                    dtype=name,
                    keeps_wrappers=not unwrap,
                    tied=self._tied,
                )
                check_cap(max_buffer_bytes // 2)
            self._group.run(
                "stream", lambda call: call.agree({"arguments": repr((options, bool(again)))})
            )
            wire = next(filter(devices.is_accelerator, places.values()), None)
            turn, agreed = fetcher.open_stream(
                options, seconds, None if again else self._pulled, wire
            )
        try:
            for item in fetcher.stream(turn, agreed, places, wire):
                fetcher.is_touched = True
                yield item
                del item
        except GeneratorExit:
            if fetcher.has(turn):
                fetcher.give_up()
            raise
        with fetcher.reporting():
            fetcher.finish(turn, None, is_in_use=True)
        self._pulled, self._staged = turn.pulled, None

    def _begin(self) -> Fetcher:
        self._fetcher.give_up()
        self._fetcher.is_touched = False
        return self._fetcher

    def _open_group(self) -> Group:
        if self._is_closed:
            raise InvalidValueError("this Subscriber is closed")
        if current_job() is not self._own_job:
            raise InvalidValueError("the process group has changed; make the Subscriber after it")
        return self._group

    def stop_relaying(self) -> None:
        """Stops passing on the last version, once running pulls of it end. Not collective.

        Call it before the target's memory is unmapped. The next pull starts relaying again.
        """
        if (relay := self._link.relay) is not None:
            relay.stop()

    def close(self) -> None:
        """Leaves the publisher, once the pulls that it is relaying end. Not collective."""
        if not self._is_closed:
            self._is_closed = True
            self._fetcher.give_up()
            self.stop_relaying()
            self._leave()
            self._group.close()

    def _leave(self) -> None:
        patches.AT_EXIT.remove(self._leave)
        self._link.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _link_to(
    address: str | SameJobPublisher, secret: str | bytes | None, index: int, size: int
) -> Link | SameJobLink:
    if isinstance(address, SameJobPublisher):
        return SameJobLink(address)
    Address.parse(address)
    return Link(address, secret, index, size)


def _checked_patterns(tied: Sequence[str]) -> list[str]:
    if isinstance(tied, str):
        raise InvalidTypeError(f"tied is a list of patterns: got {tied!r}")
    for text in tied:
        pattern(text)
    return list(tied)


def _check_name(name: object) -> None:
    if name is not None and not (isinstance(name, str) and 0 < len(name) <= _MAX_NAME):
        raise InvalidValueError(f"a name is a string of 1 to {_MAX_NAME} characters: got {name!r}")


def _options(rules: Rules, cap: int, verify: bool, **more: Any) -> PullOptions:
    listed = [rule.to_data() for rule in as_rules(rules)]
    return PullOptions(listed, check_cap(cap), bool(verify), **more)


def _load(
    fetched: Fetched, wholes: Iterator[tuple[str, torch.Tensor]], targets: LocalState
) -> None:
    """Does the rest of a loader's work. Other ranks need this one to take all of `wholes`."""
    if (layout := fetched.layout) is not None:
        layout.load(wholes, targets)
    deque(wholes, 0)


def _device(device: Any) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, TypeError, AssertionError) as error:
        raise InvalidValueError(f"device={device!r} cannot be used here: {error}") from None


def _device_map(device: Any) -> dict[str | None, torch.device]:
    """The device for each of the publisher's device types. The key None stands for any type."""
    if not isinstance(device, Mapping):
        return {None: _device(device)}
    try:
        return {kind and torch.device(kind).type: _device(place) for kind, place in device.items()}
    except (RuntimeError, TypeError) as error:
        raise InvalidValueError(f"device={device!r} cannot be used here: {error}") from None
