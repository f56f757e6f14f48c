"""`Slot`: the memory that a rank uses for one snapshot, and then for a later one."""

from __future__ import annotations

import os
from collections.abc import Mapping

import torch

from anyshard.checkpoint.snapshots.plan import PlacedBox, SnapshotPlan
from anyshard.errors import CheckpointError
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
        self._inodes: dict[str, int] = {}  # by path
        for file in (*plan.placement.kept, *plan.placement.fetched):
            self.files[file] = new_mapped_file(folder, data_name(name, file), plan.sizes[file])
            with naming(path := folder.path_of(data_name(name, file))):
                self._inodes[path] = os.stat(path).st_ino
        self.addresses = [self.files[box.file].data_ptr() + box.start for box in plan.boxes]

    def check_files(self) -> None:
        """Raises if a file was deleted or replaced. Its mapping still works, but saves nothing."""
        for path, inode in self._inodes.items():
            with naming(path, "write"):
                if os.stat(path).st_ino != inode:
                    raise CheckpointError(f"{path} has been replaced by another process")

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
