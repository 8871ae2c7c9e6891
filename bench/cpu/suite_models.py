"""The suite's models as ONNX files, with calibration data, and each side's int8 forms of them."""

from __future__ import annotations

import importlib.util
import json
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

Inputs = dict[str, npt.NDArray[Any]]
CLASSIFIERS = {
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "mobilenetv2": "mobilenetv2_100",
    "mobilenetv3": "mobilenetv3_large_100.ra_in1k",
    "vit": "vit_small_patch16_224",
}
UNTRAINED = {"mobilenetv2", "vit"}
ENCODERS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert": "distilbert/distilbert-base-uncased",
    "whisper": "openai/whisper-tiny",
}
MODELS = [*list(CLASSIFIERS)[:4], "detector", "unet", "minilm", "distilbert", "vit", "whisper", "silero"]
PRODUCTS = ["777x513x1030", "37x2000x900"]  # one float layer each, of rows x depth x columns
TRANSFORMERS = {*ENCODERS, "vit"}
CALIBRATION_SAMPLES = 4


def inputs_for(name: str, batch: int, seed: int) -> Inputs:
    """No kernel's time depends on the values, so they are noise."""
    rng = np.random.default_rng(seed)

    def noise(*shape: int) -> npt.NDArray[np.float32]:
        return rng.standard_normal(shape, np.float32)

    if name in ("minilm", "distilbert"):
        tokens = rng.integers(1000, 20000, (batch, 64 if name == "minilm" else 128))
        return {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}
    if name in PRODUCTS:
        rows, depth, _ = map(int, name.split("x"))
        return {"input": noise(batch * rows, depth)}
    if name == "whisper":
        return {"input_features": 0.4 * noise(batch, 80, 3000)}
    if name == "silero":
        return {"input": 0.1 * noise(batch, 576), "state": 0.1 * noise(2, batch, 128), "sr": np.array(16000)}
    side = {"detector": 320, "unet": 128}.get(name, 224)
    return {"input": noise(batch, 3, side, side)}


def calibration_batches(name: str) -> Iterator[Inputs]:
    return (inputs_for(name, 1, seed) for seed in range(1, CALIBRATION_SAMPLES + 1))


def export(name: str, file: Path) -> None:
    if name == "silero":
        package = importlib.util.find_spec("silero_vad")
        if package is None or package.origin is None:
            raise SystemExit("pip install silero-vad")
        shutil.copy(Path(package.origin).parent / "data/silero_vad_16k_op15.onnx", file)
        return
    import dense_networks
    import timm
    import torch
    from transformers import AutoModel

    torch.manual_seed(0)
    example = {key: torch.from_numpy(values) for key, values in inputs_for(name, 2, 0).items()}

    class Encoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            pretrained = AutoModel.from_pretrained(ENCODERS[name], attn_implementation="eager")
            self.model = pretrained.encoder if name == "whisper" else pretrained

        def forward(self, *inputs: torch.Tensor) -> Any:
            return self.model(**dict(zip(example, inputs, strict=True)))[0]

    model: torch.nn.Module
    if name in ENCODERS:
        model = Encoder()
    elif name in PRODUCTS:
        _, depth, columns = map(int, name.split("x"))
        model = torch.nn.Linear(depth, columns, bias=False)
    elif name in CLASSIFIERS:
        model = timm.create_model(CLASSIFIERS[name], pretrained=name not in UNTRAINED)
    else:
        model = dense_networks.Detector() if name == "detector" else dense_networks.UNet()
    if name in (*UNTRAINED, "detector", "unet"):  # statistics that fit the weights, so that no value vanishes
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
        with torch.no_grad():
            model.train()(*example.values())
    axes = {0: "batch", 1: "sequence"} if "input_ids" in example else {0: "batch"}
    torch.onnx.export(
        model.eval(),
        tuple(example.values()),
        file,
        input_names=list(example),
        output_names=["output"],
        dynamic_axes=dict.fromkeys([*example, "output"], axes),
        opset_version=17,
        dynamo=False,
    )


def quantize_for_onnxruntime(name: str, folder: Path, narrow: bool) -> None:
    """With `narrow`, the weights have 7 bits: without VNNI, sums of 8-bit ones saturate."""
    from onnxruntime import quantization

    class Reader:
        def __init__(self) -> None:
            self.remaining = calibration_batches(name)

        def get_next(self) -> Inputs | None:
            return next(self.remaining, None)

    source = folder / "preprocessed.tmp"
    quantization.quant_pre_process(folder / "float.onnx", source, skip_symbolic_shape=True)
    shared = {"per_channel": True, "reduce_range": narrow}
    suffix = "-narrow" * narrow
    if name in TRANSFORMERS or name == "silero":
        quantization.quantize_dynamic(source, folder / f"ort-dynamic{suffix}.onnx", ["MatMul", "Gemm"], **shared)
    quantization.quantize_static(
        source,
        folder / f"ort-static{suffix}.onnx",
        Reader(),
        activation_type=quantization.QuantType.QUInt8,
        op_types_to_quantize=["MatMul", "Gemm", "Conv"] if name in TRANSFORMERS or name == "silero" else None,
        **shared,
    )
    source.unlink()


def quantize_for_openvino(name: str, folder: Path, narrow: bool) -> None:
    import nncf
    import openvino

    quantized = nncf.quantize(
        openvino.Core().read_model(folder / "float.onnx"),
        nncf.Dataset(list(calibration_batches(name))),
        subset_size=CALIBRATION_SAMPLES,
        model_type=nncf.ModelType.TRANSFORMER if name in TRANSFORMERS else None,
        advanced_parameters=nncf.AdvancedQuantizationParameters(
            overflow_fix=nncf.OverflowFix.ENABLE if narrow else nncf.OverflowFix.DISABLE, disable_bias_correction=True
        ),
    )
    openvino.save_model(quantized, folder / f"nncf{'-narrow' * narrow}.xml", compress_to_fp16=False)


def quantize_for_torshq(name: str, folder: Path, program: Path) -> None:
    recipes: dict[str, Any] = {"static": {}, "bytes": {"byte_activations": True}}
    if name == "silero":
        recipes = {"static": {}}
    elif name in TRANSFORMERS:
        recipes = {
            "static": {"attention": {"*": {}}},
            "dynamic": {"others": {"dynamic": True}, "attention": {"*": {}}},
        }
    data = folder / "calibration.npz"
    np.savez(data, allow_pickle=False, **inputs_for(name, CALIBRATION_SAMPLES, 1))
    for label, recipe in recipes.items():
        (folder / "recipe.json").write_text(json.dumps(recipe))
        output = folder / f"torshq-{label}.safetensors"
        command: list[str | Path] = [program, "quantize", folder / "float.onnx", "-o", output, "--quiet"]
        subprocess.run(
            [*command, "--data", data, "--recipe", folder / "recipe.json"], check=True, stdout=subprocess.DEVNULL
        )


def prepare(name: str, folder: Path, program: Path, narrow: bool) -> None:
    """Makes the files that are missing."""
    folder.mkdir(parents=True, exist_ok=True)
    suffix = "-narrow" * narrow
    if not (folder / "float.onnx").exists():
        export(name, folder / "float.onnx")
    if name in PRODUCTS:
        return
    if not (folder / f"ort-static{suffix}.onnx").exists():
        quantize_for_onnxruntime(name, folder, narrow)
    if not (folder / f"nncf{suffix}.xml").exists():
        quantize_for_openvino(name, folder, narrow)
    if not (folder / "torshq-static.safetensors").exists():
        quantize_for_torshq(name, folder, program)
