"""Trains small models with the real DeepSpeed, on CPU ranks."""

import os
from importlib import import_module

import torch
import torch.distributed as dist
from torch import nn

STEPS = 2
ADAM = {"lr": 0.01, "eps": 1e-6}


class Net(nn.Module):
    """It has a tie, a frozen layer, buffers, a scalar, and sizes that the ranks don't divide."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(23, 7)
        self.frozen = nn.Linear(7, 7).requires_grad_(False)
        self.conv = nn.Conv1d(7, 7, 3, padding=1)
        self.head = nn.Linear(7, 23)
        self.head.weight = self.embed.weight
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.register_buffer("shift", torch.randn(7))
        self.register_buffer("count", torch.tensor(3))
        self.register_buffer("scratch", torch.ones(7), persistent=False)

    def forward(self, tokens):
        x = self.frozen(self.embed(tokens)) * self.scratch + self.shift
        x = self.conv(x.transpose(1, 2).to(self.conv.bias.dtype)).transpose(1, 2).tanh() * self.gain
        return nn.functional.cross_entropy(self.head(x).float().flatten(0, 1), tokens.flatten())


def new_model(seed=0):
    torch.manual_seed(seed)
    return Net()


def new_optimizer(model):
    trained = [each for each in model.parameters() if each.requires_grad]
    groups = [
        {"params": [each for each in trained if each.ndim > 1], "weight_decay": 0.1},
        {"params": [each for each in trained if each.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, **ADAM)


def batch(step):
    """This rank's rows of the step's 12."""
    tokens = torch.randint(23, (12, 5), generator=torch.Generator().manual_seed(step))
    return tokens.chunk(dist.get_world_size())[dist.get_rank()] if dist.is_initialized() else tokens


def mean_of(loss):
    dist.all_reduce(total := loss.detach().clone())
    return total.item() / dist.get_world_size()


def start(model, optimizer, stage, dtype="float32", zero=None):
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(DS_ACCELERATOR="cpu", RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size)
    import deepspeed

    import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # it compiles an operator
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": stage, **(zero or {})},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "gradient_clipping": 0.0,
        "bf16": {"enabled": dtype == "bfloat16"},
        "fp16": {"enabled": dtype == "float16", "loss_scale": 16},
    }
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def train_and_save(rank, folder, stage, dtype="float32", zero=None):
    """Saves after each of STEPS steps. Returns the losses of the two that follow."""
    model = new_model()
    engine, losses = start(model, new_optimizer(model), stage, dtype, zero), []
    for step in range(STEPS + 2):
        losses.append(mean_of(loss := engine(batch(step))))
        engine.backward(loss)
        engine.step()
        if step < STEPS:
            engine.save_checkpoint(str(folder), client_state={"epoch": 4})
    return losses[STEPS:]


def train_with_sgd(rank, folder):
    """It keeps no count of steps. The tags have the trainer's own."""
    model = new_model()
    trained = [each for each in model.parameters() if each.requires_grad]
    engine = start(model, torch.optim.SGD(trained, 0.1, momentum=0.9), stage=2)
    for step in range(STEPS):
        engine.backward(engine(batch(step)))
        engine.step()
        engine.save_checkpoint(str(folder), tag=f"global_step{100 + step}")


def save_without_frozen_parameters(rank, folder, stage):
    model = new_model()
    engine = start(model, new_optimizer(model), stage)
    engine.backward(engine(batch(0)))
    engine.step()
    engine.save_checkpoint(str(folder), exclude_frozen_parameters=True)


def consolidated(rank, folder):
    """What DeepSpeed's own converter makes of the run."""
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    torch.save(dict(get_fp32_state_dict_from_zero_checkpoint(str(folder))), f"{folder}.pt")
