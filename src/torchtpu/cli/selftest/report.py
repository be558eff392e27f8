"""Keeps what is the user's own out of a report that is meant to be public."""

import getpass
import os
import re
import socket
import sys
from pathlib import Path

# The variables whose values are choices, and cannot be secrets.
_SHOWN = re.compile(
    r"TORCH_TPU_(PLATFORM|EMULATE|MODE|TOPOLOGY)|JAX_PLATFORMS"
    r"|TPU_(VISIBLE_\w+|TOPOLOGY|ACCELERATOR_TYPE|\w*BOUNDS|SKIP_MDS_QUERY)"
)
_VARIABLE = re.compile(r"\b([A-Z][A-Z0-9]*_[A-Z0-9_]+)=.*")
_SECRET = re.compile("TOKEN|SECRET|PASSWORD|KEY|CREDENTIAL")
_PATH = re.compile(r"(?<![\w.])/(?!dev/)[^\s:'\",]+")
_ADDRESS = re.compile(r"\b[1-9]\d{0,2}(\.\d{1,3}){3}\b")


def without_private_parts(text: str) -> str:
    text = _VARIABLE.sub(lambda x: x[0] if _SHOWN.fullmatch(x[1]) else f"{x[1]} is set", text)
    secrets = [value for name, value in os.environ.items() if _SECRET.search(name)]
    for secret in (value for value in secrets if len(value) > 5):
        text = text.replace(secret, "<secret>")
    for folder in sorted(map(str, {Path.home(), Path.cwd(), sys.prefix}), key=len, reverse=True):
        text = text.replace(folder, "/folder") if len(folder) > 1 else text  # It may have spaces.
    text = _ADDRESS.sub("<address>", _PATH.sub("<path>", text))
    for name in (socket.gethostname(), getpass.getuser()):
        text = re.sub(rf"\b{re.escape(name)}\b", "<name>", text)
    return text
