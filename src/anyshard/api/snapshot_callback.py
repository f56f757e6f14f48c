"""`SnapshotCallback`: snapshots for transformers' Trainer, and for the trainers built on it."""

from __future__ import annotations

import json
import logging
from collections.abc import Callable
from typing import Any

from anyshard.api.checkpoint_manager import CheckpointManager
from anyshard.checkpoint.objects import PerRank
from anyshard.errors import CheckpointError, InvalidValueError, MismatchError, UnsupportedError
from anyshard.formats.snapshots.local_folder import DEFAULT_LOCAL
from anyshard.formats.storage import Location
from anyshard.geometry.box import as_int
from anyshard.integrations.huggingface import trainer_private
from anyshard.runtime import generators

log = logging.getLogger("anyshard")

# The fields of TrainerState that come from the run so far, and not from this attempt's arguments.
_PROGRESS = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos", "log_history"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)


class SnapshotCallback:
    """Takes a snapshot every `every` steps, and has `trainer.train()` go on from the newest.

    Add it with `trainer.add_callback(SnapshotCallback(trainer))`. The run is known by the trainer's
    `output_dir`. A checkpoint in `resume_from_checkpoint` wins unless the snapshot is later, and
    follows from it. `local` and `copies` are those of `CheckpointManager`.
    """

    def __init__(
        self, trainer: Any, *, every: int = 1, local: Location = DEFAULT_LOCAL, copies: int = 2
    ) -> None:
        if as_int(every, "every") < 1:
            raise InvalidValueError(f"every must be at least 1: got {every}")
        trainer_private.check(trainer)
        if trainer.is_deepspeed_enabled:
            raise UnsupportedError(
                "SnapshotCallback cannot see DeepSpeed's shards; use FSDP or DDP"
            )
        self._trainer, self._every, self._local, self._copies = trainer, every, local, copies
        self._run = self._new_manager()
        self._checkpoint_step = 0  # of Trainer's last checkpoint on this branch of the run
        self._due_step = 0  # of the next snapshot
        self._generators: dict[str, Any] | None = None  # loaded, and due at the next step
        self._stop_skipping: Callable[[], None] = lambda: None

    def _new_manager(self) -> CheckpointManager:
        path = self._trainer.args.output_dir
        return CheckpointManager(path, local=self._local, copies=self._copies, signals=())

    def __getattr__(self, name: str) -> Callable[..., None]:
        """Trainer calls a method for every event, and its releases add events."""
        if not name.startswith("on_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: None

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._stop_skipping()
        self._run, self._generators = self._new_manager(), None
        self._checkpoint_step = state.global_step
        if self._has_snapshot_after(state.global_step):
            self._resume(state)
        # A resumed run takes one at once. That drops the later snapshots of an earlier attempt, and
        # makes the rest this run's own, to be removed at its end however soon that comes.
        self._due_step = state.global_step or self._every

    def _has_snapshot_after(self, resumed: int) -> bool:
        """Whether to go on from a snapshot, rather than from the step that Trainer has loaded."""
        try:
            found = self._run.load(into={})
        except CheckpointError:
            if not resumed:
                raise
            return False  # the reasons have been logged
        if found is None or (found.step or 0) <= resumed:
            return False
        if 0 < resumed < found["checkpoint_step"]:  # the program has asked to go back
            return False
        if found["batch_size"] != (own := self._batch_size()):
            raise MismatchError(
                f"the snapshot of step {found.step} had {found['batch_size']} samples in a step, "
                f"and this job has {own}, so it would see other data. Keep the product of the "
                "ranks, per_device_train_batch_size and gradient_accumulation_steps the same"
            )
        return True

    def _resume(self, state: Any) -> None:
        args = self._trainer.args
        loaded = self._run.load(into={**self._stateful(), "ranks": PerRank(every=True)})
        assert loaded is not None
        ranks = loaded["ranks"]
        for name, value in json.loads(ranks[0]["progress"]).items():
            setattr(state, name, value)
        self._generators = ranks[args.process_index % len(ranks)]["generators"]
        self._checkpoint_step = max(self._checkpoint_step, loaded["checkpoint_step"])
        self._stop_skipping = trainer_private.skip_to(self._trainer, state.global_step)
        if args.process_index == 0:
            log.warning("Trainer goes on from the snapshot of step %d", state.global_step)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """By now the last step has been logged, evaluated and saved, and the data is fetched."""
        if self._generators is not None:
            generators.set_state(self._generators, args.device)
            self._generators = None
        if state.global_step < self._due_step:
            return
        own: dict[str, Any] = {"generators": generators.get_state(args.device)}
        if args.process_index == 0:
            own["progress"] = json.dumps({name: getattr(state, name) for name in _PROGRESS})
        values = {"checkpoint_step": self._checkpoint_step, "batch_size": self._batch_size()}
        self._run.snapshot(state.global_step, {**self._stateful(), **values, "ranks": PerRank(own)})
        self._due_step = state.global_step + self._every

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._checkpoint_step = state.global_step

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._stop_skipping()
        self._run.close()

    def _batch_size(self) -> int:
        return int(self._trainer.get_total_train_batch_size(self._trainer.args))

    def _stateful(self) -> dict[str, Any]:
        trainer = self._trainer
        found = {
            "model": trainer.model,
            "optimizer": getattr(trainer.optimizer, "optimizer", trainer.optimizer),
            "scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
        }
        return {name: value for name, value in found.items() if value is not None}
