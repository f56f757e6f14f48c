"""`Slot`: the memory that a rank uses for one snapshot, and then for a later one."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from anyshard.checkpoint.snapshots.plan import PlacedBox, SnapshotPlan
from anyshard.formats.snapshots.layout import FileKey
from anyshard.formats.snapshots.local_folder import LocalFolder, data_name
from anyshard.formats.storage.base import naming
from anyshard.move import host_staging
from anyshard.runtime import devices, memory, segments


class Slot:
    """This rank's data files in one slot of its host's folder, mapped.

    Args:
        spares: plain memory for the files that another rank of the host keeps. This rank needs them
            only to compare its replicas, so all its slots share that memory.
    """

    def __init__(
        self,
        folder: LocalFolder,
        name: str,
        plan: SnapshotPlan,
        spares: Mapping[FileKey, torch.Tensor],
    ) -> None:
        self.name, self.files = name, dict(spares)
        for file in (*plan.placement.kept, *plan.placement.fetched):
            self.files[file] = new_mapped_file(folder, data_name(name, file), plan.sizes[file])
        self.addresses = [self.files[box.file].data_ptr() + box.start for box in plan.boxes]

    def bytes_of(self, file: FileKey) -> memoryview:
        return memory.bytes_of(self.files[file])

    def view(self, box: PlacedBox) -> torch.Tensor:
        return host_staging.typed(self.files[box.file], box.start, box.box.sizes, box.dtype)


@torch.inference_mode(False)
def new_spares(plan: SnapshotPlan) -> dict[FileKey, torch.Tensor]:
    files = plan.placement.held.keys() - plan.placement.kept
    return {f: torch.zeros(plan.sizes[f], dtype=torch.uint8, device=devices.CPU) for f in files}


def new_mapped_file(folder: LocalFolder, name: str, size: int) -> torch.Tensor:
    with folder.allocate(name, size) as file, naming(folder.path_of(name), "write"):
        if not size:
            return torch.empty(0, dtype=torch.uint8, device=devices.CPU)
        return segments.map_file(file.fileno(), is_writable=True)
