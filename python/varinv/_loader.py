"""Opens the shared library."""

import os
import resource
from typing import Any

from ._ffi import ffi

BYTES_PER_THREAD = 2 * 128 * 2**20
THREAD_VARIABLE = "OMP_NUM_THREADS"


def limit_thread_count(limit: int) -> int:
    """Return the thread count for a memory limit in bytes. As in the library, the buffers take at most half of it."""
    import mmap

    try:
        mmap.mmap(-1, BYTES_PER_THREAD + 2**27, flags=mmap.MAP_PRIVATE).close()  # With space for the libraries.
    except OSError:
        raise MemoryError(
            f"the memory limit of {limit >> 20} MiB (ulimit -v or -d) leaves too little for OpenBLAS's buffers"
        ) from None
    setting = os.environ.get(THREAD_VARIABLE, "").split(",")[0]
    requested_count = int(setting) if setting.isdecimal() else len(os.sched_getaffinity(0))
    return max(1, min(requested_count, limit // (2 * BYTES_PER_THREAD)))


def load_library() -> Any:
    """OpenBLAS maps 128 MiB for each thread when it is loaded, and retries for ever if a limit prevents that."""
    path = os.path.join(os.path.dirname(__file__), "lib", "libvarinv.so")
    limits = {resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)}
    limits.discard(resource.RLIM_INFINITY)
    if not limits:
        return ffi.dlopen(path)
    original_setting = os.environ.get(THREAD_VARIABLE)
    os.environ[THREAD_VARIABLE] = str(limit_thread_count(min(limits)))
    try:
        return ffi.dlopen(path)
    finally:
        if original_setting is None:
            del os.environ[THREAD_VARIABLE]
        else:
            os.environ[THREAD_VARIABLE] = original_setting
