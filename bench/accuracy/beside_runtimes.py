"""Exported models beside the files of ONNX Runtime's own quantizer: speed and accuracy, for docs/figures.md.

`make` exports each model into FOLDER/NAME with its data, and quantizes it both ways. `score` gives each file's SNR on
the test data, and `time` its speed at batch 1 on one thread. Every runtime has its default settings otherwise.
"""

import argparse
import json
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import exported
import no_recipe
import numpy as np
import onnxruntime as ort
from exported import Array
from onnxruntime import quantization

CONVOLUTIONAL = {"resnet18": "resnet18.a1_in1k", "mobilenet": "mobilenetv3_large_100.ra_in1k"}
MODELS = [*CONVOLUTIONAL, "minilm", "vit"]
FOUR_BITS = {"others": {"weights": "per_group(4, 32)", "dynamic": True}, "repairs": ["rounding", "refit"]}
Inputs = dict[str, Array]


def prepare(name: str, folder: Path, texts: list[Path]) -> None:
    if name not in CONVOLUTIONAL:
        no_recipe.prepare(name, folder, texts)
    elif not (folder / "float.onnx").exists():
        import onnx_models
        import timm
        import torch

        folder.mkdir(parents=True, exist_ok=True)
        np.savez(folder / "calibration.npz", input=exported.crops(56, right=False))
        np.savez(folder / "test.npz", input=exported.crops(70, right=True))
        model = timm.create_model(CONVOLUTIONAL[name], pretrained=True).eval()
        onnx_models.export(model, {"input": torch.randn(2, 3, 224, 224)}, {0: "batch"}, folder / "float.onnx", False)


def quantize_with_runtime(name: str, folder: Path) -> None:
    """As its manual says: after its preprocessing, static with each calibrator, and dynamic for a transformer."""
    from onnxruntime.quantization import matmul_nbits_quantizer

    calibration = dict(np.load(folder / "calibration.npz"))

    class Reader:
        def __init__(self) -> None:
            self.remaining = exported.batches(calibration, 8)

        def get_next(self) -> Any:
            return next(self.remaining, None)

    source = folder / "preprocessed.tmp"
    quantization.quant_pre_process(folder / "float.onnx", source, skip_symbolic_shape=True)
    for method in ("MinMax", "Percentile", "Entropy") if name in CONVOLUTIONAL else ("MinMax",):
        quantization.quantize_static(
            source,
            folder / f"runtime-static-{method.lower()}.onnx",
            Reader(),
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            calibrate_method=quantization.CalibrationMethod[method],
            op_types_to_quantize=None if name in CONVOLUTIONAL else ["MatMul", "Gemm", "Conv"],
        )
    if name not in CONVOLUTIONAL:
        kinds = ["MatMul", "Gemm", "Gather"]
        quantization.quantize_dynamic(source, folder / "runtime-dynamic.onnx", kinds, per_channel=True)
    for level in (0, 4) if name == "minilm" else ():
        four_bits = matmul_nbits_quantizer.MatMulNBitsQuantizer(
            str(source), block_size=32, is_symmetric=True, accuracy_level=level
        )
        four_bits.process()
        four_bits.model.save_model_to_file(str(folder / f"runtime-4bit-level{level}.onnx"))
    source.unlink()


def quantize_with_torshq(program: Path, name: str, folder: Path) -> None:
    def run(label: str, *options: str | Path) -> None:
        command: list[str | Path] = [
            program,
            "quantize",
            folder / "float.onnx",
            "-o",
            folder / f"torshq-{label}.onnx",
            "--quiet",
        ]
        subprocess.run([*command, "--data", folder / "calibration.npz", *options], check=True)

    run("int8")
    if name == "resnet18":
        run("openvino", "--target", "openvino")
    if name == "mobilenet":
        run("int8-throughout", "--target", "onnxruntime", "--recipe", exported.RECIPES / "int8-repaired.json")
    if name == "minilm":
        (folder / "4bit.json").write_text(json.dumps(FOUR_BITS))
        run("4bit", "--target", "onnxruntime", "--recipe", folder / "4bit.json")


def session_for(runtime: str, file: Path, example: Inputs) -> Callable[[Inputs], Array]:
    if runtime == "openvino":
        import openvino

        core = openvino.Core()
        model = core.read_model(file)
        model.reshape({name: list(values.shape) for name, values in example.items()})
        request = core.compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": 1}).create_infer_request()
        return lambda inputs: request.infer(inputs)[0]
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(file, options)
    return lambda inputs: session.run(None, inputs)[0]


def score(args: argparse.Namespace, files: list[Path], test: Inputs) -> None:
    samples = list(exported.batches(test, 1))
    real = test["attention_mask"] != 0 if "attention_mask" in test else slice(None)

    def outputs(runtime: str, file: Path) -> Array:
        run = session_for(runtime, file, samples[0])
        return np.concatenate([run(sample) for sample in samples])[real]

    expected = outputs("onnxruntime", files[0])
    for file in files[1:]:
        decibels = exported.snr_db(expected, outputs(args.runtime, file))
        print(f"  {file.stem:28} {file.stat().st_size / 1e6:6.1f} MB {decibels:6.1f} dB", flush=True)


def measure(args: argparse.Namespace, files: list[Path], test: Inputs) -> None:
    sample = next(exported.batches(test, 1))
    runs = [session_for(args.runtime, file, sample) for file in files]
    times: list[list[float]] = [[] for _ in files]
    end = time.perf_counter() + args.seconds
    while time.perf_counter() < end:
        for run, taken in zip(runs, times, strict=True):
            run(sample)  # its weights come back into the cache
            start = time.perf_counter()
            run(sample)
            taken.append(time.perf_counter() - start)
    for file, taken in zip(files, times, strict=True):
        least, median = min(taken) * 1e3, statistics.median(taken) * 1e3
        print(f"  {file.stem:28} {least:8.2f} ms at least, {median:8.2f} the median of {len(taken)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["make", "score", "time"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--texts", type=Path, nargs=2, help="English lines: to calibrate, and to score")
    parser.add_argument("--torshq", type=Path, help="the program; without it only the runtime's files are made")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--runtime", choices=["onnxruntime", "openvino"], default="onnxruntime")
    parser.add_argument("--seconds", type=float, default=10, help="of timing, for each model")
    args = parser.parse_args()
    for name in args.models:
        folder = args.folder / name
        print(name, flush=True)
        if args.action != "make":
            files = [folder / "float.onnx", *sorted(folder.glob("*-*.onnx"))]
            (score if args.action == "score" else measure)(args, files, dict(np.load(folder / "test.npz")))
            continue
        prepare(name, folder, args.texts)
        if not any(folder.glob("runtime-*.onnx")):
            quantize_with_runtime(name, folder)
        if args.torshq:
            quantize_with_torshq(args.torshq, name, folder)


if __name__ == "__main__":
    main()
