"""The private names in PyTorch's pickles. Tests read files that the installed PyTorch wrote."""

TENSOR_MAKERS = [f"torch._utils._rebuild_tensor{version}" for version in ("", "_v2", "_v3")]
PARAMETER_MAKERS = [f"torch._utils._rebuild_parameter{kind}" for kind in ("", "_with_state")]
LAYOUT_MAKER = "torch.serialization._get_layout"
DCP_CLASSES = ("_MEM_FORMAT_ENCODING", "_StorageInfo")
