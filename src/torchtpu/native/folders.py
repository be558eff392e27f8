"""Where built and compiled files are kept, and who may write there."""

import os
from pathlib import Path

import platformdirs


def default_cache_folder() -> Path:
    return platformdirs.user_cache_path("torchtpu")


def program_folder() -> Path:
    return _folder("TORCH_TPU_CACHE_DIR", default_cache_folder()) / "programs"


def build_folder() -> Path:
    return _folder("TORCH_TPU_BUILD_DIR", default_cache_folder() / "core")


def check_private(path: Path) -> None:
    """Our files are executable code, so nobody else may be able to plant or change one."""
    status = path.stat()
    if status.st_uid not in (os.geteuid(), 0) or status.st_mode & 0o022:
        raise PermissionError(f"other users can write to {path}")


def _folder(variable: str, default: Path) -> Path:
    """No shell expands the `~` of a value in quotes, a Dockerfile or `os.environ`."""
    return Path(os.path.expanduser(os.environ.get(variable) or default))
