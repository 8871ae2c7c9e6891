"""Compares torshq with ONNX Runtime on the models of onnx_models.py: onnx_match.py FOLDER ONNX_CASES.

ONNX_CASES is the program of that name, a target of the test build. The sizes here are not those of the export.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

TOLERANCE = 1e-4  # of the largest output


def write_case(folder: Path, model: Path, inputs: dict[str, Any], layers: str) -> None:
    folder.mkdir()
    for file in model.parent.glob(model.name + "*"):  # with any external data
        (folder / ("model.onnx" if file == model else file.name)).symlink_to(file.resolve())
    logits = onnxruntime.InferenceSession(model).run(None, inputs)[0]
    for kind, arrays in (("input", list(inputs.values())), ("output", [logits])):
        for position, array in enumerate(arrays):
            (folder / f"{kind}_{position}.pb").write_bytes(onnx.numpy_helper.from_array(array).SerializeToString())
    (folder / "tolerance").write_text(f"0 {TOLERANCE * np.abs(logits).max()}\n")
    (folder / "layers").write_text(layers)


def main() -> int:
    random = np.random.default_rng(0)
    images = {"input": random.standard_normal((3, 3, 224, 224), dtype=np.float32)}
    mask = (np.arange(40) < np.array([[40], [23], [7]])).astype(np.int64)
    tokens = {"input_ids": random.integers(1000, 30000, (3, 40)) * mask, "attention_mask": mask}
    cases: list[tuple[str, dict[str, Any], str]] = [
        ("resnet18", images, "conv1 layer1.0.conv1 layer2.0.downsample.0 fc"),
        ("mobilenet", images, "conv_stem blocks.1.0.conv_dw classifier"),
        ("distilbert", tokens, "distilbert.embeddings.word_embeddings distilbert.transformer.layer.0.attention.q_lin"),
    ]
    with tempfile.TemporaryDirectory() as folder:
        for name, inputs, layers in cases:
            write_case(Path(folder) / name, Path(sys.argv[1]) / f"{name}.onnx", inputs, layers)
        return subprocess.run([sys.argv[2], folder, str(len(cases))], check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
