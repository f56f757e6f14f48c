"""`Fetcher`: the steps of a pull, a stream or a staging, on one rank of the subscribing job."""

from __future__ import annotations

import logging
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import msgspec
import torch

from anyshard.comm.call import Call
from anyshard.comm.job import Group
from anyshard.errors import AnyshardError, InvalidValueError, MismatchError, PeerError
from anyshard.move.program import PARTLY_WRITTEN
from anyshard.move.shards import Shards
from anyshard.runtime import devices, memory
from anyshard.state.describe import GlobalState, LocalState, PlanCache
from anyshard.sync import verify
from anyshard.sync.link import Link, Pulled, Turn
from anyshard.sync.loader_tracing.loader_plan import CacheKey, LoaderPlan, plan_together
from anyshard.sync.messages import Document, PullOptions, summary_of
from anyshard.sync.protocol import Claim
from anyshard.sync.pull import TargetBatch
from anyshard.sync.pull_runner import Agreed
from anyshard.sync.same_job import SameJobLink
from anyshard.tensor.local import as_local

log = logging.getLogger("anyshard")

T = TypeVar("T")
Local = Mapping[str, Shards]
Places = Mapping[str | None, torch.device]  # by the publisher's device type; None stands for any

_RELAY_PATIENCE = 30.0  # the most seconds in which a relay must take up a pull


class FetchRequest(NamedTuple):
    """What a pull or a staging is to fill, and how."""

    into: Any
    targets: LocalState
    options: PullOptions
    cache_key: CacheKey | None  # if there is a loader
    seconds: float
    pulled: Pulled | None  # what not to fetch again
    device: torch.device | None  # the accelerator on which it lands


class Fetched(NamedTuple):
    """The state of a pull once the subscriber's own tensors have arrived."""

    turn: Turn
    agreed: Agreed
    landed: Local  # this rank's tensors that it filled
    layout: LoaderPlan | None
    wanted: Document
    content_digest: bytes | None  # if this job passes it on


class Fetcher:
    """Takes one subscribing rank through the steps of a pull. Its methods are collective."""

    def __init__(self, group: Group, link: Link | SameJobLink, claim: Claim, relays: bool) -> None:
        self.bytes_received = 0
        self.is_touched = False  # whether the call under way may have written to its target
        self._group, self._link, self._claim, self._relays = group, link, claim, relays
        self._summaries = PlanCache[Document](1)
        self._layout: LoaderPlan | None = None
        self._turn: Turn | None = None

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """After an error, drops the connection, and adds whether the target was touched."""
        try:
            yield
        except BaseException as error:
            if self._turn is not None:
                self._turn = None
                self._link.reset()
            if isinstance(error, AnyshardError) and not hasattr(error, "touched"):
                state = "may be partly written" if self.is_touched else "was not touched"
                text = str(error).removesuffix(f". {PARTLY_WRITTEN}")
                error.args = (f"{text}\nThe subscriber's target {state}.",)
                error.touched = self.is_touched  # type: ignore[attr-defined]
            raise

    def give_up(self, reason: str = "it stopped reading the stream") -> None:
        """Leaves a pull that is under way, so that nobody waits for this rank's next step."""
        if self._turn is not None:
            self._turn = None
            self._link.reset()
            self._group.leave("pull", PeerError(reason))

    def fetch(self, request: FetchRequest, landing: Callable[[Local], Local]) -> Fetched:
        """Pulls, from the publisher or a relay, into the memory that `landing` gives."""
        while True:
            turn, layout, documents, is_passed_on = self._take_turn(request)
            places = (layout.places if layout else request.targets).shards
            try:
                agreed = self._open(turn, documents, request)
                own = {key: places[key] for key in agreed.plan.placed.keys if key in places}
                landed = self._together(partial(self._make_room, turn, request, own, landing))
                if agreed.plan.placed.keys:
                    self._carry(turn, agreed, agreed.plan.placed, landed, request.device)
                is_passed_on = is_passed_on and not agreed.plan.warnings  # which each job is to get
                content_digest = (
                    self._together(partial(verify.content_digest, landed)) if is_passed_on else None
                )
                if turn.is_relayed:
                    self._together(partial(turn.joint_job.compare, content_digest or b""))
                return Fetched(turn, agreed, landed, layout, documents[1], content_digest)
            except (PeerError, MismatchError) as error:
                if not turn.is_relayed:
                    raise
                log.info("a relay has failed, so this pull starts again: %s", error)
                self._link.give_up_relay(turn)
                self._group.barrier("pull")
                request = request._replace(pulled=None)

    def _take_turn(
        self, request: FetchRequest
    ) -> tuple[Turn, LoaderPlan | None, list[Document], bool]:
        """Waits for a grant.

        Returns it, the options, the summary, and whether this job can relay.
        """
        layout, cache_key = None, request.cache_key
        if cache_key is not None:
            is_known = self._layout is not None and self._layout.cache_key == cache_key
            votes = self._group.run("pull", lambda call: call.gather(is_known, bool))
            layout = self._layout = self._layout if all(vote for vote, _ in votes) else None
            if layout is not None:  # a commit may have run its loader since
                layout.share_findings(self._group)
        while True:
            options = layout.applied_to(request.options) if layout else request.options
            documents, kind = [Document.of(options)], None
            if layout is not None or cache_key is None:
                places = layout.places if layout else request.targets
                documents.append(self._group.run("pull", partial(self._summarise, places)))
                if self._relays and not options.streamed:
                    kind = "".join(document.digest for document in documents)
            expects = None if cache_key is None else layout.digest if layout else ""
            claim = msgspec.structs.replace(self._claim, expects=expects, kind=kind)
            found = self._ask(claim, request.seconds, request.pulled)
            if isinstance(found, Turn):
                return found, layout, documents, kind is not None
            assert cache_key is not None
            self._layout = None
            layout = self._layout = plan_together(
                self._group,
                cache_key,
                request.into,
                request.targets,
                request.options,
                found.summary,
            )

    def _summarise(self, places: LocalState, call: Call) -> Document:
        def summarise(state: GlobalState) -> Document:
            return Document.of(summary_of(call, places, state))

        return self._summaries.agree(call, [places], summarise, {})[0]

    def _ask(self, claim: Claim, seconds: float, pulled: Pulled | None) -> Any:
        found = self._group.run("pull", lambda call: self._link.claim(call, seconds, claim, pulled))
        if isinstance(found, Turn):
            self._turn = found
        return found

    def _open(self, turn: Turn, documents: list[Document], request: FetchRequest) -> Agreed:
        if not turn.is_relayed:
            agreed = self._together(lambda: turn.joint_job.open(documents, {}, request.device))
            with self._group.refusing("pull"):  # the program may have made warnings errors
                for text in agreed.plan.warnings:
                    warnings.warn(text, stacklevel=1)
            return agreed
        plain = Document.of(
            msgspec.structs.replace(
                request.options, rules=[], verify=False, strict=True, is_copy=True
            )
        )
        patience = min(max(request.seconds / 4, 1), _RELAY_PATIENCE)
        timer = threading.Timer(patience, self._link.give_up_relay, (turn,))
        timer.start()
        try:
            return self._together(lambda: turn.joint_job.open([plain, documents[1]], {}, None))
        finally:
            timer.cancel()

    def _make_room(
        self, turn: Turn, request: FetchRequest, own: Local, landing: Callable[[Local], Local]
    ) -> Local:
        if (relay := self._link.relay) and request.options.delta and turn.grant.has_company:
            relay.remember(own)
        return landing(own)

    def open_stream(
        self, options: PullOptions, seconds: float, pulled: Pulled | None, wire: torch.device | None
    ) -> tuple[Turn, Agreed]:
        turn: Turn = self._ask(self._claim, seconds, pulled)
        return turn, self._together(lambda: turn.joint_job.open([Document.of(options)], {}, wire))

    def stream(
        self, turn: Turn, agreed: Agreed, places: Places, wire: torch.device | None
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields this rank's whole tensors.

        A tied one is kept until its last key has been yielded.
        """
        plan, rank = agreed.plan, self._link.publisher_size + self._group.index
        due, kept = Counter(plan.twins.values()), dict[str, torch.Tensor]()
        for bucket in plan.streamed:
            self._require(turn)
            with self.reporting():
                new, keys = {}, [key for key in bucket.keys if rank in plan.want[key].sharding.mesh]
                for key in (key for key in keys if key not in plan.twins):
                    place = places.get(plan.device_types[key], places.get(None, devices.CPU))
                    new[key] = memory.empty(plan.want[key].shape, plan.want[key].dtype, place)
                self._carry(
                    turn, agreed, bucket, {k: as_local(t, k).shards for k, t in new.items()}, wire
                )
            for key in keys:
                if (first := plan.twins.get(key)) is not None:
                    due[first] -= 1
                    new[key] = kept[first].clone() if due[first] else kept.pop(first)
                elif due[key]:
                    kept[key] = new[key].clone()
                yield key, new.pop(key)

    def _require(self, turn: Turn) -> None:
        if self._turn is not turn:
            raise InvalidValueError("this stream was given up when the next call began")

    def has(self, turn: Turn) -> bool:
        return self._turn is turn

    def finish(self, turn: Turn, fetched: Fetched | None, is_in_use: bool) -> None:
        """Tells the publisher, once every rank has come this far."""
        self._require(turn)
        relay, offer = self._link.relay, turn.grant.offer
        holds = relay is not None and fetched is not None and fetched.content_digest is not None

        def hold() -> None:
            if relay is not None and fetched is not None and fetched.content_digest is not None:
                keys = fetched.agreed.plan.placed.keys
                relay.hold(
                    offer.serial, fetched.wanted, fetched.landed, fetched.content_digest, keys
                )

        self._together(hold)
        turn.joint_job.finish()
        self._turn = None
        if is_in_use:
            self.announce(turn.pulled)
        self._link.tell_done(holds)

    def announce(self, pulled: Pulled) -> None:
        """Says which version this job now runs. It waits for nothing."""
        if self._claim.name is not None:
            self._link.tell_version(self._claim.name, pulled)

    def _carry(
        self, turn: Turn, agreed: Agreed, bucket: TargetBatch, own: Local, device: Any
    ) -> None:
        traffic = self._together(lambda: turn.joint_job.carry(agreed, bucket, own, device))
        self.bytes_received += traffic.bytes_received

    def _together(self, step: Callable[[], T]) -> T:
        """Runs a step, and raises on all of this job's ranks if it failed on any."""

        def body(call: Call) -> T:
            with call.attempt():
                return step()

        return self._group.run("pull", body)
