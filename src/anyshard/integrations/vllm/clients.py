"""Two ways to reach an engine: over HTTP, and in this process."""

from __future__ import annotations

from typing import Any

import requests

from anyshard import settings
from anyshard.errors import PeerError, PeerTimeoutError


class ServerClient:
    """Calls `vllm serve`. Unlike vLLM's and TRL's clients, it has a deadline and tries once."""

    def __init__(self, base_url: str) -> None:
        self._base_url = base_url.rstrip("/")

    def _post(self, route: str, body: Any = None) -> None:
        server, seconds = f"the vLLM server at {self._base_url}", settings.timeout()
        try:
            reply = requests.post(f"{self._base_url}/{route}", json=body, timeout=seconds)
        except requests.Timeout:
            raise PeerTimeoutError(
                f"{server} did not answer {route} within {seconds:g} s; ANYSHARD_TIMEOUT sets that"
            ) from None
        except requests.RequestException as error:
            raise PeerError(f"{server} has died, or can't be reached: {error}") from None
        if not reply.ok:
            raise PeerError(
                f"{server} answered {route} with {reply.status_code}: {reply.text:.2000}"
            )

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self._post("init_weight_transfer_engine", {"init_info": init_info})

    def start_weight_update(self) -> None:
        self._post("start_weight_update")

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self._post("update_weights", {"update_info": update_info})

    def finish_weight_update(self) -> None:
        self._post("finish_weight_update")


class InProcessClient:
    """Calls an `LLM`."""

    def __init__(self, llm: Any) -> None:
        self._llm = llm

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        self._llm.init_weight_transfer_engine({"init_info": init_info})

    def start_weight_update(self) -> None:
        self._llm.start_weight_update()

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self._llm.update_weights({"update_info": update_info})

    def finish_weight_update(self) -> None:
        self._llm.finish_weight_update()
