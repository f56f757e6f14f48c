"""`fingerprint`: a short digest of a tensor that is the same under every sharding."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import xxhash

from anyshard.comm.call import Answer, Call
from anyshard.comm.world import as_group, current_job
from anyshard.errors import (
    AnyshardError,
    InvalidValueError,
    MismatchError,
    list_problems,
    name_ranks,
)
from anyshard.geometry.box import Box, Shape
from anyshard.move.dtypes import dtype_name
from anyshard.state import residues
from anyshard.state.describe import Catalog, Entry, Inventory
from anyshard.state.residues import Residues
from anyshard.state.walk import flatten, name_key
from anyshard.tensor.local import LocalTensor, check_readable


def fingerprint(value: Any, *, group: Any = None) -> Any:
    """A digest of a tensor's shape, dtype and bits; a dict of them for a module or a state dict.

    It never depends on the sharding, and gathers no data. It raises if replicas differ or values
    are partial. It catches accidents, but is not cryptographic.

    A sharded tensor's is collective among the ranks of its mesh, and a plain tensor's is this
    rank's own. With `group`, every rank of it calls, and gets the fingerprints of all the tensors
    that any of them passes, plain ones being replicas.
    """
    job = current_job()
    given = None if group is None else as_group(group)
    ranks = given and given.ranks
    with (given or job.group((job.rank,))).refusing("fingerprint"):
        inventory = Inventory(flatten(value))
        if not isinstance(value, Mapping | list | tuple | torch.nn.Module):
            inventory.require_tensors("value to fingerprint")
    teams: dict[tuple[int, ...], dict[str, Any]] = {ranks: {}} if ranks else {}
    for key, tensor in inventory.tensors.items():
        own = (job.rank,) if tensor.sharding is None else tuple(sorted(tensor.sharding.mesh.ranks))
        teams.setdefault(ranks or own, {})[key] = inventory.leaves[key]
    found: dict[str, str] = {}
    failure = None
    for team, leaves in sorted(teams.items()):  # one order, whatever else each rank passes
        try:
            if job.rank in team and failure is not None:
                (given or job.group(team)).refuse("fingerprint", failure)
            elif job.rank in team:
                body = functools.partial(_fingerprints, Inventory(leaves))
                found |= (given or job.group(team)).run("fingerprint", body)
        except AnyshardError as error:  # the ranks of the other meshes are waiting too
            failure = failure or error
    if failure is not None:
        raise failure
    for key in inventory.tensors.keys() - found.keys():
        raise InvalidValueError(
            f"rank {job.rank} is outside the mesh of {name_key(key)}. Call fingerprint on its "
            "ranks alone, or on more of them with group="
        )
    if "" in found and not isinstance(value, Mapping):
        return found[""]
    return {key: found[key] for key in (*inventory.tensors, *found)}


def _fingerprints(inventory: Inventory, call: Call) -> dict[str, str]:
    catalog = Catalog(call.gather(inventory.manifest()), call.ranks, "state", reading=True)
    if catalog.problems:
        raise MismatchError(list_problems("cannot fingerprint:", catalog.problems))
    for key, entry in catalog.entries.items():
        if entry.sharding.is_partial:
            raise InvalidValueError(
                f"{name_key(key)} has partial values ({entry.sharding}), whose bits depend on how "
                "they are reduced; reshard() it first"
            )
    mine = {
        key: tensor
        for key, tensor in inventory.tensors.items()
        if catalog.entries[key].owner == key and call.rank in catalog.entries[key].sharding.mesh
    }
    totals = gather_residues(call, mine)
    return {
        key: digest(entry.shape, entry.dtype, totals.get(entry.owner, residues.ZERO))
        for key, entry in catalog.entries.items()
    }


def digest(shape: Shape, dtype: torch.dtype, total: Residues) -> str:
    text = f"{dtype_name(dtype)} {list(shape)} {list(total)}"
    return xxhash.xxh3_128_hexdigest(text.encode())


def gather_residues(
    call: Call, tensors: Mapping[str, LocalTensor], advice: str = ""
) -> dict[str, Residues]:
    """Each tensor's residues, from all ranks' boxes. Raises on all ranks if replicas differ."""
    with call.attempt():
        for key, tensor in tensors.items():
            check_readable(tensor, name_key(key))
    with torch.inference_mode():
        shares = {key: residues.shares(t.shards, t.shape) for key, t in tensors.items()}
    return combine_shares(call.gather(shares), advice)


def check_presumed_replicas(call: Call, own: Inventory, entries: Mapping[str, Entry]) -> None:
    """Makes sure that what the ranks only presume to be replicas has equal bits."""
    if presumed := [key for key, entry in entries.items() if entry.is_presumed]:
        advice = ", though a plain tensor means the same on every rank that passes it"
        gather_residues(call, {k: own.tensors[k] for k in presumed if k in own.tensors}, advice)


def combine_shares(answers: Iterable[Answer[Any]], advice: str) -> dict[str, Residues]:
    versions: dict[tuple[str, Box], dict[Residues, list[int]]] = {}
    for shares, ranks in answers:
        for key, boxes in shares.items():
            for box, share in boxes:
                seen = versions.setdefault((key, Box(*map(tuple, box))), {})
                seen.setdefault(tuple(share), []).extend(ranks)
    totals: dict[str, Residues] = {}
    problems = []
    for (key, box), seen in versions.items():
        totals[key] = residues.add(totals.get(key, residues.ZERO), next(iter(seen)))
        if len(seen) > 1:
            problems.append(
                f"{name_key(key)} at {box} - {' against '.join(map(name_ranks, seen.values()))}"
            )
    if problems:
        raise MismatchError(list_problems(f"replicas differ{advice}:", problems))
    return totals
