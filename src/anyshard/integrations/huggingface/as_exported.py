"""`as_exported`: publishes a transformers model under the names and shapes of its checkpoint."""

from __future__ import annotations

from typing import Any

import torch

from anyshard.errors import InvalidTypeError, MismatchError, list_problems
from anyshard.integrations.huggingface.export_folders import exports
from anyshard.rules import View
from anyshard.sync.contents import ConvertedState


def as_exported(model: torch.nn.Module) -> ConvertedState:
    """For `Publisher.publish`: the model with the names and shapes that `export` would write.

    Inference engines load those, and transformers has others in memory for some models, such as
    mixtures of experts and models with a vision tower. Nothing is copied.
    """
    if not isinstance(model, torch.nn.Module):
        raise InvalidTypeError(f"as_exported takes a model: got {type(model).__name__}")
    return ConvertedState(model, _convert)


def _convert(model: Any, views: dict[str, View], dtypes: dict[str, torch.dtype]) -> dict[str, View]:
    (folder,) = exports(model, "", {}, is_by_hand=True, merge=False)
    if folder.model is None:
        return views
    converted = folder.converted(views, dtypes)
    problems = converted.problems + [
        f"transformers computes {next(iter(each.outputs))!r}, rather than rearranging it"
        for each in converted.computations
    ]
    if problems:
        headline = "the model cannot be published as exported; give its subscribers rules instead:"
        raise MismatchError(list_problems(headline, problems))
    return converted.views
