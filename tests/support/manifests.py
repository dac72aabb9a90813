"""Manifests that no job would write, with checksums that are right."""

import ctypes
import json


def checksum(text):
    class Hash(ctypes.Structure):
        _fields_ = (("low", ctypes.c_uint64), ("high", ctypes.c_uint64))

    function = ctypes.CDLL("libxxhash.so.0").XXH3_128bits
    function.argtypes, function.restype = (ctypes.c_char_p, ctypes.c_size_t), Hash
    value = function(text.encode(), len(text.encode()))
    return f"{value.high:016x}{value.low:016x}"


def write(path, manifest):
    text = json.dumps({"checksum": None} | manifest | {"checksum": "0" * 32})
    path.write_text(text.replace("0" * 32, checksum(text), 1))
