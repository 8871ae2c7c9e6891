#!/usr/bin/env python3
"""Times torshq and its peers in turns, on the same inputs and threads, checks the results, and prints a table."""

from __future__ import annotations

import argparse
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import peers
import torch
from safetensors.torch import load_file, save_file
from threadpoolctl import threadpool_limits

ROUND_MILLISECONDS = 40
SETTLE_SECONDS = 0.2  # between turns, for the other side's workers to stop spinning


@dataclass(frozen=True)
class Row:
    name: str
    words: str  # for workloads.cpp
    case: Callable[[], peers.Case]
    goal: float | None  # for the other side's time over torshq's
    against: str = ""  # words for another run of torshq, in place of the peers
    operations: float = 0  # of one call, for the share of the ceiling
    memory: bool = False  # compares peak memory, not time
    same_result: bool = True


def matmul_row(label: str, words: str, case: Callable[..., peers.Case], shape: tuple[int, ...], goal: float) -> Row:
    name = f"{label} {'x'.join(map(str, shape))}"
    return Row(name, words, partial(case, *shape), goal, operations=2.0 * float(np.prod(shape)))


CUBE, WIDE = (1024, 1024, 1024), (128, 768, 3072)
INT4 = partial(peers.integer_matmul, tolerance=0.25)
CNN, MLP = partial(peers.training, "cnn", 128), partial(peers.training, "mlp", 64)
ROWS = [
    *(
        matmul_row("f32", "matmul", peers.float_matmul, shape, 0.95)
        for shape in ((256,) * 3, CUBE, WIDE, (1, 768, 3072), (777, 513, 1030), (37, 2000, 900))
    ),
    *(matmul_row("int8 pair-safe", "infer linear", peers.integer_matmul, shape, 1.25) for shape in (CUBE, WIDE)),
    *(
        matmul_row("int8 any codes", "infer linear any_codes", peers.integer_matmul, shape, 1.05)
        for shape in (CUBE, WIDE)
    ),
    matmul_row("4-bit per channel", "infer linear int4", INT4, CUBE, 1.4),
    matmul_row("4-bit groups of 32", "infer linear int4_groups", INT4, CUBE, 1.3),
    Row("4-bit vector 1x4096x4096", "infer linear int4_groups dynamic", partial(peers.int4_vector, 4096, 4096), 2),
    Row("fake quantization, 4M, both passes", "fake_quantize", peers.fake_quantization, 8),
    Row("histogram observer, 4M", "histogram", peers.histogram, 10),
    Row("tiny eager add", "add", peers.tiny_add, 5),
    Row("float step, CNN", "train cnn", CNN, 1.6),
    Row("float step, MLP", "train mlp", MLP, 1.5),
    Row("quantization-aware step, CNN", "train cnn quantized", partial(CNN, True), 2.7),
    Row("quantization-aware step, MLP", "train mlp quantized", partial(MLP, True), 4.5),
    Row("int8 CNN, batch 1", "infer cnn", partial(peers.inference, "cnn", 1), 1.7),
    Row("int8 CNN, batch 1, Runner", "infer cnn runner", partial(peers.inference, "cnn", 1), 1.7),
    Row("int8 CNN, batch 128", "infer cnn", partial(peers.inference, "cnn", 128), 1.5),
    Row("int8 ResNet-18, batch 1", "infer resnet18", partial(peers.inference, "resnet18", 1), 1.3),
    Row(
        "int8 DistilBERT, 128 tokens", "infer distilbert dynamic", partial(peers.inference, "distilbert", 1, True), 1.2
    ),
    Row("sensitivity sweep, CNN", "sweep cnn", peers.sweep, 3),
    Row("own: quantization-aware CNN step", "train cnn quantized", partial(CNN, True), 1 / 1.2, "train cnn"),
    Row("own: deferred MLP step", "train mlp", MLP, 1.3, "train mlp eager"),
    Row("own: int8 CNN, batch 1", "infer cnn", partial(peers.inference, "cnn", 1), 1.5, "infer cnn float"),
    Row("own: int8 CNN, batch 128", "infer cnn", partial(peers.inference, "cnn", 128), 1.5, "infer cnn float"),
    Row(
        "own: peak memory with checkpoints, 12 layers, batch 2048",
        "train tower 12 checkpointed",
        partial(peers.batches, "tower", 2048),
        2,
        "train tower 12",
        memory=True,
    ),
    *(
        Row(f"own: {what}, {name}", words, case, None, against, memory=what == "memory", same_result=False)
        for name, words, against, case in (
            ("10 layers against 100", "train tower 10", "train tower 100", partial(peers.batches, "tower", 64)),
            ("a tenth of the data", "train tower 1 tenth", "train tower 1", partial(peers.batches, "tower", 64, 200)),
        )
        for what in ("time", "memory")
    ),
]


class Torshq:
    """A run of workloads.cpp."""

    def __init__(self, stack: ExitStack, program: Path, file: Path, words: str) -> None:
        environment = os.environ | {"TORSHQ_THREADS": str(torch.get_num_threads())}
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = stack.enter_context(subprocess.Popen([program, file, *words.split()], env=environment, **pipes))
        self.isa = self.read()[0]
        self.result = load_file(f"{file}.out")["result"].clone()
        self.peak_bytes = 0.0

    def read(self) -> list[str]:
        assert self.process.stdout is not None
        return str(self.process.stdout.readline()).split() or sys.exit(f"{self.process.args!r} stopped")

    def __call__(self, calls: int) -> float:
        print(calls, file=self.process.stdin, flush=True)
        milliseconds, self.peak_bytes = map(float, self.read())
        return milliseconds


def time_peer(work: peers.Work, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - start) * 1e3 / calls


def relative_error(result: Any, expected: Any) -> float:
    got, wanted = np.asarray(result, np.float64), np.asarray(expected, np.float64)
    return float(np.linalg.norm(got - wanted) / np.linalg.norm(wanted))


def take_turns(timers: dict[str, Callable[[int], float]], rounds: int) -> dict[str, list[float]]:
    calls = {}
    for name, timer in timers.items():
        estimate = timer(1)
        if estimate < ROUND_MILLISECONDS:
            estimate = timer(max(1, round(ROUND_MILLISECONDS / 4 / estimate)))
        calls[name] = max(1, round(ROUND_MILLISECONDS / estimate))
        rounds = min(rounds, 3) if estimate > 20 * ROUND_MILLISECONDS else rounds
    times: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(rounds):
        for name, timer in timers.items():
            time.sleep(SETTLE_SECONDS if torch.get_num_threads() > 1 else 0)
            if calls[name] > 1:
                timer(calls[name])  # its workers wake and spread over the cores, and its weights return to the cache
            times[name].append(timer(calls[name]))
    return times


def share_of_ceiling(row: Row, milliseconds: float, folder: Path, isa: str) -> str:
    rates = subprocess.check_output([folder / "ceiling", isa], text=True).split() if row.operations else []
    if not rates:
        return ""
    ceiling = float(rates[0 if row.words == "matmul" else 1]) * torch.get_num_threads()
    return f"{row.operations / milliseconds / 1e6 / ceiling:.0%} of {ceiling:.0f}"


def measure(row: Row, folder: Path, rounds: int, profile: bool) -> list[str]:
    torch.manual_seed(0)
    case = row.case()
    with ExitStack() as stack:
        file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "inputs.safetensors")
        save_file(case.tensors, file)
        ours = Torshq(stack, folder / "workloads", file, row.words + " profile" * profile)
        other = Torshq(stack, folder / "workloads", file, row.against) if row.against else None
        timers: dict[str, Callable[[int], float]] = {row.against: other} if other else {}
        results = {row.against: other.result} if other else {name: work() for name, work in case.ways.items()}
        expected = next(iter(results.values())) if case.expected is None else case.expected
        if row.same_result and not relative_error(ours.result, expected) <= case.tolerance:
            sys.exit(f"{row.name}: torshq's result is off by {relative_error(ours.result, expected):.2g}")
        if not other:
            for name, work in case.ways.items():  # one that saturates is still timed, and marked
                label = name + ("" if relative_error(results[name], expected) <= case.tolerance else " (wrong)")
                timers[label] = partial(time_peer, work)
        times = take_turns({"torshq": ours} | timers, rounds)

    own_times = times.pop("torshq")
    best = min(times, key=lambda name: statistics.median(times[name]))
    if row.memory and other:
        ratio = other.peak_bytes / ours.peak_bytes
        cells = [f"{ours.peak_bytes / 1e6:.1f} MB", f"{other.peak_bytes / 1e6:.1f} MB", best, f"{ratio:.2f}"]
    else:
        ratios = sorted(theirs / own for theirs, own in zip(times[best], own_times))
        ratio = statistics.median(ratios)
        spread = f"{ratios[len(ratios) // 4]:.2f}-{ratios[-1 - len(ratios) // 4]:.2f}"
        medians = [f"{statistics.median(side):.3g} ms" for side in (own_times, times[best])]
        cells = [*medians, best, f"{ratio:.2f} ({spread})"]
    goal = "" if row.goal is None else f"{row.goal:.2f}" + ("" if ratio >= row.goal else ", missed")
    return [row.name, *cells, goal, share_of_ceiling(row, statistics.median(own_times), folder, ours.isa)]


def measure_beside(row: Row, program: Path, earlier: Path, rounds: int) -> list[str]:
    """The same work in two builds of workloads.cpp."""
    torch.manual_seed(0)
    with ExitStack() as stack:
        file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "inputs.safetensors")
        save_file(row.case().tensors, file)
        ours, theirs = (Torshq(stack, each, file, row.words) for each in (program, earlier))
        times = take_turns({"ours": ours, "theirs": theirs}, rounds)
    ratios = sorted(old / new for old, new in zip(times["theirs"], times["ours"]))
    if row.memory:
        ratios = [theirs.peak_bytes / ours.peak_bytes]
    spread = f"{ratios[len(ratios) // 4]:.2f}-{ratios[-1 - len(ratios) // 4]:.2f}"
    medians = [f"{statistics.median(side):.3g} ms" for side in times.values()]
    same = "the same bits" if torch.equal(ours.result, theirs.result) else "other bits"
    return [row.name, *medians, same, f"{statistics.median(ratios):.2f} ({spread})", "", ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the programs workloads and ceiling were built")
    parser.add_argument("names", nargs="*", help="run only the rows whose names hold one of these")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--profile", action="store_true", help="also print where torshq's time goes")
    parser.add_argument("--beside", type=Path, help="an earlier build of workloads, to take the peers' place")
    options = parser.parse_args()
    warnings.filterwarnings("ignore")  # PyTorch deprecates its own quantization
    logging.disable(logging.WARNING)

    print(f"PyTorch {torch.__version__}, ONNX Runtime {onnxruntime.__version__}, NumPy {np.__version__}")
    for threads in options.threads:
        torch.set_num_threads(threads)
        threadpool_limits(threads)
        header = [f"work, {threads} thread{'s' * (threads > 1)}", "torshq", "other", "the other", "ratio (quartiles)"]
        print("\n| " + " | ".join([*header, "goal", "of the ceiling, GOP/s"]) + " |\n" + "| --- " * 7 + "|")
        for row in ROWS:
            if not options.names or any(name in row.name for name in options.names):
                if options.beside:
                    cells = measure_beside(row, options.folder / "workloads", options.beside, options.rounds)
                else:
                    cells = measure(row, options.folder, options.rounds, options.profile)
                print("| " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
