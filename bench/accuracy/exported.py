"""The accuracy of exported models, for docs/figures.md. FOLDER holds what onnx_models.py and exported_cnn wrote."""

import argparse
import importlib.util
import json
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from numpy.typing import NDArray

Array = NDArray[Any]
RECIPES = Path(__file__).resolve().parents[2] / "examples/cli/recipes"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PHOTOGRAPHS = {
    "skimage": [
        "data/astronaut.png",
        "data/chelsea.png",
        "data/coffee.png",
        "data/motorcycle_left.png",
        "data/rocket.jpg",
    ],
    "sklearn": ["datasets/images/china.jpg", "datasets/images/flower.jpg"],
}


def batches(inputs: dict[str, Array], size: int) -> Iterator[dict[str, Array]]:
    for start in range(0, len(next(iter(inputs.values()))), size):
        yield {name: values[start : start + size] for name, values in inputs.items()}


def runtime_logits(model: Path, inputs: dict[str, Array], optimized: bool = False) -> Array:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(model, options)
    return np.concatenate([session.run(None, batch)[0] for batch in batches(inputs, 32)])


def quantize(args: argparse.Namespace, recipe: str) -> tuple[Path, dict[str, Any]]:
    """The one command."""
    stem = args.folder / args.model
    output = Path(f"{stem}-{recipe}.onnx")
    command = [args.torshq, "quantize", f"{stem}.onnx", "--data", f"{stem}-test.npz", "-o", output, "--json"]
    command += ["--calibration", f"{stem}-calibration.npz"]
    command += ["--recipe", RECIPES / f"{recipe}.json"]
    return output, json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def sentences(path: Path, count: int) -> dict[str, Any]:
    """Evenly spread over the file, and padded to the longest."""
    from transformers import AutoTokenizer

    rows = [line.rsplit("\t", 1) for line in path.read_text().splitlines()]
    rows = rows[:: max(len(rows) // count, 1)][:count]
    tokenizer = AutoTokenizer.from_pretrained(DISTILBERT)
    if len(tokenizer) < 30_000:
        raise SystemExit(f"the vocabulary of {DISTILBERT} could not be downloaded")
    tokens = tokenizer([text for text, _ in rows], padding=True, return_tensors="np")
    labels = np.array([int(label) for _, label in rows])
    return {"input_ids": tokens["input_ids"], "attention_mask": tokens["attention_mask"], "target": labels}


def distilbert(args: argparse.Namespace) -> None:
    test = sentences(args.sst2 / "sst2-dev.tsv", 872)
    np.savez(args.folder / "distilbert-test.npz", **test)
    np.savez(args.folder / "distilbert-calibration.npz", **sentences(args.sst2 / "sst2-train.tsv", 128))
    labels = test.pop("target")
    for recipe in args.recipes:
        output, result = quantize(args, recipe)
        theirs = np.mean(runtime_logits(output, test, optimized=True).argmax(1) == labels)
        print(f"{recipe}: {result['file_bytes'] / 1e6:.1f} MB, float {result['float_score']:.2%}, ", end="")
        print(f"torshq {result['score']:.2%}, the file in ONNX Runtime {theirs:.2%}", flush=True)


def crops(count: int, right: bool) -> Array:
    """Random squares from the left or the right half of each photograph, as ImageNet's models take them."""
    from PIL import Image

    photographs = []
    for package, names in PHOTOGRAPHS.items():
        spec = importlib.util.find_spec(package)
        if spec is None or spec.origin is None:
            raise SystemExit("the photographs come from scikit-image and scikit-learn; please install both")
        photographs += [Image.open(Path(spec.origin).parent / name).convert("RGB") for name in names]
    rng = np.random.default_rng(int(right))
    squares = []
    for index in range(count):
        photograph = photographs[index % len(photographs)]
        half = photograph.width // 2
        side = int(min(half, photograph.height) * rng.uniform(0.5, 1))
        left, top = int(rng.integers(half - side + 1)) + half * right, int(rng.integers(photograph.height - side + 1))
        squares.append(np.asarray(photograph.crop((left, top, left + side, top + side)).resize((224, 224))))
    normalized = (np.stack(squares) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return np.ascontiguousarray(normalized.transpose(0, 3, 1, 2), dtype=np.float32)


def snr_db(expected: Array, got: Array) -> float:
    return float(10 * np.log10(np.sum(expected.astype(np.float64) ** 2) / np.sum((expected - got) ** 2)))


def runtime_int8(model: Path, calibration: dict[str, Array]) -> Iterator[tuple[str, Path]]:
    """Per channel, with each of its calibrators; and with only the layers' inputs quantized, as in torshq."""
    from onnxruntime import quantization

    class Reader:
        def __init__(self) -> None:
            self.remaining = batches(calibration, 8)

        def get_next(self) -> Any:
            return next(self.remaining, None)

    layers = ["Conv", "Gemm"]
    inputs_only = {"op_types_to_quantize": layers, "extra_options": {"OpTypesToExcludeOutputQuantization": layers}}
    output = model.with_name(f"{model.stem}-runtime.onnx")
    for method in ("MinMax", "Percentile", "Entropy"):
        for scope, options in (("every op", {}), ("layer inputs", inputs_only)):
            quantization.quantize_static(
                model,
                output,
                Reader(),
                per_channel=True,
                activation_type=quantization.QuantType.QUInt8,
                calibrate_method=quantization.CalibrationMethod[method],
                **options,
            )
            yield f"{method}, {scope}", output


def resnet18(args: argparse.Namespace) -> None:
    calibration: dict[str, Any] = {"input": crops(56, right=False)}
    test: dict[str, Any] = {"input": crops(70, right=True)}
    np.savez(args.folder / "resnet18-calibration.npz", **calibration)
    np.savez(args.folder / "resnet18-test.npz", **test)
    model = args.folder / "resnet18.onnx"
    expected = runtime_logits(model, test, optimized=True)
    for recipe in args.recipes:
        if recipe == "onnxruntime":
            for name, output in runtime_int8(model, calibration):
                print(f"ONNX Runtime, {name}: {snr_db(expected, runtime_logits(output, test)):.2f} dB", flush=True)
            continue
        output, result = quantize(args, recipe)
        print(
            f"{recipe}: {result['file_bytes'] / 1e6:.1f} MB, torshq {-10 * np.log10(result['score']):.2f} dB, ", end=""
        )
        print(f"the file in ONNX Runtime {snr_db(expected, runtime_logits(output, test)):.2f} dB", flush=True)


def cnn(args: argparse.Namespace) -> None:
    test = np.load(args.folder / "cnn-test.npz")
    ours = test["logits"].argmax(1)
    for optimized in (False, True):
        theirs = runtime_logits(args.folder / "cnn-int8.onnx", {"images": test["images"]}, optimized).argmax(1)
        print(
            f"optimizations {'on' if optimized else 'off'}: the same class on {np.sum(ours == theirs)} of {len(ours)}"
        )
    print(f"accuracy in torshq: {np.mean(ours == test['target']):.2%}")


def main() -> None:
    measurements = {"distilbert": distilbert, "resnet18": resnet18, "cnn": cnn}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=measurements)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "recipes", nargs="*", default=["plain"], help="plain, onnxruntime, or one in examples/cli/recipes"
    )
    parser.add_argument("--torshq", default="build/torshq", help="the program")
    parser.add_argument("--sst2", type=Path, default=Path(), help="the folder of sst2-train.tsv and sst2-dev.tsv")
    args = parser.parse_args()
    measurements[args.model](args)


if __name__ == "__main__":
    main()
