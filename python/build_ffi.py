"""Turns the public headers into the module through which Python calls them. Usage: build_ffi.py OUT HEADER..."""

import re
import sys
from pathlib import Path

import cffi

if __name__ == "__main__":
    text = "".join(Path(header).read_text(encoding="utf-8") for header in sys.argv[2:])
    text = re.sub(r"#ifdef __cplusplus.*?#endif", "", text, flags=re.DOTALL)
    ffi = cffi.FFI()
    ffi.cdef(re.sub(r"^#.*|VI_API", "", text, flags=re.MULTILINE))
    ffi.set_source("varinv._ffi", None)
    ffi.emit_python_code(sys.argv[1])
