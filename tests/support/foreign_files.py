"""Tensors for tests of other libraries' files."""

import torch

from tests.support.tensors import bits, ramp

TENSORS = {"a": ramp(5, 3), "b": ramp(4, dtype=torch.bfloat16), "c": torch.tensor(True)}


def assert_same(loaded, expected):
    assert set(loaded) == set(expected)
    for key, tensor in expected.items():
        assert (loaded[key].dtype, loaded[key].shape) == (tensor.dtype, tensor.shape), key
        assert bits(loaded[key]) == bits(tensor), key


class Packed(torch.Tensor):
    """A subclass, whose bytes may mean anything."""
