"""A run that keeps only its last checkpoints."""

import pytest

import anyshard as ash
from tests.support.damaged_checkpoints import uniform
from tests.support.tensors import world_mesh


def keep_the_last(rank, path):
    mesh = world_mesh()
    with ash.CheckpointManager(path, keep=2) as run:
        assert run.load(into=uniform(0, mesh)) is None and run.steps() == []
        run.save(9, uniform(9, mesh))
        for step in (10, 100, 1000):
            saving = run.async_save(step, uniform(step, mesh))
        saving.result()
        assert run.steps() == [100, 1000]
        for step, value in ((None, 1000), (100, 100)):
            assert run.load(into=(state := uniform(0, mesh)), step=step)["value"] == value
            assert state["x"].full_tensor().eq(value).all()
        with pytest.raises(FileNotFoundError, match="step-00000009"):
            run.load(step=9)
        with pytest.raises(ash.MismatchError, match="path"):
            run.save(rank, {})
        with pytest.raises(ValueError, match="negative"):
            run.save(-rank, {})
        run.save(50, uniform(50, mesh))  # after a roll-back
        assert run.steps() == [50, 100, 1000]
        assert run.load()["value"] == run.latest() == 50
