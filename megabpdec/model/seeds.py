"""Seeds that depend on a name, and not on the order in which things are built."""

import hashlib


def name_hash(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), "little") >> 1
