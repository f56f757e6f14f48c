"""Workers' names, and the agent that this process runs."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from anyshard.errors import AnyshardError

if TYPE_CHECKING:
    from anyshard.rpc.agent import Agent


class StateError(AnyshardError, RuntimeError):
    """RPC, a future or an RRef is not in a state that allows this."""


@dataclass(frozen=True)
class WorkerInfo:
    """A worker's name and rank. Either, or this, says where a call goes."""

    name: str
    id: int


agent: Agent | None = None


def running() -> Agent:
    if agent is None:
        raise StateError("RPC is not running in this process: call rpc.init_rpc first")
    return agent


def install(new: Agent | None) -> None:
    global agent
    agent = new


os.register_at_fork(after_in_child=lambda: install(None))  # its threads stayed in the parent
