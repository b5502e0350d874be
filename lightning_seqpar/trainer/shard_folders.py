"""A checkpoint as a folder, to which every rank writes its own shards."""

import pickle
import shutil
import uuid
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from lightning_seqpar.distributed.collectives import Group, broadcast_object, group_rank
from lightning_seqpar.layout import tree
from lightning_seqpar.trainer.files import FORMAT_VERSION, check_version, load_file, save_file

INDEX, _SHARDS = "index.pt", "seqpar_shards"
# In each subfolder of shards, so that one which a killed save has left is known to be ours.
_MARK = ".lightning_seqpar"
# The attribute of a meta tensor that stands for a saved one: its subfolder and its key there.
_STORED_AT = "stored_at"


def save_shards(checkpoint: dict[str, Any], folder: Path, group: Group) -> None:
    """Each rank writes its own shards into a new subfolder. Replacing the index then makes them the checkpoint."""
    import torch.distributed.checkpoint as dcp

    is_first = group_rank(group) == 0
    found = (f"shards-{uuid.uuid4().hex[:8]}", _pickled_index(folder)) if is_first else None
    name, previous = broadcast_object(found, group)
    if folder.is_file() or (previous is not None and _SHARDS.encode() not in previous):
        taken = folder if folder.is_file() else folder / INDEX
        raise FileExistsError(f"{taken} is in the way of a sharded checkpoint, which is a folder. Choose another path.")
    if is_first:
        (folder / name).mkdir(parents=True, exist_ok=True)
        (folder / name / _MARK).touch()
    sharded = {path: leaf for path, leaf in tree.leaves(checkpoint) if isinstance(leaf, DTensor)}
    if sharded:
        dcp.save({_key(path): x for path, x in sharded.items()}, checkpoint_id=folder / name)
    if is_first:
        stand_ins = {path: torch.empty(x.shape, dtype=x.dtype, device="meta") for path, x in sharded.items()}
        index = {**tree.rebuild(checkpoint, stand_ins), _SHARDS: {"version": FORMAT_VERSION, "folder": name}}
        save_file(index, folder / INDEX)
        for other in folder.glob("shards-" + "[0-9a-f]" * 8):
            if other.name != name and ((other / _MARK).exists() or other.name.encode() in (previous or b"")):
                shutil.rmtree(other)


def _pickled_index(folder: Path) -> bytes | None:
    """The index's own strings can be read from this without unpickling anything."""
    index = folder / INDEX
    if not zipfile.is_zipfile(index):
        return b"" if index.exists() else None
    with zipfile.ZipFile(index) as archive:
        return b"".join(archive.read(name) for name in archive.namelist() if name.endswith("data.pkl"))


def load_index(folder: Path, weights_only: bool | None) -> dict[str, Any]:
    """The checkpoint, with meta tensors for :func:`read_shards` in place of the sharded ones."""
    if not (folder / INDEX).is_file():
        raise FileNotFoundError(f"{folder} has no {INDEX}, so it is not a checkpoint or its first save did not finish.")
    checkpoint = load_file(folder / INDEX, weights_only)
    shards = checkpoint.pop(_SHARDS)
    check_version(shards["version"])
    for path, x in tree.leaves(checkpoint):
        if isinstance(x, Tensor) and x.is_meta:
            setattr(x, _STORED_AT, (folder / shards["folder"], _key(path)))
    return checkpoint


def read_shards(state: Any, likes: Mapping[tree.Path, Tensor]) -> Any:
    """Read each stand-in: sharded as the DTensor at its path in ``likes``, or else whole."""
    read: dict[tree.Path, Tensor] = {}
    wanted: dict[Path, dict[str, Tensor]] = {}
    for path, x in tree.leaves(state):
        if isinstance(x, Tensor) and hasattr(x, _STORED_AT):
            like, (folder, key) = likes.get(path), getattr(x, _STORED_AT)
            is_split = like is not None and isinstance(like, DTensor) and like.shape == x.shape
            empty = torch.empty_like(like, dtype=x.dtype) if is_split else torch.empty_like(x, device="cpu")  # type: ignore[arg-type]
            read[path] = wanted.setdefault(folder, {}).setdefault(key, empty)
    for folder, tensors in wanted.items():
        _read_into(tensors, folder)
    return tree.rebuild(state, read)


def _read_into(tensors: dict[str, Tensor], folder: Path) -> None:
    import torch.distributed.checkpoint as dcp

    class Reader(dcp.FileSystemReader):
        def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
            return metadata

    with (folder / ".metadata").open("rb") as file:
        metadata = _MetadataUnpickler(file).load()
    is_alone = not dist.is_initialized() or not any(isinstance(x, DTensor) for x in tensors.values())
    dcp.load(tensors, storage_reader=Reader(folder), no_dist=is_alone)


class _MetadataUnpickler(pickle.Unpickler):
    """torch's reader would run whatever the file names. Entries of raw bytes are left out: it unpickles those."""

    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        # Python 3.13 has its path classes in a submodule.
        if not is_dtype and name not in _METADATA_TYPES.get(module.removesuffix("._local"), ()):
            raise pickle.UnpicklingError(f"The checkpoint's metadata names `{module}.{name}`, which no save writes.")
        return super().find_class(module, name)


_METADATA_TYPES = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "ChunkStorageMetadata"),
        *("TensorStorageMetadata", "TensorProperties", "_MEM_FORMAT_ENCODING"),
    },
    "pathlib": {"PosixPath", "WindowsPath"},
}


def consolidate_checkpoint(folder: str | Path, file: str | Path, *, weights_only: bool | None = None) -> None:
    """Turn a sharded checkpoint into one ordinary Lightning file. It runs in one process."""
    load = load_file if Path(folder).is_file() else load_index
    save_file(read_shards(load(Path(folder), weights_only), {}), Path(file))


def _key(path: tree.Path) -> str:
    return "/".join(map(str, path))
