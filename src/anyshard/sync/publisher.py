"""`Publisher`: the training job's end of a weight sync."""

from __future__ import annotations

import atexit
import time
from collections.abc import Mapping
from typing import Any, Self

import torch

from anyshard.comm.call import Call
from anyshard.comm.world import as_group
from anyshard.errors import InvalidValueError, PeerError, PeerTimeoutError
from anyshard.geometry.box import as_int
from anyshard.move.dtypes import as_bits
from anyshard.move.program import accelerator_of
from anyshard.move.shards import Shards
from anyshard.net.addresses import Address, own_host
from anyshard.runtime import devices, memory, settings
from anyshard.state.describe import Inventory
from anyshard.state.walk import flatten, name_key
from anyshard.sync.hub import Hub, Offer
from anyshard.sync.server import Publication, Server
from anyshard.sync.survey import Surveyor
from anyshard.tensor.local import check_readable


class Publisher:
    """Serves a job's weights to any number of `Subscriber` jobs.

    Making it, `publish` and `close` are collective over `group`: the whole job by default, a mesh,
    a process group, or `LOCAL`. The group's first rank listens on `address`, such as
    "tcp://127.0.0.1:5600". Any address but loopback needs `secret` or `ANYSHARD_SECRET`.
    """

    def __init__(
        self, address: str, *, group: Any = None, secret: str | bytes | None = None
    ) -> None:
        self._group = as_group(group)
        self._surveyor = Surveyor("published state", reading=True)
        self._hub: Hub | None = None
        self._server: Server | None = None
        self._snapshot: Publication | None = None
        self._offer = Offer(serial=0, version=-1)
        try:
            self._group.run("Publisher", lambda c: self._start(c, address, secret))
        except BaseException:
            self._shut()
            raise
        atexit.register(self._shut)  # a thread that is still inside torch would abort the process

    def _start(self, call: Call, address: str, secret: str | bytes | None) -> None:
        reachable = None
        with call.attempt():
            if call.rank == call.ranks[0]:
                self._hub = Hub(address, secret, len(call.ranks))
                host, port = Address.parse(self._hub.address)
                anywhere = host in ("0.0.0.0", "::")
                reachable = str(Address(own_host() if anywhere else host, port))
        self._address: str = call.gather(reachable)[0].value
        report = self._hub.report if self._hub else lambda *_: None
        with call.attempt():
            self._server = Server(self._address, secret, call.index, report)

    @property
    def address(self) -> str:
        """What subscribers connect to. If the port was given as 0, this has the real one."""
        return self._address

    @property
    def bytes_sent(self) -> int:
        """All that this rank has sent to subscribers, in pulls that have ended."""
        return self._open_server().bytes_sent

    @memory.collector_paused()
    def publish(
        self,
        state: Any,
        version: int | None = None,
        *,
        wait_for: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Offers a module or a state dict as `version`, by default one more than the last.

        With `wait_for=n`, it serves the live tensors, and returns when n jobs have them and nobody
        is reading. It raises if a subscriber does not fit, or after `timeout` seconds (by default
        `ANYSHARD_TIMEOUT`). Without, it copies this rank's shards to host memory and returns, and
        the copy is served in the background until the next publication.
        """
        server = self._open_server()

        def body(call: Call) -> None:
            with call.attempt():
                if server.lost:
                    raise PeerError(server.lost)
                number = self._offer.version + 1 if version is None else as_int(version, "version")
                if wait_for is not None and as_int(wait_for, "wait_for") < 1:
                    raise InvalidValueError(f"wait_for counts jobs, from 1: got {wait_for}")
                deadline = time.monotonic() + settings.seconds(timeout)
                inventory = Inventory(flatten(state))
                if not isinstance(state, Mapping | list | tuple | torch.nn.Module):
                    inventory.require_tensors("state")
                for key, tensor in inventory.tensors.items():
                    check_readable(tensor, name_key(key))
            terms = {"version": str(number), "wait_for": str(wait_for)}
            survey = self._surveyor.survey(call, inventory, terms)
            spare = self._retire_snapshot(server)
            tensors = {key: tensor.shards for key, tensor in inventory.tensors.items()}
            self._offer = Offer(self._offer.serial + 1, number)
            if wait_for is None:
                self._snapshot = Publication(survey, _copied(tensors, inventory.ties, spare), None)
                self._open(call, server, self._snapshot)
            else:
                live = Publication(survey, tensors, accelerator_of(tensors.values()))
                self._serve_live(call, server, live, wait_for, deadline)

        self._group.run("publish", body)

    def _retire_snapshot(self, server: Server) -> Mapping[str, Shards]:
        """Stops offering the last snapshot. Returns its memory, unless a pull is still reading."""
        old, self._snapshot = self._snapshot, None
        if old is None:
            return {}
        if self._hub:
            self._hub.retire()
        server.await_retirement(old)
        return {} if old.readers else old.tensors

    def _open(self, call: Call, server: Server, publication: Publication) -> None:
        if publication.device is not None:
            devices.settle(publication.device)
        server.add(self._offer.serial, publication)
        call.gather(None)
        if self._hub:
            self._hub.open(self._offer)

    def _serve_live(
        self, call: Call, server: Server, live: Publication, wanted: int, deadline: float
    ) -> None:
        hub, pause = self._hub, settings.pause()
        try:
            self._open(call, server, live)
            is_over = False
            while not is_over:  # in short steps, in which the ranks see each other's failures
                memory.limit_pause()
                if hub:
                    served, refusal = hub.progress(wanted, min(pause, deadline - time.monotonic()))
                    is_over = served >= wanted or bool(refusal) or time.monotonic() >= deadline
                is_over = call.gather(is_over)[0].value
            if hub:
                hub.retire()
            server.await_retirement(live)
            is_cut = not _let_finish(call, server, live, deadline)
        except BaseException:
            if hub:
                hub.retire()
            server.withdraw(live, "the publisher gave up")  # its tensors are about to change
            raise
        with call.attempt():
            if hub and (progress := hub.progress(wanted, 0))[0] < wanted:
                raise progress[1] or PeerTimeoutError(
                    f"only {progress[0]} of {wanted} job(s) pulled version {self._offer.version} "
                    f"from {self._address} in time{', and one was still reading' * is_cut}; "
                    "see that they are running, or pass a longer timeout"
                )

    def _open_server(self) -> Server:
        if self._server is None:
            raise InvalidValueError("this Publisher is closed")
        return self._server

    def close(self) -> None:
        """Lets the pulls that are running finish, and stops listening."""
        if (server := self._server) is None:
            return

        def body(call: Call) -> None:
            call.gather(None)
            self._retire_snapshot(server)
            _let_finish(call, server, None, time.monotonic() + settings.timeout())

        try:
            self._group.run("Publisher.close", body)
        finally:
            self._shut()

    def _shut(self) -> None:
        atexit.unregister(self._shut)
        if self._server is not None:
            self._server.close()
        if self._hub is not None:
            self._hub.close()
        self._server = self._hub = self._snapshot = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        self._shut()  # after an exception, the other ranks may not come to close


def _let_finish(
    call: Call, server: Server, publication: Publication | None, deadline: float
) -> bool:
    """Waits until no rank has a reader, and says so; or ends the pulls at the deadline."""
    while True:
        own = (publication or server).readers, time.monotonic() >= deadline
        readers, late = zip(*(answer.value for answer in call.gather(own)), strict=True)
        if not any(readers):
            return True
        if any(late):
            server.withdraw(publication, "the publisher's timeout passed")
            return False
        server.await_readers(publication, settings.pause())


def _copied(
    tensors: Mapping[str, Shards], ties: Mapping[str, str], spare: Mapping[str, Shards]
) -> dict[str, Shards]:
    """Copies in host memory, in the tensors of `spare` where those fit."""
    copies: dict[str, Shards] = {}
    taken: set[int] = set()  # tied keys of `spare` share one copy
    with torch.inference_mode():
        for key, shards in tensors.items():
            if key in ties:
                copies[key] = copies[ties[key]]
                continue
            copy, dtype = spare.get(key), shards.parts[0].dtype
            if (
                not copy
                or id(copy) in taken
                or (copy.holding, copy.parts[0].dtype) != (shards.holding, dtype)
            ):
                copy = Shards.empty(shards.holding, dtype, devices.CPU)
            taken.add(id(copy))
            copies[key] = copy
            for target, source in zip(copy.parts, shards.parts, strict=True):
                if source.numel():
                    as_bits(target).copy_(as_bits(source))
    return copies
