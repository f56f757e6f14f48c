"""A model that is trained, saved and resumed."""

import torch
import torch.distributed as dist
from torch import nn

import anyshard as ash
from tests.support.tensors import bits


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.body = nn.Embedding(7, 5), nn.Linear(5, 5)
        self.head, self.unused = nn.Linear(5, 7, bias=False), nn.Linear(1, 1)
        self.head.weight = self.embed.weight
        self.register_buffer("count", torch.tensor(seed))

    def forward(self, tokens):
        return self.head(self.body(self.embed(tokens)).tanh())


def train(model, optimizer, steps=1, scheduler=None):
    device = model.count.device
    for _ in range(steps):
        model(torch.arange(6, device=device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()


def shard(model, kind, device="cpu"):
    size = (dist.get_world_size(),)
    if kind == "ours":
        apply, mesh = ash.fully_shard, ash.init_device_mesh(device, size)
    else:
        from torch.distributed.fsdp import fully_shard as apply

        mesh = dist.init_device_mesh(device, size)
    apply(model.body, mesh=mesh)
    return apply(model, mesh=mesh)


def whole(tensor):
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().cpu()


def everything(model, optimizer):
    """All bits of both, by name."""
    found = {key: bits(whole(tensor)) for key, tensor in model.state_dict().items()}
    for name, parameter in model.named_parameters():
        for field, value in optimizer.state.get(parameter, {}).items():
            found[name, field] = bits(whole(value)) if torch.is_tensor(value) else value
    groups = [{k: v for k, v in g.items() if k != "params"} for g in optimizer.param_groups]
    return found, groups
