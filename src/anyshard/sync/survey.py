"""What a job publishes or wants, as one description that all of its ranks share."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import msgspec
import xxhash

from anyshard.comm.call import Answer, Call
from anyshard.errors import MismatchError, list_problems
from anyshard.geometry.sharding import Sharding
from anyshard.move.dtypes import dtype_name, named_dtype
from anyshard.state.describe import Catalog, Entry, Inventory
from anyshard.state.fingerprint import check_presumed_replicas


class Document(NamedTuple):
    """msgpack data that travels once, and is known by its digest from then on."""

    digest: str
    data: bytes

    @staticmethod
    def of(value: Any) -> Document:
        data = msgspec.msgpack.encode(value)
        return Document(xxhash.xxh3_128_hexdigest(data), data)


class Surveyor:
    """Describes a state dict, and remembers the last one, which is usually the next one too."""

    def __init__(self, role: str, reading: bool) -> None:
        self._role, self._reading = role, reading
        self._last: tuple[Hashable, Document] | None = None

    def survey(self, call: Call, inventory: Inventory, terms: Mapping[str, str]) -> Document:
        """Collective within the job, whose ranks must also pass equal `terms`."""
        signature = inventory.signature()
        known = self._last[1] if self._last and self._last[0] == signature else None
        votes = call.agree(terms, known and known.digest)
        if known is None or len(votes) > 1:
            known = self._describe(call, inventory)
            self._last = signature, known
        return known

    def _describe(self, call: Call, inventory: Inventory) -> Document:
        catalog = Catalog(call.gather(inventory.manifest()), call.ranks, self._role, self._reading)
        if catalog.problems:
            raise MismatchError(
                list_problems(f"ranks disagree about {call.label}:", catalog.problems)
            )
        if self._reading:
            check_presumed_replicas(call, inventory, catalog.entries)
        own = {key: tensor.device.type for key, tensor in inventory.tensors.items()}
        answers: list[Answer[Any]] = call.gather(own)
        kinds = {key: kind for answer in reversed(answers) for key, kind in answer.value.items()}
        numbers: dict[Sharding, int] = {}
        rows = [
            (
                key,
                e.shape,
                dtype_name(e.dtype),
                numbers.setdefault(e.sharding, len(numbers)),
                e.owner,
                kinds[key],
            )
            for key, e in catalog.entries.items()
        ]
        return Document.of([call.ranks, [sharding.to_data() for sharding in numbers], rows])


def read_survey(data: bytes, first_rank: int) -> tuple[dict[str, Entry], dict[str, str]]:
    """Each tensor, with the job's ranks numbered from `first_rank`, and its device type."""
    ranks, table, rows = msgspec.msgpack.decode(data)
    numbering = {rank: first_rank + index for index, rank in enumerate(ranks)}
    shardings = [Sharding.from_data(entry).renumbered(numbering) for entry in table]
    entries = {
        key: Entry((key,), tuple(shape), named_dtype(dtype), shardings[number], owner, False)
        for key, shape, dtype, number, owner, _ in rows
    }
    return entries, {row[0]: row[-1] for row in rows}
