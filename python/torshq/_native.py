"""The shared library: the header's C interface, and python/native/bindings.cpp."""

from __future__ import annotations

import ctypes
import os
import re
import sys
import threading
import warnings
from collections.abc import Iterable
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_double, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, Union

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
FilePath = Union[str, "os.PathLike[str]"]

DTYPES = "float32 float16 bfloat16 int8 uint8 int32 int64 bool".split()  # in the order of torshq_dtype
OUT_OF_MEMORY = 3


class Error(RuntimeError):
    """A failure in the library. The message names the cause."""


class Tensor(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("dtype", c_int32),
        ("rank", c_int32),
        ("shape", POINTER(c_int64)),
        ("data", c_void_p),
    )


class Batch(ctypes.Structure):
    _fields_ = (("tensors", POINTER(Tensor)), ("count", c_size_t))


class Link(ctypes.Structure):
    _fields_ = (("output", c_char_p), ("input", c_char_p))


class Axis(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("axis", c_int32))


Score = CFUNCTYPE(None, POINTER(Tensor), POINTER(Tensor), POINTER(Tensor), POINTER(c_int32))
Progress = CFUNCTYPE(None, c_char_p, c_int64, c_int64, POINTER(c_int32))
Give = CFUNCTYPE(None, c_char_p)


class Job(ctypes.Structure):
    _fields_ = (
        ("model", c_void_p),
        ("data", POINTER(Batch)),
        ("calibration", POINTER(Batch)),
        ("state", POINTER(Link)),
        ("sample_axes", POINTER(Axis)),
        ("data_count", c_size_t),
        ("calibration_count", c_size_t),
        ("state_count", c_size_t),
        ("sample_axis_count", c_size_t),
        ("batch_size", c_int64),
        ("max_bytes", c_int64),
        ("max_workspace_bytes", c_int64),
        ("max_drop", c_double),
        ("max_milliseconds", c_double),
        ("recipe", c_char_p),
        ("metric", c_char_p),
        ("mask", c_char_p),
        ("higher_is_better", c_int32),
        ("estimate", c_int32),
        ("steps", c_int32),
        ("score", Score),
        ("progress", Progress),
        ("give", Give),
    )


library = ctypes.CDLL(
    str(Path(__file__).with_name("libtorshq_python" + (".dll" if sys.platform == "win32" else ".so")))
)
library.torshq_last_error.restype = c_char_p
library.torshq_model_input_count.restype = library.torshq_model_output_count.restype = c_size_t

_warnings: list[str] = []
_warnings_lock = threading.Lock()


def decoded(text: bytes) -> str:
    return text.decode(errors="surrogateescape")


def encoded(text: str) -> bytes:
    if "\0" in text:
        raise ValueError(f"{text!r} holds a null character")
    return text.encode(errors="surrogateescape")


def _note_warning(message: bytes) -> None:
    with _warnings_lock:
        _warnings.append(decoded(message))


_warner = Give(_note_warning)
library.torshq_python_set_warner(_warner)


def _with_keywords(message: str) -> str:
    """The library advises options by their names in C++."""

    def state(found: re.Match[str]) -> str:
        return f"state={dict(link.rsplit('=', 1) for link in found[1].split(',') if '=' in link)}"

    message = re.sub(r"DataOptions::state (.+)", state, message)
    message = message.replace("DataOptions::steps samples", 'steps="samples"')
    return message.replace("DataOptions::steps parts", 'steps="batches"').replace("DataOptions::", "")


def check(status: int) -> None:
    """Raises a call's failure, after its warnings, which could not have been raised from within it."""
    message = decoded(library.torshq_last_error()) if status else ""
    with _warnings_lock:
        waiting = dict.fromkeys(_warnings)
        _warnings.clear()
    for warning in waiting:
        warnings.warn(_with_keywords(warning), stacklevel=3)
    if status:
        raise (MemoryError if status == OUT_OF_MEMORY else Error)(_with_keywords(message))


def tensors_of(named: Iterable[tuple[str, Array]]) -> ctypes.Array[Tensor]:
    """Views of the arrays, which the result keeps alive."""
    views, arrays = [], []
    for name, given in named:
        if given.dtype.name not in DTYPES:
            raise TypeError(f"{name} is {given.dtype}, which is none of {', '.join(DTYPES)}")
        array = np.require(given, given.dtype.newbyteorder("="), ["C", "A"])
        shape = (c_int64 * array.ndim)(*array.shape)
        views.append(Tensor(encoded(name), DTYPES.index(array.dtype.name), array.ndim, shape, array.ctypes.data))
        arrays.append(array)
    tensors = (Tensor * len(views))(*views)
    vars(tensors)["arrays"] = arrays
    return tensors


def array_of(tensor: Tensor) -> Array:
    """A copy. NumPy has no bfloat16, so that comes as float32."""
    dtype = DTYPES[tensor.dtype]
    array = np.empty(tensor.shape[: tensor.rank], np.uint16 if dtype == "bfloat16" else dtype)
    ctypes.memmove(array.ctypes.data, tensor.data, array.nbytes)
    return (array.astype(np.uint32) << 16).view(np.float32) if dtype == "bfloat16" else array
