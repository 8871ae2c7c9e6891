"""Analysing and quantizing a model."""

from __future__ import annotations

import html
import json
import tempfile
from collections.abc import Iterable, Mapping
from ctypes import byref
from pathlib import Path
from typing import Any, Callable, Literal, NamedTuple, Optional, Union

import numpy as np
from numpy.typing import ArrayLike

from . import _native
from ._model import Model, converted, load
from ._native import Array, FilePath, array_of, check, decoded, encoded, library, tensors_of

# An array for a model with one input. Or a tuple of the inputs in order, and then any labels. Or a mapping from the
# inputs' names, with any labels under "target".
Batch = Union[Array, "tuple[ArrayLike, ...]", "list[ArrayLike]", Mapping[str, ArrayLike]]
Data = Union[Iterable[Batch], Mapping[str, ArrayLike]]
# From an output and the labels, if there are any: a score for each sample, or one for the batch.
Metric = Callable[[Array, Optional[Array]], ArrayLike]
OnProgress = Callable[[str, int, int], object]
Steps = Literal["samples", "batches"]


class Report:
    """What a job found. A notebook shows it as a page with charts."""

    def __init__(self, text: str, json_text: str, page: str) -> None:
        self._forms = {".txt": text, ".json": json_text, ".html": page}
        self.data: dict[str, Any] = json.loads(json_text)

    def __repr__(self) -> str:
        return self._forms[".txt"]

    def _repr_html_(self) -> str:
        # In a frame, so that the page's style stays its own.
        page = html.escape(self._forms[".html"])
        return f'<iframe sandbox srcdoc="{page}" style="width: 100%; height: 40em; border: 0"></iframe>'

    def save(self, path: FilePath) -> None:
        """As the name's ending says: .html, .json or .txt."""
        form = self._forms.get(Path(path).suffix.lower())
        if form is None:
            raise ValueError(f"{path}: a report's file name must end in .html, .json or .txt")
        Path(path).write_bytes(encoded(form))


class Quantized(NamedTuple):
    model: Model
    report: Report

    def _repr_html_(self) -> str:
        return self.report._repr_html_()


def _named_arrays(model: Model, batch: Batch) -> list[tuple[str, Array]]:
    if isinstance(batch, Mapping):
        return model._named((), batch)
    parts = list(batch) if isinstance(batch, (tuple, list)) else [batch]
    if len(parts) == len(model.inputs) + 1:
        return [*model._named(parts[:-1], {}), ("target", converted("target", parts[-1]))]
    return model._named(parts, {})


def _limit(name: str, value: float | None) -> float:
    if value is not None and not value >= 0:
        raise ValueError(f"{name} must be 0 or more, but is {value}")
    return -1 if value is None else value


class _Job:
    """A native job, with all that it points to, and the first exception of a function that it called."""

    def __init__(
        self, source: Model | FilePath, data: Data, calibration: Data | None, progress: OnProgress | None
    ) -> None:
        model = source if isinstance(source, Model) else load(source)
        self.kept: list[object] = [model]
        self.texts: list[str] = []
        self.raised: BaseException | None = None
        self.native = job = _native.Job(model._handle, batch_size=-1, max_bytes=-1, max_workspace_bytes=-1)
        job.data, job.data_count = self.batches(model, "data", data)
        if calibration is not None:
            job.calibration, job.calibration_count = self.batches(model, "calibration", calibration)
        # Also with no function to tell: Python notices Ctrl-C only while it runs.
        tell = progress or (lambda *_: None)
        job.progress = _native.Progress(self.guarded(lambda stage, done, total: tell(decoded(stage), done, total)))
        job.give = _native.Give(lambda text: self.texts.append(decoded(text)))

    def batches(self, model: Model, name: str, data: Data) -> tuple[object, int]:
        # Copies, since a generator may fill one array again and again.
        whole: Iterable[Any] = [data] if isinstance(data, (Mapping, np.ndarray)) else data
        copies = (((key, array.copy()) for key, array in _named_arrays(model, batch)) for batch in whole)
        tensors = [tensors_of(named) for named in copies]
        if not tensors:
            raise ValueError(f"{name} has no batches")
        self.kept.append(tensors)
        return (_native.Batch * len(tensors))(*(_native.Batch(each, len(each)) for each in tensors)), len(tensors)

    def guarded(self, function: Callable[..., object]) -> Callable[..., None]:
        def call(*arguments: Any) -> None:
            try:
                function(*arguments[:-1])
                arguments[-1][0] = 1
            except BaseException as error:
                self.raised = self.raised or error

        return call

    def set_metric(self, metric: str | Metric | None, higher_is_better: bool | None) -> None:
        if callable(metric) == (higher_is_better is None):
            raise TypeError("higher_is_better goes with a metric that is a function, and that needs it")
        if not callable(metric):
            self.native.metric = None if metric is None else encoded(metric)
            return

        def score(output: Any, target: Any, values: Any) -> None:
            result = metric(array_of(output[0]), array_of(target[0]) if target else None)
            self.scores = tensors_of([("the metric", converted("the metric's result", result, "float32"))])
            values[0] = self.scores[0]

        self.native.metric = encoded(getattr(metric, "__name__", "metric"))
        self.native.higher_is_better = bool(higher_is_better)
        self.native.score = _native.Score(self.guarded(score))

    def set_options(self, recipe: Mapping[str, Any] | None, batch_size: int | None, max_drop: float | None) -> None:
        self.native.recipe = None if recipe is None else encoded(json.dumps(recipe))
        self.native.batch_size = int(_limit("batch_size", batch_size))
        self.native.max_drop = _limit("max_drop", max_drop)

    def set_layout(
        self,
        state: Mapping[str, str] | None,
        steps: Steps | None,
        sample_axes: Mapping[str, int | None] | None,
        mask: str | None,
    ) -> None:
        for name, given in (("state", state), ("sample_axes", sample_axes)):
            if given is not None and not isinstance(given, Mapping):
                raise TypeError(f"{name} must be a mapping, but is {given!r}")
        kinds = (None, "samples", "batches")  # in the order of DataOptions::Steps
        if steps not in kinds:
            raise ValueError(f'steps must be "samples" or "batches", but is {steps!r}')
        self.native.steps = kinds.index(steps)
        self.native.mask = None if mask is None else encoded(mask)
        if state is not None:
            links = [_native.Link(encoded(output), encoded(name)) for output, name in state.items()]
            self.native.state, self.native.state_count = (_native.Link * (len(links) + 1))(*links), len(links)
        axes = [_native.Axis(encoded(name), int(_limit("an axis", axis))) for name, axis in (sample_axes or {}).items()]
        self.native.sample_axes, self.native.sample_axis_count = (_native.Axis * len(axes))(*axes), len(axes)

    def run(self, function: Any, *arguments: object) -> Report:
        status = function(byref(self.native), *arguments)
        if self.raised is not None:
            raise self.raised
        check(status)
        return Report(*self.texts)


def analyze(
    model: Model | FilePath,
    data: Data,
    *,
    metric: str | Metric | None = None,
    higher_is_better: bool | None = None,
    calibration: Data | None = None,
    max_drop: float | None = None,
    estimate: bool = False,
    recipe: Mapping[str, Any] | None = None,
    batch_size: int | None = None,
    state: Mapping[str, str] | None = None,
    steps: Steps | None = None,
    sample_axes: Mapping[str, int | None] | None = None,
    mask: str | None = None,
    progress: OnProgress | None = None,
) -> Report:
    """What each layer loses at each precision. `estimate` takes that from gradients, which is faster."""
    job = _Job(model, data, calibration, progress)
    job.set_metric(metric, higher_is_better)
    job.set_options(recipe, batch_size, max_drop)
    job.set_layout(state, steps, sample_axes, mask)
    job.native.estimate = estimate
    return job.run(library.torshq_python_analyze)


def quantize(
    model: Model | FilePath,
    data: Data,
    *,
    metric: str | Metric | None = None,
    higher_is_better: bool | None = None,
    calibration: Data | None = None,
    max_drop: float | None = None,
    max_bytes: int | None = None,
    max_milliseconds: float | None = None,
    max_workspace_bytes: int | None = None,
    recipe: Mapping[str, Any] | None = None,
    batch_size: int | None = None,
    state: Mapping[str, str] | None = None,
    steps: Steps | None = None,
    sample_axes: Mapping[str, int | None] | None = None,
    mask: str | None = None,
    progress: OnProgress | None = None,
) -> Quantized:
    """With no limit: int8, and a remedy for each layer that it harms. With one, each layer gets its own precision."""
    job = _Job(model, data, calibration, progress)
    job.set_metric(metric, higher_is_better)
    job.set_options(recipe, batch_size, max_drop)
    job.set_layout(state, steps, sample_axes, mask)
    job.native.max_bytes = int(_limit("max_bytes", max_bytes))
    job.native.max_milliseconds = _limit("max_milliseconds", max_milliseconds)
    job.native.max_workspace_bytes = int(_limit("max_workspace_bytes", max_workspace_bytes))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.safetensors")
        report = job.run(library.torshq_python_quantize, encoded(str(path)))
        return Quantized(load(path), report)
