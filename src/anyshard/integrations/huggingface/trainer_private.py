"""The private names of transformers' Trainer by which it is made to go on in mid-run.

Trainer itself does that only from a folder that it has written.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from anyshard.private_names import missing_name_error

_EPOCH = "_run_epoch"
_EPOCH_ARGUMENTS = {
    *("epoch", "num_update_steps_per_epoch", "resume_from_checkpoint"),
    *("epochs_trained", "steps_trained_in_current_epoch"),
}


def check(trainer: Any) -> None:
    run_epoch = getattr(trainer, _EPOCH, None)
    arguments = inspect.signature(run_epoch).parameters if run_epoch else {}
    is_open = any(each.kind is each.VAR_KEYWORD for each in arguments.values())
    if not (is_open or _EPOCH_ARGUMENTS.issubset(arguments)):
        raise missing_name_error(f"transformers:Trainer.{_EPOCH}")


def skip_to(trainer: Any, step: int) -> Callable[[], None]:
    """Has a trainer that is about to run pass over the data of its first `step` steps.

    Returns the function that undoes this.
    """
    run_epoch, args = getattr(trainer, _EPOCH), trainer.args

    def run_rest_of_epoch(**arguments: Any) -> None:
        epoch, steps = divmod(step, arguments["num_update_steps_per_epoch"])
        if arguments["epoch"] < epoch:
            return
        arguments["epochs_trained"] = epoch
        arguments["steps_trained_in_current_epoch"] = steps * args.gradient_accumulation_steps
        # Any folder will do: Trainer only looks there for its random generators' state.
        arguments["resume_from_checkpoint"] = args.output_dir
        run_epoch(**arguments)

    def undo() -> None:
        vars(trainer).pop(_EPOCH, None)

    setattr(trainer, _EPOCH, run_rest_of_epoch)
    trainer._globalstep_last_logged = trainer._initial_global_step = step
    return undo
