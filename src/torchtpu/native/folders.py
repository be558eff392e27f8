"""Where built and compiled files are kept."""

import os
from pathlib import Path

import platformdirs


def default_cache_folder() -> Path:
    return platformdirs.user_cache_path("torchtpu")


def program_folder() -> Path:
    return Path(os.environ.get("TORCH_TPU_CACHE_DIR") or default_cache_folder()) / "programs"


def build_folder() -> Path:
    return Path(os.environ.get("TORCH_TPU_BUILD_DIR") or default_cache_folder() / "core")
