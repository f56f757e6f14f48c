"""Small objects with a state dict."""

import torch
from torch import nn


def linear(seed, change=None):
    """With a state_dict hook that puts `change(key, tensor)` in place of each entry."""
    torch.manual_seed(seed)
    model = nn.Linear(3, 3)

    def hook(module, state, prefix, metadata):
        state.update([change(key, state.pop(key)) for key in list(state)])

    if change:
        model.register_state_dict_post_hook(hook)
    return model


class Holder:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state
