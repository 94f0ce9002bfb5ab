"""The stand-in's own functions, for a process that `with_cuda.sh` started."""

import ctypes
from typing import NamedTuple

LIBRARY = ctypes.CDLL("libcuda.so.1")
LIBRARY.standin_stop_trace.restype = ctypes.c_char_p


class Event(NamedTuple):
    kind: str  # kernel, product, memset, copy, nccl, sync, allocation, or one given to `record`
    name: str
    size: int = 0  # in bytes


def start_trace():
    LIBRARY.standin_start_trace()


def record(kind, name=""):
    LIBRARY.standin_record(kind.encode(), name.encode())


def stop_trace():
    lines = (line.split("\t") for line in LIBRARY.standin_stop_trace().decode().splitlines())
    return [Event(kind, name, int(size)) for kind, name, size in lines]


def opened_devices():
    """Those on which a real driver would have made a context, at some 500 MB each."""
    bits = LIBRARY.standin_contexts()
    return [device for device in range(bits.bit_length()) if bits >> device & 1]
