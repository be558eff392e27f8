"""The cache as one file: a zip of `manifest.json` and the entries, as they are on disk."""

import io
import json
import re
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import IO, Any

from torchtpu.cache import disk, files
from torchtpu.native.folders import check_private

_FORMAT = 1
_MANIFEST = "manifest.json"
_MOST_MANIFEST_BYTES = 1 << 20
# The index has room for that many names. zipfile reads it whole.
_MOST_ENTRIES, _MOST_INDEX_BYTES = 50_000, 8 << 20
# zipfile unpacks the others with no limit on memory, whatever size a member declares.
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_ENTRY_NAME = re.compile(files.NAME + re.escape(files.PROGRAM))
_PARTS = {
    "hardware": "another chip",
    "runtime": "another runtime",
    "torchtpu": "another version of torchtpu",
    "torch": "another version of torch",
    "jax": "another version of jax",
}


class _Refused(Exception):
    pass


class _BoundedReader(io.BufferedReader):
    def read(self, size: int | None = -1) -> bytes:
        if size is None or size < 0:
            size = _MOST_INDEX_BYTES
        if size > _MOST_INDEX_BYTES:
            raise ValueError(f"its index takes more than {_MOST_INDEX_BYTES >> 20} MB")
        return super().read(size)


def export_to(path: Path) -> int:
    """Writes the programs that this installation can use, and returns their number."""
    prefix, written = disk.toolchain_prefix(), []
    files.made_folder()  # Refuses a folder in which others could have planted code.
    pattern = f"{prefix}*{files.PROGRAM}"
    paths = [entry.path for entry in files.entries() if entry.path.match(pattern)]
    if len(paths) > _MOST_ENTRIES:
        raise RuntimeError(
            f"The cache has {len(paths)} programs, and a file holds {_MOST_ENTRIES}. "
            "Warm an empty TORCH_TPU_CACHE_DIR with the scripts that you need, and export that."
        )
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        with zipfile.ZipFile(partial := Path(scratch, "zip"), "w", zipfile.ZIP_DEFLATED) as archive:
            for file in paths:
                check_private(file)
                if files.is_intact(file.name, data := file.read_bytes()):
                    archive.writestr(file.name, data)
                    written.append(file)
            manifest = {
                "format": _FORMAT,
                "programs": len(written),
                "toolchain": disk.toolchain(),
            }
            archive.writestr(_MANIFEST, json.dumps(manifest, indent=2))
        if not (count := files.count_programs(written)):
            raise RuntimeError(
                "The cache has no programs for this device and these versions. "
                "Run `torchtpu cache warm` or your script first."
            )
        partial.replace(path)
    return count


def import_from(path: Path) -> int:
    """Adds every program of the archive to the cache, or none. Returns their number."""
    folder = files.made_folder()
    with (
        _BoundedReader(io.FileIO(path)) as file,
        tempfile.TemporaryDirectory(dir=folder) as scratch,
    ):
        _unpack(file, path, Path(scratch))
        programs = list(Path(scratch).iterdir())
        for program in programs:
            program.replace(folder / program.name)
    files.trim(files.size_limit())
    return files.count_programs(programs)


def _unpack(file: _BoundedReader, path: Path, folder: Path) -> None:
    try:
        with zipfile.ZipFile(file) as archive:
            for member in _checked_members(archive, path.stat().st_size):
                with archive.open(member) as source:
                    _write(source, folder / member.filename)
                if not files.is_intact_file(folder / member.filename):
                    raise ValueError(f"{member.filename} does not match its checksum")
    except _Refused as refusal:
        raise RuntimeError(f"{path} was not imported: {refusal}") from None
    except Exception as error:  # Damage makes zipfile, its codecs and json raise a dozen types.
        raise RuntimeError(
            f"{path} was not imported: it is damaged, or is not a torchtpu cache ({error}). "
            "Copy or export it again."
        ) from None


def _write(source: IO[bytes], target: Path) -> None:
    """In pieces, since one large read would unpack more than the member declares."""
    try:
        target.touch(0o644)
        with target.open("wb") as file:
            shutil.copyfileobj(source, file)
    except OSError as error:
        raise _Refused(
            f"{error.strerror}. Check that it can be read, and that TORCH_TPU_CACHE_DIR has room."
        ) from None


def _checked_members(archive: zipfile.ZipFile, nbytes: int) -> list[zipfile.ZipInfo]:
    if any(member.compress_type not in _METHODS for member in archive.infolist()):
        raise ValueError("it is compressed with another method than deflate")
    if sum(member.compress_size for member in archive.infolist()) > nbytes:
        raise ValueError("its members overlap")
    with archive.open(_MANIFEST) as file:
        manifest = json.loads(file.read(_MOST_MANIFEST_BYTES))
    _check_manifest(manifest)
    members = [member for member in archive.infolist() if member.filename != _MANIFEST]
    for member in members:
        if not _ENTRY_NAME.fullmatch(member.filename):
            raise _Refused(
                f"its path {member.filename!r} is not a program's name, and could lead outside "
                "the cache. Do not trust this file."
            )
    if len(members) != manifest["programs"]:
        raise ValueError(f"it has {len(members)} of {manifest['programs']} programs")
    if len(members) > _MOST_ENTRIES:
        raise ValueError(f"it has more than {_MOST_ENTRIES} programs")
    if (total := sum(member.file_size for member in members)) > files.size_limit():
        raise _Refused(
            f"it is too large: {total / 2**20:.1f} MB, and the cache holds "
            f"{files.size_limit() >> 20} MB. Raise TORCH_TPU_CACHE_MAX_MB."
        )
    return members


def _check_manifest(manifest: Any) -> None:
    if not isinstance(manifest, dict):
        raise ValueError("its manifest is not an object")
    if manifest["format"] != _FORMAT:
        raise _Refused(
            f"it has format version {manifest['format']!r}, and this torchtpu reads {_FORMAT}. "
            "Export it again with this version."
        )
    if not isinstance(theirs := manifest["toolchain"], dict):
        raise ValueError("its manifest has no toolchain")
    for part, ours in disk.toolchain().items():
        if theirs.get(part) != ours:
            other = _PARTS.get(part, f"another value of {part}")
            raise _Refused(
                f"it was made for {other} ({theirs.get(part)!r}, and here is {ours!r}). "
                "Warm and export a cache on a machine that is set up like this one."
            )
