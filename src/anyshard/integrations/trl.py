"""`patch_trl`: has TRL's online trainers send their weights to vLLM through anyshard."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from typing import Any, NamedTuple, Self
from urllib.parse import urlsplit

from anyshard import patches
from anyshard.comm.world import as_group
from anyshard.errors import InvalidValueError, UnsupportedError
from anyshard.integrations.huggingface.as_exported import as_exported
from anyshard.integrations.vllm.pusher import Client, Pusher, checked_options
from anyshard.net.addresses import Address
from anyshard.state.peft_models import is_peft

_BACKEND = {"backend": "anyshard"}


class _Options(NamedTuple):
    address: str | None
    engine: Mapping[str, Any]
    init_info: Mapping[str, Any]
    update_info: Mapping[str, Any]


class TRLPatch:
    """What `patch_trl` returns. As a context manager, it is on until the end of the block."""

    def undo(self) -> None:
        """Gives TRL its own weight sync back. Trainers that were made meanwhile keep anyshard's."""
        patches.TRL_GENERATION.undo()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def patch_trl(
    *,
    address: str | None = None,
    engine: Mapping[str, Any] | None = None,
    init_info: Mapping[str, Any] | None = None,
    update_info: Mapping[str, Any] | None = None,
) -> TRLPatch:
    """Has `GRPOTrainer` and TRL's other online trainers update vLLM through anyshard.

    Call it on every rank, before the trainer is made. It lasts until the result's `undo()`, the end
    of a `with` block, or the next call.

    Args:
        address: where the first rank listens for a `vllm serve`. By default it is a free port: on
            loopback if the trainer and the server are on one host, and otherwise on all interfaces.
        engine: more arguments for the `LLM` in each rank, such as `{"quantization": "fp8"}`.
        init_info, update_info: the options of anyshard's backend for vLLM.
    """
    if address is not None:
        Address.parse(address)
    checked_options(init_info or {}, update_info or {})
    options = _Options(address, engine or {}, init_info or {}, update_info or {})
    if not hasattr(import_module("trl.generation.vllm_generation"), "LLM"):
        raise UnsupportedError("patch_trl needs vLLM, which TRL does not find; install it")
    patches.TRL_GENERATION.undo()
    patches.TRL_GENERATION.install(
        lambda start: partial(_start, start, options),
        lambda make: partial(_make_engine, make, options),
        lambda make: partial(_make_client, make),
    )
    return TRLPatch()


def _make_engine(make: Callable[..., Any], options: _Options, **arguments: Any) -> Any:
    return make(**{**arguments, "weight_transfer_config": _BACKEND, **options.engine})


def _make_client(make: Callable[..., Any], **arguments: Any) -> Any:
    """TRL's client, without its NCCL group, and so without its refusal of quantised servers."""
    client = make(**arguments)
    client.init_communicator = client._check_weight_transfer = lambda device: None
    return client


def _start(start: Callable[[Any], None], options: _Options, generation: Any) -> None:
    """Starts a `VLLMGeneration`, connects its engine, and gives it another `sync_weights`."""
    from anyshard.integrations.vllm.clients import InProcessClient, ServerClient

    _refuse_other_sharding(generation.accelerator.state)
    start(generation)
    if getattr(generation, "lora_sync", False):  # the server takes the adapter alone, from TRL
        return
    group = as_group(None)
    client: Client | None
    if generation.mode == "colocate":
        settings = generation.llm.llm_engine.vllm_config.model_config
        is_quantised = getattr(settings.hf_config, "quantization_config", None) is not None
        client, address = InProcessClient(generation.llm), None
    else:
        own = getattr(generation, "vllm_client", None)  # which only the first rank has
        found = group.step("patch_trl", lambda: own and _ask_server(own))
        answers = group.run("patch_trl", lambda call: call.gather(found, tuple[bool, bool] | None))
        is_local, is_quantised = answers[0].value
        is_local &= group.run("patch_trl", lambda call: call.gather(None) and call.is_one_host())
        address = options.address or f"tcp://{'127.0.0.1' if is_local else '0.0.0.0'}:0"
        client = own and ServerClient(own.base_url)
    init_info = {"quantize": is_quantised and "rules" not in options.init_info, **options.init_info}
    pusher = Pusher(client, address, init_info, options.update_info)
    generation.sync_weights = partial(_sync_weights, generation, pusher)


def _refuse_other_sharding(state: Any) -> None:
    """With those, a parameter's shape does not say what it is a part of."""
    fsdp, deepspeed = (getattr(state, f"{name}_plugin", None) for name in ("fsdp", "deepspeed"))
    if (fsdp and fsdp.fsdp_version == 1) or (deepspeed and deepspeed.zero_stage == 3):
        raise UnsupportedError(
            "patch_trl can't read the parameters of FSDP1 or of DeepSpeed's ZeRO 3. Train with "
            "FSDP2 (fsdp_version: 2), or leave patch_trl out"
        )


def _ask_server(client: Any) -> tuple[bool, bool]:
    """Whether the server is on this host, and whether its checkpoint is quantised."""
    info = client.get_server_info()
    if (info["weight_transfer_config"] or {}).get("backend") != "anyshard":
        raise InvalidValueError(
            f"the vLLM server at {client.base_url} does not have anyshard's backend. Install "
            f"anyshard there, and start it with --weight-transfer-config '{json.dumps(_BACKEND)}'"
        )
    host = Address(urlsplit(client.base_url).hostname, 0).resolved()
    return host.is_loopback or host.is_wildcard, info["model_config"]["quantization"] is not None


def _sync_weights(generation: Any, pusher: Pusher) -> None:
    if generation.mode == "colocate" and generation.enable_sleep_mode:
        import_module("trl.generation.vllm_generation").empty_cache()
        generation.llm.wake_up(tags=["weights"])
        generation._llm_weights_sleeping = False
    pusher.push(as_exported(generation.model), merge=is_peft(generation.model))
