"""The files that checkpoints are made of: ours, Hugging Face's and PyTorch's. Needs no torch.

`detect.open_checkpoint(path).tensors` lists the names, shapes and dtypes in any of them.
"""
