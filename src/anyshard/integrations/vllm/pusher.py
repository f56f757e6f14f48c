"""`Pusher`: publishes a trainer's weights, and has vLLM's engines pull them."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, Protocol

from anyshard.comm.world import as_group
from anyshard.integrations.engines.options import InitInfo, UpdateInfo, parsed
from anyshard.net.addresses import Address
from anyshard.rules import as_rules
from anyshard.sync import Publisher
from anyshard.sync.same_job import SameJobPublisher

# The offer is open before an engine is asked, so one that finds none has lost its trainer.
_ENGINES_PATIENCE = 8.0


class Client(Protocol):
    """The four calls of vLLM's weight updates, as vLLM's own clients spell them."""

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None: ...
    def start_weight_update(self) -> None: ...
    def update_weights(self, update_info: dict[str, Any]) -> None: ...
    def finish_weight_update(self) -> None: ...


class Pusher:
    """A trainer's end of its engines' updates. Making it and `push` are collective over the job.

    Args:
        client: None on ranks that don't talk to an engine.
        address: where to listen, or None for engines in the trainer's own processes.
        init_info, update_info: the engines' options, without the address.
    """

    def __init__(
        self,
        client: Client | None,
        address: str | None,
        init_info: Mapping[str, Any],
        update_info: Mapping[str, Any],
    ) -> None:
        self._client, self._is_connected, group = client, False, as_group(None)
        self._init_info, self._update_info = checked_options(init_info, update_info)
        self.publisher: Publisher | SameJobPublisher
        if address is None:
            self.publisher = SameJobPublisher()
        else:
            secret = self._init_info.get("secret")
            is_open = not Address.parse(address).resolved().is_loopback
            if is_open and not (secret or os.environ.get("ANYSHARD_SECRET")):
                secret = group.run("Publisher", lambda call: call.new_token() + call.new_token())
                self._init_info["secret"] = secret
            self.publisher = Publisher(address, secret=secret)
        try:
            group.step("connecting the engine", self._connect)
        except BaseException:
            self.publisher.__exit__(BaseException)
            raise

    def _connect(self) -> None:
        if self._client is not None and not self._is_connected:
            address = self.publisher.address
            self._client.init_weight_transfer_engine({**self._init_info, "address": address})
        self._is_connected = True

    def push(self, state: Any, merge: bool = False) -> None:
        """Returns once the engines serve `state`, or raises on every rank."""
        try:
            with self.publisher.serving(state, merge=merge):
                self._connect()
                if (client := self._client) is not None:
                    client.start_weight_update()
                    client.update_weights({"timeout": _ENGINES_PATIENCE, **self._update_info})
                    client.finish_weight_update()
        except BaseException:
            self._is_connected = False  # the engine may be a new one by the next time
            raise


def checked_options(
    init_info: Mapping[str, Any], update_info: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """An engine's options as JSON can carry them, or an error that names the bad one."""
    parsed({**init_info, "address": ""}, InitInfo, "init_info")
    parsed(update_info, UpdateInfo, "update_info")
    rules = [rule.to_data() for rule in as_rules(init_info.get("rules"))]
    return {**init_info, "rules": rules}, dict(update_info)
