"""Saved files: written whole or not at all, versioned, checksummed, and free of pickle."""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

PathLike = str | os.PathLike[str]

_PREFIX, _LOCK = ".pft3a-", ".pft3a-lock"


def hash_tensors(tensors: Mapping[str, Tensor], metadata: Any = None) -> str:
    """Return the SHA-256 of the tensors' names, types, shapes and bytes, and of `metadata`, a JSON value."""
    layout = {name: [str(tensor.dtype), *tensor.shape] for name, tensor in tensors.items()}
    digest = hashlib.sha256(json.dumps([layout, metadata], sort_keys=True).encode())
    for name in sorted(tensors):
        if (tensor := _to_contiguous_cpu(tensors[name])).numel():
            digest.update(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _to_contiguous_cpu(tensor: Tensor) -> Tensor:
    """Makes no copy of a tensor that is so already."""
    return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()


@contextlib.contextmanager
def create_scratch_directory(parent: PathLike) -> Iterator[Path]:
    """Yield a temporary directory, and remove those of killed processes in `parent`, whose locks are free."""
    for path in Path(parent).glob(f"{_PREFIX}*/{_LOCK}"):
        with contextlib.suppress(OSError), path.open("r+b") as stale_lock:
            if stale_lock.read(1):  # an empty one is about to be locked
                fcntl.flock(stale_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path.parent)
    with (
        tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True) as directory,
        Path(directory, _LOCK).open("wb", buffering=0) as lock,
    ):
        with contextlib.suppress(OSError):  # some cluster file systems have no locks
            fcntl.flock(lock, fcntl.LOCK_EX)
            lock.write(b"1")
        yield Path(directory)


@contextlib.contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path with the same file name, which replaces `path` if the block succeeds."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no directory {target.parent}")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot write {path}: it exists and is not a regular file")
    with create_scratch_directory(target.parent) as directory:
        temporary = directory / Path(path).name
        yield temporary
        with temporary.open("rb") as file:
            os.fsync(file.fileno())
        shutil.copymode(target if target.exists() else directory / _LOCK, temporary)  # the lock has a new file's mode
        temporary.replace(target)


def write_tensors(path: PathLike, tensors: Mapping[str, Tensor], kind: str, version: int, metadata: Any = None) -> None:
    """Write a safetensors file. `kind` says what it is, and `metadata` is anything that JSON holds.

    CPU tensors are written from where they lie, so they must not change meanwhile.
    """
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    dense, storages = {}, set()
    for name, tensor in zip(tensors, map(_to_contiguous_cpu, tensors.values()), strict=True):
        storage = tensor.untyped_storage().data_ptr()
        dense[name] = tensor.clone() if storage in storages else tensor  # safetensors refuses shared memory
        storages.add(storage)
    header = {"kind": kind, "version": str(version), "metadata": json.dumps(metadata)}
    with write_atomically(path) as temporary:
        try:
            save_file(dense, temporary, header | {"sha256": hash_tensors(dense, header)})
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from error


def read_tensors(path: PathLike, kind: str | tuple[str, ...], version: int) -> tuple[dict[str, Tensor], Any]:
    """Return the tensors and metadata that `write_tensors` saved as `kind`, in a format up to `version`."""
    from safetensors import SafetensorError, safe_open

    if not Path(path).is_file():
        raise FileNotFoundError(f"there is no file {path}")
    kinds = (kind,) if isinstance(kind, str) else kind
    try:
        with safe_open(path, "pt") as file:
            header, names = file.metadata() or {}, file.keys()
            if header.get("kind") not in kinds:
                actual_kind = header.get("kind", "other tensors")
                raise ValueError(f"{path} must hold a saved {kinds[0]}, but holds {actual_kind}")
            tensors = {name: file.get_tensor(name) for name in names}
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated, damaged, or not a saved {kinds[0]} ({error})") from error
    has_no_checksum = set(header) == {"kind", "version", "metadata"}  # the checksum is optional
    if not has_no_checksum and header.pop("sha256", None) != hash_tensors(tensors, header):
        raise ValueError(f"{path} is damaged: its contents do not match its checksum. Use another copy")
    if int(header["version"]) > version:
        raise ValueError(
            f"{path} has format version {header['version']}, but this release reads up to {version}; upgrade pft3a_fast"
        )
    return {name: tensor.clone() for name, tensor in tensors.items()}, json.loads(header["metadata"])
