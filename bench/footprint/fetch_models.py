"""Puts minilm.onnx and resnet18.onnx in a folder, from Hugging Face, unless they are there: fetch_models.py FOLDER."""

import argparse
import os
import urllib.request
from pathlib import Path
from typing import Any

import onnx
from onnx import helper, numpy_helper
from safetensors.numpy import load_file

HUB = os.environ.get("HF_ENDPOINT", "https://huggingface.co")


def fetch(model: str, file: str, path: Path) -> Path:
    if not path.exists():
        partial, _ = urllib.request.urlretrieve(f"{HUB}/{model}/resolve/main/{file}", f"{path}.part")
        Path(partial).rename(path)
    return path


def resnet18(checkpoint: Path) -> onnx.ModelProto:
    """The graph around timm's weights, which spares installing timm and its dependencies."""
    weights = {name: array for name, array in load_file(checkpoint).items() if "num_batches" not in name}
    nodes: list[onnx.NodeProto] = []

    def add(op: str, *inputs: str, **attributes: Any) -> str:
        output = f"{op}_{len(nodes)}"
        nodes.append(helper.make_node(op, inputs, [output], **attributes))
        return output

    def normed_conv(x: str, conv: str, norm: str, stride: int) -> str:
        padding = weights[f"{conv}.weight"].shape[-1] // 2
        y = add("Conv", x, f"{conv}.weight", strides=[stride] * 2, pads=[padding] * 4)
        parts = ("weight", "bias", "running_mean", "running_var")
        return add("BatchNormalization", y, *(f"{norm}.{part}" for part in parts))

    x = add("Relu", normed_conv("input", "conv1", "bn1", 2))
    x = add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
        halves = f"{block}.downsample.0.weight" in weights
        y = add("Relu", normed_conv(x, f"{block}.conv1", f"{block}.bn1", 2 if halves else 1))
        y = normed_conv(y, f"{block}.conv2", f"{block}.bn2", 1)
        shortcut = normed_conv(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if halves else x
        x = add("Relu", add("Add", y, shortcut))
    x = add("Flatten", add("GlobalAveragePool", x))
    nodes.append(helper.make_node("Gemm", [x, "fc.weight", "fc.bias"], ["logits"], transB=1))
    graph = helper.make_graph(
        nodes,
        "resnet18",
        [helper.make_tensor_value_info("input", onnx.TensorProto.FLOAT, ["batch", 3, "height", "width"])],
        [helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["batch", 1000])],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    fetch("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx", folder / "minilm.onnx")
    if not (folder / "resnet18.onnx").exists():
        checkpoint = fetch("timm/resnet18.a1_in1k", "model.safetensors", folder / "resnet18.safetensors")
        onnx.save(resnet18(checkpoint), folder / "resnet18.onnx")


if __name__ == "__main__":
    main()
