"""The files that checkpoints are made of: ours, Hugging Face's and PyTorch's. Needs no torch.

`open_checkpoint(path).tensors` lists the names, shapes and dtypes in any of them.
"""

from anyshard.formats.detect import open_checkpoint
from anyshard.formats.stored import Stored, StoredTensor

__all__ = ["Stored", "StoredTensor", "open_checkpoint"]
