"""Reading a folder of torch.distributed.checkpoint (`.distcp` shards), as DINOv3's trainer writes it."""

import pickle
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dinocli.errors import UserError
from dinocli.weights.translating import backbone_prefixes

METADATA = ".metadata"
_PLAIN_VALUES = {
    "torch": {"Size", *(name for name, each in vars(torch).items() if isinstance(each, torch.dtype))},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


class _Unpickler(pickle.Unpickler):
    """Torch's own reader unpickles the metadata with no limit, so a folder could run code."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib"):  # the folder that it was saved to
            return Path
        if name not in _PLAIN_VALUES.get(module, ()):
            raise pickle.UnpicklingError(f"it holds {module}.{name}, and loading that could run code")
        return super().find_class(module, name)


def read_backbones(folder: Path) -> dict[str, Tensor]:
    """The optimiser's state and the heads, which are most of the folder, are not read."""
    # These are slow to import.
    from torch.distributed.checkpoint.api import CheckpointException
    from torch.distributed.checkpoint.filesystem import FileSystemReader
    from torch.distributed.checkpoint.metadata import TensorStorageMetadata
    from torch.distributed.checkpoint.state_dict_loader import load

    class Reader(FileSystemReader):
        def read_metadata(self, *_: Any, **__: Any) -> Any:
            with (folder / METADATA).open("rb") as file:
                return _Unpickler(file).load()

    try:
        stored = Reader(folder).read_metadata().state_dict_metadata
        prefixes = tuple(backbone_prefixes(stored))
        tensors = {
            name: torch.empty(each.size, dtype=each.properties.dtype)
            for name, each in stored.items()
            if name.startswith(prefixes) and isinstance(each, TensorStorageMetadata)
        }
        with warnings.catch_warnings(action="ignore"):  # that there is only one process
            load(tensors, storage_reader=Reader(folder), no_dist=True)
    except CheckpointException as error:
        cause, _ = error.failures[0]
        raise UserError(f"{folder} is not a whole checkpoint ({cause}). Copy all of its shards.") from error
    except Exception as error:  # a damaged file fails anywhere in the unpickler
        raise UserError(f"{folder / METADATA} cannot be read: {error}.") from error
    return tensors
