"""From a float model to a small, fast, accurate integer one, on NumPy arrays."""

from importlib.metadata import version as _version

from ._jobs import Quantized, Report, analyze, quantize
from ._model import Model, Port, load, set_num_threads
from ._native import Error

__version__ = _version("torshq")
__all__ = ["Error", "Model", "Port", "Quantized", "Report", "analyze", "load", "quantize", "set_num_threads"]
