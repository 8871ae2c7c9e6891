"""Compares torshq with ONNX Runtime on published files: onnx_published.py FOLDER ONNX_CASES [NAME...].

FOLDER keeps the models that are made here. ONNX_CASES is the program of that name, a target of the test build.
"""

import importlib.util
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download

Arrays = dict[str, Any]
MINILM = "Xenova/all-MiniLM-L6-v2"


def published(repository: str, file: str) -> Callable[[Path], Path]:
    return lambda _: Path(hf_hub_download(repository, file))


def optimized(path: Path) -> Path:
    from onnxruntime.transformers.optimizer import optimize_model

    model = optimize_model(hf_hub_download(MINILM, "onnx/model.onnx"), "bert", 12, 384, opt_level=0)
    model.save_model_to_file(str(path))
    return path


def four_bits(path: Path) -> Path:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(optimized(path)), block_size=32, is_symmetric=True)
    quantizer.process()
    onnx.save(quantizer.model.model, path)
    return path


def silero(_: Path) -> Path:
    package = importlib.util.find_spec("silero_vad")
    if package is None or package.origin is None:
        sys.exit("pip install silero-vad")
    return Path(package.origin).parent / "data" / "silero_vad.onnx"


def detector(path: Path) -> Path:
    """torchvision's Faster R-CNN with random weights, and batch-norm statistics that fit them."""
    import torch
    import torchvision

    torch.manual_seed(0)
    model = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(
        weights_backbone=None, num_classes=5, box_detections_per_img=20, rpn_post_nms_top_n_test=50
    )
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model.backbone.train()(torch.randn(2, 3, 320, 320))
    torch.onnx.export(model.eval(), ([torch.rand(3, 240, 320)],), path, input_names=["image"], dynamo=False)
    return path


def kokoro(path: Path, inputs: Arrays) -> Path:
    """Cut in two at its STFT, whose result is a further output. What follows it gets ONNX Runtime's.

    The model takes the phase of bins that hold only rounding noise, so whole it has no one right waveform: that
    runtime's own differ wholly with and without its optimizations.
    """
    model = onnx.load(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))
    stft = next(node for node in model.graph.node if node.op_type == "STFT")
    model.graph.output.append(onnx.helper.make_tensor_value_info(stft.output[0], onnx.TensorProto.FLOAT, None))
    spectrum = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)[1]
    model.graph.initializer.append(onnx.numpy_helper.from_array(spectrum, stft.output[0]))
    model.graph.output[1].name = stft.output[0] = "spectrum"
    onnx.save(model, path)
    return path


def write_case(folder: Path, model: Path, inputs: Arrays, tolerance: float) -> None:
    folder.mkdir()
    (folder / "model.onnx").symlink_to(model.resolve())
    session = onnxruntime.InferenceSession(model)
    outputs = session.run(None, inputs)
    for kind, arrays in (("input", [inputs[port.name] for port in session.get_inputs()]), ("output", outputs)):
        for position, array in enumerate(arrays):
            (folder / f"{kind}_{position}.pb").write_bytes(onnx.numpy_helper.from_array(array).SerializeToString())
    largest = max(np.abs(output).max() for output in outputs)
    (folder / "tolerance").write_text(f"0 {tolerance * largest}\n")


def main() -> int:
    random = np.random.default_rng(0)

    def normal(scale: float, *shape: int) -> Any:
        return scale * random.standard_normal(shape, dtype=np.float32)

    mask = (np.arange(24) < np.array([[24], [9]])).astype(np.int64)
    tokens = {
        "input_ids": random.integers(1000, 30000, (2, 24)) * mask,
        "attention_mask": mask,
        "token_type_ids": 0 * mask,
    }
    phonemes = {
        "input": random.integers(14, 60, (1, 20)),
        "input_lengths": np.array([20]),
        "scales": np.array([0, 1, 0], np.float32),
    }
    speech = {
        "input_ids": np.array([[0, 50, 83, 54, 156, 57, 135, 0]]),
        "style": normal(0.1, 1, 256),
        "speed": np.ones(1, np.float32),
    }
    sound = {"input": normal(0.2, 2, 576), "state": normal(0.1, 2, 2, 128), "sr": np.array(16000)}
    # Each with the error that it may have, as a share of its largest output.
    cases: dict[str, tuple[Callable[[Path], Path], Arrays, float]] = {
        "minilm": (published(MINILM, "onnx/model.onnx"), tokens, 1e-4),
        "minilm_int8": (published(MINILM, "onnx/model_quantized.onnx"), tokens, 1e-4),
        "minilm_optimized": (optimized, tokens, 1e-4),
        "minilm_4bit": (four_bits, tokens, 1e-4),
        "piper": (
            published("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
            phonemes,
            1e-3,
        ),
        "kokoro": (lambda path: kokoro(path, speech), speech, 1e-3),
        "silero": (silero, sound, 1e-4),
        "detector": (detector, {"image": random.random((3, 240, 320), dtype=np.float32)}, 1e-4),
    }
    names = sys.argv[3:] or list(cases)
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            make, inputs, tolerance = cases[name]
            path = Path(sys.argv[1]) / f"{name}.onnx"
            write_case(Path(folder) / name, path if path.exists() else make(path), inputs, tolerance)
        return subprocess.run([sys.argv[2], folder, str(len(names))], check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
