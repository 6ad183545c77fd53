"""Replace the checkpoint in a folder so that, wherever the process dies, the folder holds the old one or the new.

A checkpoint is several files, and only one can be renamed at a time. So the new one is written to a hidden folder
inside, and takes over by one rename: of a config.json whose `transformers_weights` points there. Nothing reads the
ordinary names then, so they are replaced at leisure, and a last rename brings in the plain config.json.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
WEIGHT_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_POINTER = "transformers_weights"
_STAGING = re.compile(r"\.saving-\w{8}")


def current_files(folder: Path) -> Path:
    """Where the checkpoint's files are: in the folder, or in the hidden one of a save that was cut short."""
    try:
        pointer = json.loads((folder / CONFIG).read_bytes())[_POINTER]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return folder
    name = str(pointer).partition("/")[0]
    return folder / name if _STAGING.fullmatch(name) else folder


@contextlib.contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Give an empty folder for a checkpoint. It replaces the one in `folder` if the block ends without an error."""
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        _remove_unused_staging(folder)
        try:
            staging = folder / f".saving-{secrets.token_hex(4)}"
            staging.mkdir()
            yield staging
            _commit(staging, folder)
        finally:
            _remove_unused_staging(folder)


def _commit(staging: Path, folder: Path) -> None:
    files = sorted(file for file in staging.iterdir() if file.name != CONFIG)
    for file in (*files, staging / CONFIG):
        if (folder / file.name).is_dir():
            raise IsADirectoryError(f"{folder / file.name} is a folder, where the checkpoint needs a file")
    # Everything that needs room on the disk is done before anything is replaced.
    spares = [_duplicate(file) for file in files]
    pointing = _write_pointing_config(staging)
    for file in staging.iterdir():
        _sync(file)
    _sync(staging)

    pointing.replace(folder / CONFIG)
    _sync(folder)
    for file, spare in zip(files, spares, strict=True):
        spare.replace(folder / file.name)
    for file in list(folder.iterdir()):
        if WEIGHT_FILE.fullmatch(file.name) and not file.is_dir() and staging / file.name not in files:
            file.unlink()  # An earlier model.safetensors would be read in place of the new shards.
    _sync(folder)
    (staging / CONFIG).replace(folder / CONFIG)
    _sync(folder)


def _write_pointing_config(staging: Path) -> Path:
    weights = staging / _WEIGHTS
    if not weights.exists():  # An index names its shards from the outer folder.
        index = json.loads((staging / _INDEX).read_bytes())
        index["weight_map"] = {key: f"{staging.name}/{shard}" for key, shard in index["weight_map"].items()}
        weights = staging / f"staged.{_INDEX}"
        weights.write_text(json.dumps(index))
    config = json.loads((staging / CONFIG).read_bytes()) | {_POINTER: f"{staging.name}/{weights.name}"}
    pointing = staging / f"staged.{CONFIG}"
    pointing.write_text(json.dumps(config, indent=2))
    return pointing


def _duplicate(file: Path) -> Path:
    spare = file.with_name(f"{file.name}.spare")
    try:
        os.link(file, spare)
    except OSError:  # FAT and most mounted buckets have no hard links.
        shutil.copyfile(file, spare)
    return spare


def _remove_unused_staging(folder: Path) -> None:
    in_use = current_files(folder)
    for path in list(folder.iterdir()):
        if _STAGING.fullmatch(path.name) and path != in_use:
            shutil.rmtree(path, ignore_errors=True)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Saves to one folder take turns. The lock ends with the process, and leaves no file."""
    with _opened(folder) as descriptor:
        with contextlib.suppress(OSError):  # Network file systems may not lock a folder.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield


def _sync(path: Path) -> None:
    """Without this, a power cut could keep a rename and lose what came before it."""
    with _opened(path) as descriptor:
        try:
            os.fsync(descriptor)
        except OSError:
            if not path.is_dir():  # Not every file system can sync a folder.
                raise
