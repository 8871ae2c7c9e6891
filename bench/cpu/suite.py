#!/usr/bin/env python3
"""Times imported models in torshq, ONNX Runtime and OpenVINO, in turns, in float and in each side's own int8."""

from __future__ import annotations

import argparse
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import suite_models
from suite_models import Inputs

HELD_SETS = {"avx2": "AVX2", "avx512_bw": "AVX512_CORE"}  # in OpenVINO's words
ROUND_MILLISECONDS = 25
SETTLE_SECONDS = 0.03  # between turns, for the other side's workers to stop spinning


@dataclass
class Side:
    label: str
    least_of: Callable[[int], float]  # milliseconds, of so many calls
    result: Any
    times: list[float] = field(default_factory=list)


class Torshq:
    """A run of model_timer.cpp."""

    def __init__(self, stack: ExitStack, program: Path, file: Path, data: Path, threads: int) -> None:
        environment = os.environ | {"TORSHQ_THREADS": str(threads)}
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = stack.enter_context(subprocess.Popen([program, file, data], env=environment, **pipes))
        self.isa = self.read()
        self.side = Side(file.stem, self.least_of, np.load(f"{data}.out.npz")["result"])

    def read(self) -> str:
        assert self.process.stdout is not None
        return str(self.process.stdout.readline() or sys.exit(f"{self.process.args!r} stopped")).strip()

    def least_of(self, calls: int) -> float:
        print(calls, file=self.process.stdin, flush=True)
        return float(self.read())

    def profile(self, calls: int) -> list[list[str]]:
        """Milliseconds, launches, the kernel and its ops."""
        print(-calls, file=self.process.stdin, flush=True)
        return [line.split("\t") for line in iter(self.read, "")]


def peer(label: str, run: Callable[[], Any]) -> Side:
    def least_of(calls: int) -> float:
        stamps = [time.perf_counter()]
        for _ in range(calls):
            run()
            stamps.append(time.perf_counter())
        return float(np.diff(stamps).min()) * 1e3

    return Side(label, least_of, np.array(run()))


def onnxruntime_side(file: Path, inputs: Inputs, threads: int) -> Side:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it takes a core from the next side
    session = onnxruntime.InferenceSession(file, options)
    return peer(f"ORT {file.stem}", lambda: session.run(None, inputs)[0])


def fixed_openvino_model(file: Path, inputs: Inputs) -> Any:
    import openvino

    model = openvino.Core().read_model(file)
    model.reshape({name: list(values.shape) for name, values in inputs.items() if values.ndim > 0})
    return model


def openvino_side(file: Path, inputs: Inputs, threads: int) -> Side:
    import openvino

    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": False}
    request = openvino.Core().compile_model(fixed_openvino_model(file, inputs), "CPU", settings).create_infer_request()
    return peer(f"OpenVINO {file.stem}", lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0])


def operations_in(file: Path, inputs: Inputs) -> float:
    """Of the convolutions and matrix products, two for each multiply-add."""
    total = 0.0
    for op in fixed_openvino_model(file, inputs).get_ops():
        kind = op.get_type_name()
        if (kind != "MatMul" and "Convolution" not in kind) or op.get_output_partial_shape(0).is_dynamic:
            continue
        x, weight, y = list(op.get_input_shape(0)), list(op.get_input_shape(1)), list(op.get_output_shape(0))
        if kind == "MatMul":
            total += math.prod(y) * x[-2 if op.get_attributes()["transpose_a"] else -1]
        else:
            images = x if "Backprop" in kind else y
            total += math.prod(images) // images[1] * math.prod(weight)
    return 2 * total


def decibels(expected: Any, got: Any) -> float:
    noise = np.square(got.astype(np.float64) - expected).sum()
    return float(10 * np.log10(np.square(expected, dtype=np.float64).sum() / max(noise, 1e-30)))


@contextmanager
def sharing_cores(runs: list[Torshq], count: int) -> Iterator[None]:
    """Cores differ in what else their host runs, which taking turns cancels only if all sides use the same ones."""
    allowed = os.sched_getaffinity(0)

    def keep_to(cores: set[int]) -> None:
        for process in [os.getpid(), *(run.process.pid for run in runs)]:
            for thread in os.listdir(f"/proc/{process}/task"):
                with suppress(ProcessLookupError):
                    os.sched_setaffinity(int(thread), cores)

    keep_to(set(sorted(allowed)[:count]))
    try:
        yield
    finally:
        keep_to(allowed)


def take_turns(sides: list[Side], rounds: int, threads: int) -> None:
    estimates = [side.least_of(1) for side in sides]
    for _ in range(rounds):
        for side, estimate in zip(sides, estimates, strict=True):
            time.sleep(SETTLE_SECONDS if threads > 1 else 0)
            # A short model's first call brings its weights back into the cache.
            side.times.append(side.least_of(max(round(ROUND_MILLISECONDS / estimate), 2 if estimate < 100 else 1)))


def fastest(sides: list[Side]) -> Side:
    return min(sides, key=lambda side: statistics.median(side.times))


def fastest_as_good(sides: list[Side], other: Side, expected: Any) -> Side:
    """A form that is over a bit less accurate than the other side counts only if all are, and then the best does."""
    best = max(decibels(expected, side.result) for side in sides)
    least = min(best, decibels(expected, other.result) - 6)
    return fastest([side for side in sides if decibels(expected, side.result) >= least])


def kinds_of_kernel(rows: list[list[str]], milliseconds: float) -> str:
    kinds: dict[str, float] = defaultdict(float)
    for spent, _, kernel, _ in rows:
        kinds[kernel.split(" [")[0]] += float(spent)
    total = sum(kinds.values())
    shares = [f"{kind} {spent / total:.0%}" for kind, spent in kinds.items() if spent >= 0.02 * total]
    return ", ".join(shares) + f"; kernels are {min(total / milliseconds, 1):.0%} of the call"


def measure(args: argparse.Namespace, name: str, precision: str, batch: int, threads: int) -> float:
    folder, inputs = args.models_folder / name, suite_models.inputs_for(name, batch, 0)
    suffix = "-narrow" * args.narrow
    if precision == "float":
        own_files = runtime_files = openvino_files = [folder / "float.onnx"]
    else:
        own_files = sorted(folder.glob("torshq-*.safetensors"))
        runtime_files = sorted(folder.glob(f"ort-*ic{suffix}.onnx"))
        openvino_files = [folder / f"nncf{suffix}.xml"]
    with ExitStack() as stack:
        data = Path(stack.enter_context(tempfile.TemporaryDirectory()), "inputs.npz")
        np.savez(data, allow_pickle=False, **inputs)
        runs = [Torshq(stack, args.programs / "model_timer", file, data, threads) for file in own_files]
        peers = [openvino_side(file, inputs, threads) for file in openvino_files]
        if not args.hold:
            peers += [onnxruntime_side(file, inputs, threads) for file in runtime_files]
        with sharing_cores(runs, threads):
            take_turns([run.side for run in runs] + peers, args.rounds, threads)
        expected = (peers[0] if precision == "float" else onnxruntime_side(folder / "float.onnx", inputs, 1)).result
        theirs = fastest(peers)
        ours = fastest_as_good([run.side for run in runs], theirs, expected)
        run = next(run for run in runs if run.side is ours)
        milliseconds = statistics.median(ours.times)
        rows = run.profile(max(1, round(2 * ROUND_MILLISECONDS / milliseconds)))

    if precision == "float" and decibels(expected, ours.result) < 70:
        sys.exit(
            f"{name}: torshq's float result agrees with the peer's to {decibels(expected, ours.result):.0f} dB only"
        )
    ratio = statistics.median(other / own for other, own in zip(theirs.times, ours.times, strict=True))
    rates = subprocess.check_output([args.programs / "ceiling", run.isa], text=True).split()
    operations = operations_in(folder / "float.onnx", inputs)
    share = operations / milliseconds / 1e6 / threads / float(rates[precision == "int8"]) if rates else 0
    cells = [f"{name} {precision}", f"{milliseconds:.3g}", f"{statistics.median(theirs.times):.3g}", theirs.label]
    cells += [f"{ratio:.2f} ({min(theirs.times) / min(ours.times):.2f})", f"{share:.0%}" if share > 0 else ""]
    cells.append(
        "" if precision == "float" else ", ".join(f"{decibels(expected, s.result):.0f}" for s in (ours, theirs))
    )
    print("| " + " | ".join([*cells, f"{ours.label}: {kinds_of_kernel(rows, milliseconds)}"]) + " |", flush=True)
    for spent, launches, kernel, ops in rows[: args.profile]:
        print(f"{float(spent):10.3f} ms {launches:>4} x {kernel}: {ops}")
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="where torshq, model_timer and ceiling were built")
    parser.add_argument("models_folder", type=Path, help="where the models are kept; missing ones are made")
    parser.add_argument(
        "--models", nargs="+", choices=suite_models.MODELS + suite_models.PRODUCTS, default=suite_models.MODELS
    )
    parser.add_argument("--precisions", nargs="+", choices=["float", "int8"], default=["float", "int8"])
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--profile", type=int, default=0, metavar="N", help="also print torshq's N slowest kernels")
    parser.add_argument(
        "--hold", choices=HELD_SETS, help="hold torshq and OpenVINO to this; ORT cannot be, and sits out"
    )
    args = parser.parse_args()
    if set(args.models) & set(suite_models.PRODUCTS) and args.precisions != ["float"]:
        parser.error("the products need --precisions float")
    if args.hold:
        os.environ.update(TORSHQ_ISA=args.hold, ONEDNN_MAX_CPU_ISA=HELD_SETS[args.hold])
    facts = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    processor = {key.strip(): value.strip() for key, _, value in facts}
    args.narrow = bool(args.hold) or "vnni" not in processor.get("flags", "vnni")
    for name in args.models:
        suite_models.prepare(name, args.models_folder / name, args.programs / "torshq", args.narrow)

    print(processor.get("model name", ""), "family", processor.get("cpu family", ""))
    for batch in args.batches:
        for threads in args.threads:
            header = [f"batch {batch}, {threads} thread{'s' * (threads > 1)}", "torshq, ms", "peer, ms", "the peer"]
            header += ["ratio (of the least times)", "of the ceiling", "dB of each", "torshq's time by kind of kernel"]
            print("\n| " + " | ".join(header) + " |\n" + "| --- " * len(header) + "|")
            for precision in args.precisions:
                ratios = [measure(args, name, precision, batch, threads) for name in args.models]
                mean = statistics.geometric_mean(ratios)
                print(f"| {precision}: geometric mean, and the least | | | | {mean:.2f}, {min(ratios):.2f} | | | |")


if __name__ == "__main__":
    main()
