"""Loading, running and saving a model."""

from __future__ import annotations

import os
import weakref
from collections.abc import Mapping, Sequence
from ctypes import byref, c_size_t, c_void_p
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ._native import DTYPES, Array, FilePath, Tensor, array_of, check, decoded, encoded, library, tensors_of


@dataclass(frozen=True)
class Port:
    """An input or an output. An open axis is None, and so is a shape whose rank is open."""

    name: str
    dtype: str
    shape: tuple[int | None, ...] | None


def _ports(count: Any, describe: Any, handle: c_void_p) -> tuple[Port, ...]:
    ports = []
    for index in range(count(handle)):
        port = Tensor()
        check(describe(handle, c_size_t(index), byref(port)))
        shape = tuple(None if extent < 0 else extent for extent in port.shape[: max(port.rank, 0)])
        ports.append(Port(decoded(port.name), DTYPES[port.dtype], None if port.rank < 0 else shape))
    return tuple(ports)


def converted(name: str, value: ArrayLike, dtype: str | None = None) -> Array:
    """Floats may be rounded to the dtype. Any other value must stay as it is."""
    array = np.asarray(value)
    if dtype is None and array.dtype.name not in DTYPES:
        dtype = "float32" if array.dtype.kind == "f" else "int64"
    if dtype is None or dtype == "bfloat16":
        return array
    if array.dtype.kind not in "fiub":
        raise TypeError(f"{name} holds {array.dtype}, not numbers")
    with np.errstate(invalid="ignore"):
        result = array.astype(dtype, copy=False)
    if result is not array and result.dtype.kind != "f" and not np.array_equal(result, array):
        raise ValueError(f"{name} holds values that {dtype} cannot")
    return result


class Model:
    """A model from load() or quantize(). Several threads may run one at once."""

    def __init__(self, handle: c_void_p) -> None:
        self._handle = handle
        weakref.finalize(self, library.torshq_model_free, handle).atexit = False
        self.inputs = _ports(library.torshq_model_input_count, library.torshq_model_input, handle)
        self.outputs = _ports(library.torshq_model_output_count, library.torshq_model_output, handle)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(port.name for port in ports) for ports in (self.inputs, self.outputs))
        return f"<torshq.Model ({inputs}) -> ({outputs})>"

    def __reduce__(self) -> str:
        raise TypeError("a torshq.Model cannot be pickled or copied: save() it, and load() that")

    def _named(self, ordered: Sequence[ArrayLike], named: Mapping[str, ArrayLike]) -> list[tuple[str, Array]]:
        if len(ordered) > len(self.inputs):
            raise TypeError(f"{self!r} takes {len(self.inputs)} inputs, not {len(ordered)}")
        dtypes = {port.name: port.dtype for port in self.inputs}
        pairs = [*zip(dtypes, ordered), *named.items()]
        return [(name, converted(name, value, dtypes.get(name))) for name, value in pairs]

    def run(self, /, *ordered: ArrayLike, **named: ArrayLike) -> dict[str, Array]:
        """Every output by its name, from inputs in order or by their names."""
        inputs, outputs = tensors_of(self._named(ordered, named)), c_void_p()
        try:
            check(library.torshq_model_run(self._handle, inputs, c_size_t(len(inputs)), byref(outputs)))
            results = {}
            for index, port in enumerate(self.outputs):
                output = Tensor()
                check(library.torshq_outputs_get(outputs, c_size_t(index), byref(output)))
                results[port.name] = array_of(output)
            return results
        finally:
            library.torshq_outputs_free(outputs)

    def __call__(self, /, *ordered: ArrayLike, **named: ArrayLike) -> Array:
        """The first output."""
        return self.run(*ordered, **named)[self.outputs[0].name]

    def save(self, path: FilePath) -> None:
        """As ONNX if the name ends in .onnx, and otherwise as torshq's own .safetensors."""
        name = os.fspath(path)
        check(library.torshq_python_save(self._handle, encoded(name), name.lower().endswith(".onnx")))


def _is_safetensors(head: bytes) -> bool:
    return head[4:9] == b"\0\0\0\0{"


def load(source: FilePath | bytes) -> Model:
    """An ONNX model or one that torshq saved, from a file or from its bytes."""
    handle = c_void_p()
    if isinstance(source, bytes):
        own = _is_safetensors(source)
        loader = library.torshq_model_load_bytes if own else library.torshq_model_load_onnx_bytes
        status = loader(source, c_size_t(len(source)), byref(handle))
    else:
        with open(source, "rb") as file:
            own = _is_safetensors(file.read(9))
        loader = library.torshq_model_load if own else library.torshq_model_load_onnx
        status = loader(encoded(os.fspath(source)), byref(handle))
    model = Model(handle)  # first, so that a warning which is raised frees it
    check(status)
    return model


def set_num_threads(count: int) -> None:
    """The default is TORSHQ_THREADS, or else every core. No result depends on it."""
    check(library.torshq_set_threads(count))
