"""Names for things that stay the same from one process to the next."""

import hashlib


def digest(*parts: object) -> int:
    """A signed 64-bit hash of the parts' `repr`."""
    hashed = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(hashed, signed=True)
