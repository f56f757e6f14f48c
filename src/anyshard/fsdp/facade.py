"""The part of FSDP2's private state that pipeline schedules and frameworks use, for our units.

Reading or setting anything else raises, so that nothing is silently without effect.
"""

from __future__ import annotations

from typing import Any, NoReturn

from anyshard.errors import UnsupportedError
from anyshard.fsdp import module_call
from anyshard.fsdp.policies import MixedPrecisionPolicy
from anyshard.fsdp.unit import Unit
from anyshard.runtime import autograd_private
from anyshard.runtime.fsdp2_private import FSDPState, TrainingState

# A parameter group's attributes, and the `UnitSettings` that they stand for.
_SETTINGS = {
    "reshard_after_backward": "reshard_after_backward",
    "unshard_in_backward": "unshards_in_backward",
    "reduce_grads": "syncs_gradients",
    "all_reduce_grads": "all_reduces",
}


class ParamGroupFacade:
    """Stands in for an `FSDPParamGroup`."""

    _unit: Unit

    def __init__(self, unit: Unit) -> None:
        vars(self)["_unit"] = unit

    @property
    def mp_policy(self) -> MixedPrecisionPolicy:
        return self._unit.options.precision

    @property
    def is_unsharded(self) -> bool:
        return not self._unit.is_sharded

    @property
    def _reshard_after_forward(self) -> bool:
        policy = self._unit.settings.reshard_after_forward
        return not self._unit.is_root if policy is None else bool(policy)

    @property
    def _training_state(self) -> Any:
        if autograd_private.in_backward():
            return TrainingState.PRE_BACKWARD
        is_in_forward = self._unit.coordinator.is_in_forward
        return TrainingState.FORWARD if is_in_forward else TrainingState.IDLE

    def post_backward(self, *_: Any) -> None:
        """Reshards, and reduces the gradients that were held back. Collective."""
        module_call.reduce_pending(self._unit)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SETTINGS:
            setattr(self._unit.settings, _SETTINGS[name], value)
        # `share_comm_ctx` only sets streams, and our units know their phase without being told.
        elif name not in ("comm_ctx", "_training_state"):
            _refuse(name)

    def __getattr__(self, name: str) -> Any:
        if name in _SETTINGS:
            return getattr(self._unit.settings, _SETTINGS[name])
        if name.startswith("__"):
            raise AttributeError(name)
        _refuse(name)


def _refuse(name: str) -> NoReturn:
    raise UnsupportedError(
        f"this reads {name!r} of FSDP2's parameter groups, which a module that anyshard has "
        "sharded lacks. Call its own methods: module.reshard(), not FSDPModule.reshard(module). "
        "For FSDPMemTracker, use anyshard.track_memory"
    )


class FSDPStateFacade(FSDPState):  # type: ignore[misc]
    """What `fully_shard.state(module)` gives.

    It derives from FSDP2's class so that `_get_module_fsdp_state` finds it.
    """

    all_states = ()  # a pipeline goes through these, and then calls the final callback
    _unit: Unit

    def __init__(self, unit: Unit) -> None:
        groups = [ParamGroupFacade(each) for each in unit.chain()]
        self.__dict__.update(_unit=unit, _fsdp_param_groups=groups, _comm_ctx=object())

    @property
    def _fsdp_param_group(self) -> ParamGroupFacade:
        group: ParamGroupFacade = self._fsdp_param_groups[0]
        return group

    @property
    def _mp_policy(self) -> MixedPrecisionPolicy:
        return self._unit.options.precision

    @property
    def _device(self) -> Any:
        return self._unit.plan.device

    @property
    def _training_state(self) -> Any:
        return self._fsdp_param_group._training_state

    @property
    def _state_ctx(self) -> FSDPStateFacade:
        return self

    def _lazy_init(self) -> None:
        """Has no effect: our units are ready from the start."""

    def _root_post_backward_final_callback(self) -> None:
        module_call.reduce_pending(self._unit)

    def _pre_forward(self, *_: Any) -> NoReturn:
        raise UnsupportedError(
            "PyTorch's register_fsdp_forward_method cannot drive a module that anyshard has "
            "sharded. Use anyshard.register_fsdp_forward_method, or call anyshard.patch_fsdp()"
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("_comm_ctx", "_training_state"):
            self.__getattr__(name)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"anyshard's fully_shard.state has no {name!r}, unlike FSDP2's. Shard all of a model "
            "with one of the two; and for FSDPMemTracker, use anyshard.track_memory"
        )
