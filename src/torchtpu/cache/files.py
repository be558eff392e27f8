"""The folder of compiled programs: checksummed files, bounded in total size."""

import contextlib
import hashlib
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from torchtpu.native.folders import check_private, program_folder
from torchtpu.native.turns import turn
from torchtpu.runtime.notices import warn_once

# The suffixes of entries. Plans are quick to make again, so archives leave them out.
PROGRAM, PLAN = ".program", ".plan"
# What comes before the suffix. Any other file in our folders is the user's.
NAME = "[0-9a-f]{48}"
_PARTIAL = ".partial"
_DEFAULT_MEGABYTES = 2048
_CHECKSUM_BYTES = hashlib.sha256().digest_size
# Scanning the folder is slow, so it waits until this share of the limit has been written.
_TRIM_INTERVAL = 0.1

_locked_here: set[str] = set()
_written_since_trim: int | None = None


class Entry(NamedTuple):
    last_used: float
    nbytes: int
    path: Path


def size_limit() -> int:
    text = os.environ.get("TORCH_TPU_CACHE_MAX_MB", "").strip() or str(_DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise ValueError(
            f"TORCH_TPU_CACHE_MAX_MB is {text!r}. Set it to a whole number of megabytes, "
            "or to 0 to turn the disk cache off."
        )
    return int(text) << 20


def exists(name: str, suffix: str = PROGRAM) -> bool:
    return bool(size_limit()) and os.path.exists(_folder_of(suffix) / (name + suffix))


@contextlib.contextmanager
def locked(name: str) -> Iterator[None]:
    """Keeps other processes from making the same entry. Without the lock, they only waste time."""
    with contextlib.ExitStack() as held:
        if name not in _locked_here:
            _locked_here.add(name)
            held.callback(_locked_here.discard, name)
            # Some releases of Python start no thread once the main one has ended.
            with contextlib.suppress(OSError, RuntimeError):
                held.enter_context(turn(made_folder() / f"{name}.lock"))
        yield


def read(name: str, suffix: str = PROGRAM) -> bytes | None:
    """None when the entry is missing or damaged."""
    if not exists(name, suffix):
        return None
    path = _folder_of(suffix) / (name + suffix)
    try:
        check_private(path.parent)
        check_private(path)
        data = path.read_bytes()
    except OSError as error:
        _warn_unusable(error)
        return None
    with contextlib.suppress(OSError):
        path.touch()
    return data[_CHECKSUM_BYTES:] if is_intact(path.name, data) else None


def write(name: str, payload: bytes, suffix: str = PROGRAM) -> None:
    global _written_since_trim
    if len(payload) >= size_limit():
        return
    try:
        folder = made_folder(suffix)
        # By this name, what a killed process leaves behind is evicted like any entry.
        naming: dict[str, Any] = {"prefix": f"{name}{suffix}.", "suffix": _PARTIAL}
        with tempfile.NamedTemporaryFile(dir=folder, delete=False, **naming) as file:
            try:
                file.write(_checksum(name, payload) + payload)
                file.flush()
                Path(file.name).replace(folder / (name + suffix))
            finally:
                Path(file.name).unlink(missing_ok=True)
        written = size_limit() if _written_since_trim is None else _written_since_trim
        _written_since_trim = written + len(payload)
        if _written_since_trim > size_limit() * _TRIM_INTERVAL:
            _written_since_trim = 0
            trim(int(size_limit() * (1 - _TRIM_INTERVAL)))
    except OSError as error:
        _warn_unusable(error)


def _folder_of(suffix: str) -> Path:
    return program_folder().with_name("plans") if suffix == PLAN else program_folder()


def made_folder(suffix: str = PROGRAM) -> Path:
    folder = _folder_of(suffix)
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder.mkdir(mode=0o700, exist_ok=True)
    check_private(folder)
    return folder


def is_intact(file_name: str, data: bytes) -> bool:
    name, payload = Path(file_name).stem, data[_CHECKSUM_BYTES:]
    return data[:_CHECKSUM_BYTES] == _checksum(name, payload)


def is_intact_file(path: Path) -> bool:
    """The same, without holding the file in memory."""
    with path.open("rb") as file:
        checksum = file.read(_CHECKSUM_BYTES)
        return checksum == hashlib.file_digest(file, lambda: _hash_for(path.stem)).digest()


def entries() -> list[Entry]:
    found = []
    for kind in (PROGRAM, PLAN):
        ours = re.compile(rf"{NAME}\{kind}(\.\w+\{_PARTIAL})?")
        for path in _folder_of(kind).glob("*"):
            with contextlib.suppress(FileNotFoundError):  # Another process has just removed it.
                if ours.fullmatch(path.name):
                    status = path.stat()
                    found.append(Entry(status.st_mtime, status.st_size, path))
    return found


def count_programs(paths: Iterable[Path]) -> int:
    return sum(path.suffix == PROGRAM for path in paths)


def trim(nbytes: int) -> None:
    """Remove the entries used longest ago, until the rest fit in `nbytes`."""
    kept = 0
    for entry in sorted(entries(), reverse=True):
        kept += max(entry.nbytes, 1)
        if kept > nbytes:
            entry.path.unlink(missing_ok=True)


def check_usable() -> None:
    """Raises if entries could not be written."""
    folder = program_folder()
    try:
        if folder.exists():
            check_private(folder)
        tempfile.TemporaryFile(dir=next(filter(Path.exists, (folder, *folder.parents)))).close()
    except OSError as error:
        raise RuntimeError(_describe_unusable(error)) from error


def _hash_for(name: str) -> Any:
    return hashlib.sha256(name.encode())


def _checksum(name: str, payload: bytes) -> bytes:
    (hashed := _hash_for(name)).update(payload)
    return hashed.digest()


def _describe_unusable(error: OSError) -> str:
    return (
        f"torchtpu cannot use its disk cache, so later runs will compile again: {error}. "
        "Set TORCH_TPU_CACHE_DIR to a folder of your own that has room."
    )


def _warn_unusable(error: OSError) -> None:
    warn_once("disk cache", _describe_unusable(error))
