"""`torshq quantize` with no recipe, beside plain int8, on three transformers with outliers, for docs/figures.md.

Each model is exported once into FOLDER/NAME, with its data. Whisper's speech needs espeak-ng.
"""

import argparse
import importlib.util
import io
import json
import resource
import subprocess
import wave
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]
PLAIN_INT8 = Path(__file__).resolve().parents[2] / "examples/cli/recipes/plain.json"
SIDES = ("calibration", "test")
HUB_NAMES = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "whisper": "openai/whisper-tiny",
    "vit": "google/vit-base-patch16-224",
}
SAMPLES = {"minilm": (128, 128), "whisper": (8, 8), "vit": (32, 24)}
VOICES = (("en-us", "en-gb+f3", "en-gb-scotland+m3", "en-us+f2"), ("en-gb+m2", "en-us+f4", "en-029", "en-gb-x-rp+f1"))
PHOTOGRAPHS = (
    (
        "skimage/data/astronaut.png",
        "skimage/data/coffee.png",
        "skimage/data/rocket.jpg",
        "sklearn/datasets/images/flower.jpg",
    ),
    (
        "skimage/data/chelsea.png",
        "skimage/data/motorcycle_left.png",
        "skimage/data/camera.png",
        "sklearn/datasets/images/china.jpg",
    ),
)


def lines_of(path: Path, count: int) -> list[str]:
    """Evenly spread over the file, less any label after a tab."""
    lines = [line.split("\t")[0].strip() for line in path.read_text().splitlines()]
    lines = [line for line in lines if len(line.split()) > 3]
    return lines[:: max(len(lines) // count, 1)][:count]


def sentences(text: Path, count: int, _side: int) -> Arrays:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(HUB_NAMES["minilm"])
    tokens = tokenizer(lines_of(text, count), padding=True, truncation=True, max_length=64, return_tensors="np")
    return {name: tokens[name].astype(np.int64) for name in ("input_ids", "attention_mask")}


def speech(text: Path, count: int, side: int) -> Arrays:
    """Clips of one to four lines, which the front end pads or cuts to 30 seconds."""
    from scipy.signal import resample_poly
    from transformers import AutoFeatureExtractor

    lines, clips = lines_of(text, 4 * count), []
    for index in range(count):
        words = " ".join(lines[4 * index : 4 * index + 1 + index % 4])
        command = ["espeak-ng", "--stdout", "--stdin", "-v", VOICES[side][index // 2 % 4]]
        spoken = subprocess.run(command, input=words.encode(), check=True, stdout=subprocess.PIPE).stdout
        with wave.open(io.BytesIO(spoken)) as sound:
            samples = np.frombuffer(sound.readframes(30 * sound.getframerate()), np.int16) / 32768
            clips.append(resample_poly(samples, 16000, sound.getframerate()))
    front_end = AutoFeatureExtractor.from_pretrained(HUB_NAMES["whisper"])
    return {"input_features": front_end(clips, sampling_rate=16000, return_tensors="np")["input_features"]}


def crops(_text: Path, count: int, side: int) -> Arrays:
    from PIL import Image

    photographs = []
    for name in PHOTOGRAPHS[side]:
        package, path = name.split("/", 1)
        spec = importlib.util.find_spec(package)
        if spec is None or spec.origin is None:
            raise SystemExit("the photographs come from scikit-image and scikit-learn; please install both")
        photographs.append(Image.open(Path(spec.origin).parent / path).convert("RGB"))
    rng, squares = np.random.default_rng(side), []
    for index in range(count):
        photograph = photographs[index % len(photographs)]
        size = int(min(photograph.size) * rng.uniform(0.5, 1))
        left, top = (int(rng.integers(extent - size + 1)) for extent in photograph.size)
        squares.append(np.asarray(photograph.crop((left, top, left + size, top + size)).resize((224, 224))))
    return {"pixel_values": np.ascontiguousarray(np.stack(squares).transpose(0, 3, 1, 2) / 127.5 - 1, np.float32)}


def export(name: str, example: Arrays, path: Path) -> None:
    import torch
    from transformers import AutoModel, AutoModelForImageClassification

    loader = AutoModelForImageClassification if name == "vit" else AutoModel
    pretrained = loader.from_pretrained(HUB_NAMES[name], attn_implementation="eager")

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = pretrained.encoder if name == "whisper" else pretrained

        def forward(self, *inputs: torch.Tensor) -> Any:
            return self.model(**dict(zip(example, inputs, strict=True)))[0]

    output = "logits" if name == "vit" else "last_hidden_state"
    axes = {0: "batch", 1: "sequence"} if name == "minilm" else {0: "batch"}
    torch.onnx.export(
        FirstOutput().eval(),
        tuple(torch.from_numpy(values[:2]) for values in example.values()),
        path,
        input_names=list(example),
        output_names=[output],
        dynamic_axes=dict.fromkeys([*example, output], axes),
        opset_version=17,
        dynamo=False,
    )


def prepare(name: str, folder: Path, texts: list[Path]) -> None:
    if (folder / "float.onnx").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    make = {"minilm": sentences, "whisper": speech, "vit": crops}[name]
    for side, file in enumerate(SIDES):
        data = make(texts[side], SAMPLES[name][side], side)
        np.savez(folder / f"{file}.npz", allow_pickle=False, **data)
    export(name, data, folder / "float.onnx")


def quantize(args: argparse.Namespace, folder: Path, output: str, *options: str | Path) -> tuple[dict[str, Any], float]:
    """The command's result, and its CPU seconds."""
    command = [args.torshq, "quantize", folder / "float.onnx", "-o", folder / f"{output}.{args.format}", *options]
    command += ["--calibration", folder / "calibration.npz", "--data", folder / "test.npz", "--threads", "1"]
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run([*command, "--json", "--quiet"], check=True, stdout=subprocess.PIPE)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return json.loads(done.stdout), after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def compare(args: argparse.Namespace, name: str, folder: Path) -> None:
    plain, plain_seconds = quantize(args, folder, "plain", "--recipe", PLAIN_INT8)
    chosen, seconds = quantize(args, folder, "chosen", "--save-recipe", folder / "chosen.json")
    float_bytes = (folder / "float.onnx").stat().st_size
    for label, result, spent in (("plain int8", plain, plain_seconds), ("no recipe", chosen, seconds)):
        size = result["file_bytes"]
        print(f"{name}, {label}: {-10 * np.log10(result['score']):.1f} dB, {size / 1e6:.1f} MB, ", end="")
        print(f"{float_bytes / size:.2f}x smaller, {spent:.1f} CPU seconds ({spent / plain_seconds:.2f}x)", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("texts", type=Path, nargs=2, metavar="TEXT", help="English lines: to calibrate, and to score")
    parser.add_argument("--torshq", type=Path, help="the program; without it the models are only exported")
    parser.add_argument("--models", nargs="+", choices=list(HUB_NAMES), default=list(HUB_NAMES))
    parser.add_argument("--format", choices=["safetensors", "onnx"], default="safetensors")
    args = parser.parse_args()
    for name in args.models:
        prepare(name, args.folder / name, args.texts)
        if args.torshq:
            compare(args, name, args.folder / name)


if __name__ == "__main__":
    main()
