"""Loading a checkpoint, in three steps that `run.py` takes in order.

1. `resolve` decides what fills each target, and returns a `LoadPlan`. It refuses a checkpoint that
   does not fit before any value has changed.
2. `read` allocates the tensors that don't exist yet, and fills all tensors from the files.
3. `apply` hands modules, optimizers and other objects their state.

Each kind of entry in the caller's `into` has a handler in `handlers/`. A `KeyMapping` lets a model
library say how the keys of its files correspond to those of its models.
"""
