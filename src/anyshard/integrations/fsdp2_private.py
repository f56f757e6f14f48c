"""FSDP2's own functions, from the private module that defines them.

The public names may lead to another library's wrappers, which a patch should leave in place.
"""

from typing import Any

from anyshard.private_names import require

ORIGINALS: dict[str, Any] = {
    name: require(f"torch.distributed.fsdp._fully_shard._fully_shard:{name}")
    for name in ("fully_shard", "register_fsdp_forward_method", "share_comm_ctx")
}
