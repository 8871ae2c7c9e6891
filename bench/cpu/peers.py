"""The peers' side. Each function makes the inputs, and every way that the peers have of doing the work."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from networks import INPUT_SHAPES, NETWORKS
from onnx import helper, numpy_helper
from onnxruntime import quantization
from torch import Tensor, nn
from torch.ao.quantization import HistogramObserver, get_default_qat_qconfig_mapping
from torch.ao.quantization.quantize_fx import prepare_qat_fx

Work = Callable[[], Any]


@dataclass
class Case:
    tensors: dict[str, Tensor]  # for torshq's side
    ways: dict[str, Work] = field(default_factory=dict)
    expected: Any = None  # the float result; without one, that of the first way's first call
    tolerance: float = 1e-4  # of the relative error, for every side


def weights_of(model: nn.Module) -> dict[str, Tensor]:
    return {f"model.{name}": value.clone().contiguous() for name, value in model.state_dict().items()}


def session_of(model: bytes, x: Tensor) -> Work:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    feed = {"x": x.numpy()}
    return lambda: session.run(None, feed)[0]


def session_of_nodes(nodes: list[onnx.NodeProto], constants: dict[str, Any], x: Tensor) -> Work:
    graph = helper.make_graph(
        nodes,
        "workload",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, list(x.shape))],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    return session_of(helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString(), x)


def tiny_add() -> Case:
    a, b = torch.randn(8), torch.randn(8)
    return Case({"a": a, "b": b}, {"PyTorch": partial(a.add, b)})


def float_matmul(m: int, k: int, n: int) -> Case:
    a, b = torch.randn(m, k), torch.randn(k, n)
    ways: dict[str, Work] = {
        "PyTorch": partial(torch.mm, a, b),
        "NumPy": partial(np.matmul, a.numpy(), b.numpy()),
        "ORT": session_of_nodes([helper.make_node("MatMul", ["x", "b"], ["y"])], {"b": b.numpy()}, a),
    }
    return Case({"a": a, "b": b}, ways)


def integer_matmul(m: int, k: int, n: int, tolerance: float = 0.03) -> Case:
    """From floats to floats, with static ranges, as torshq's layer is."""
    x, weight = torch.randn(m, k), torch.randn(n, k)
    x_scale = float(x.max() - x.min()) / 255
    x_zero = round(-float(x.min()) / x_scale)
    scales = weight.abs().amax(1) / 127
    codes = (weight / scales[:, None]).round().T.contiguous().numpy()
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "x_scale", "x_zero"], ["q"]),
        helper.make_node(
            "MatMulIntegerToFloat", ["q", "w", "x_scale", "scales", "x_zero", "zeros"], ["y"], domain="com.microsoft"
        ),
    ]
    common = {"x_scale": np.float32(x_scale), "x_zero": np.uint8(x_zero), "scales": scales.numpy()}
    signed = {"w": codes.astype(np.int8), "zeros": np.zeros(n, np.int8)}
    unsigned = {"w": (codes + 128).astype(np.uint8), "zeros": np.full(n, 128, np.uint8)}
    quantized = torch.quantize_per_channel(weight, scales, torch.zeros(n, dtype=torch.long), 0, torch.qint8)
    packed = torch.ops.quantized.linear_prepack(quantized, None)
    fbgemm = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32
    ways: dict[str, Work] = {
        "ORT u8s8": session_of_nodes(nodes, common | signed, x),
        "ORT u8u8": session_of_nodes(nodes, common | unsigned, x),
        "PyTorch fbgemm": partial(fbgemm, x, x_scale, x_zero, packed),
    }
    return Case({"x": x, "model.weight": weight}, ways, x @ weight.T, tolerance)


def int4_vector(k: int, n: int) -> Case:
    x, weight = torch.randn(1, k), torch.randn(n, k)
    blocks = weight.view(n, k // 32, 32)
    scales = blocks.abs().amax(2) / 7
    codes = ((blocks / scales[..., None]).round() + 8).to(torch.uint8)
    constants = {"w": (codes[..., ::2] | codes[..., 1::2] << 4).numpy(), "scales": scales.flatten().numpy()}

    def way(accuracy_level: int) -> Work:
        settings: dict[str, Any] = {"K": k, "N": n, "bits": 4, "block_size": 32, "accuracy_level": accuracy_level}
        node = helper.make_node("MatMulNBits", ["x", "w", "scales"], ["y"], domain="com.microsoft", **settings)
        return session_of_nodes([node], constants, x)

    ways = {"ORT int4, int8 compute": way(4), "ORT int4, f32 compute": way(1)}
    return Case({"x": x, "model.weight": weight}, ways, x @ weight.T, 0.2)


def fake_quantization() -> Case:
    x, upstream = torch.randn(1 << 22), torch.randn(1 << 22)
    leaf = x.clone().requires_grad_()

    def both_passes() -> Tensor:
        return torch.autograd.grad(torch.fake_quantize_per_tensor_affine(leaf, 0.02, 128, 0, 255), leaf, upstream)[0]

    return Case({"x": x, "upstream": upstream}, {"PyTorch": both_passes}, tolerance=0.01)


def histogram() -> Case:
    x = torch.randn(1 << 22)
    observer: Any = HistogramObserver()
    observer(x)
    scale = observer.calculate_qparams()[0][0]
    return Case({"x": x}, {"PyTorch": lambda: (observer(x), scale)[1]}, tolerance=0.25)


def batches(network: str, batch_size: int, count: int = 1) -> Case:
    samples = batch_size * count
    x = torch.rand(samples, *INPUT_SHAPES[network])
    return Case({"x": x, "labels": torch.randint(10, (samples,)), "batch_size": torch.tensor(batch_size)})


def training(network: str, batch_size: int, quantized: bool = False) -> Case:
    """The result is the first step's loss."""
    case = batches(network, batch_size)
    x, labels = case.tensors["x"], case.tensors["labels"]
    initial = NETWORKS[network]()
    case.tensors |= weights_of(initial)

    def way(memory_format: torch.memory_format) -> Work:
        model: Any = copy.deepcopy(initial)
        if quantized:
            model = prepare_qat_fx(model, get_default_qat_qconfig_mapping("x86"), (x,))
        model.to(memory_format=memory_format)
        images = x.contiguous(memory_format=memory_format)
        optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)

        def step() -> Tensor:
            optimizer.zero_grad()
            loss: Any = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            return torch.as_tensor(loss.detach())

        return step

    case.ways["PyTorch"] = way(torch.contiguous_format)
    if x.dim() == 4:
        case.ways["PyTorch, channels-last"] = way(torch.channels_last)
    case.tolerance = 0.02 if quantized else 1e-4
    return case


class OneBatch:
    def __init__(self, x: Tensor) -> None:
        self.feeds: Iterator[dict[str, Any]] = iter([{"x": x.numpy()}])

    def get_next(self) -> dict[str, Any] | None:
        return next(self.feeds, None)


def inference(network: str, batch_size: int, dynamic: bool = False) -> Case:
    x = torch.rand(batch_size, *INPUT_SHAPES[network])
    model = NETWORKS[network]().eval()
    with torch.no_grad():
        case = Case({"x": x} | weights_of(model), expected=model(x), tolerance=0.1)
    with tempfile.TemporaryDirectory() as folder:
        exported, result = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        torch.onnx.export(model, (x,), exported, input_names=["x"], opset_version=17, dynamo=False)
        for name, weights in (("u8s8", quantization.QuantType.QInt8), ("u8u8", quantization.QuantType.QUInt8)):
            if dynamic:
                quantization.quantize_dynamic(exported, result, per_channel=True, weight_type=weights)
            else:
                quantization.quantize_static(
                    exported,
                    result,
                    OneBatch(x),
                    per_channel=True,
                    activation_type=quantization.QuantType.QUInt8,
                    weight_type=weights,
                )
            case.ways[f"ORT {name}"] = session_of(result.read_bytes(), x)
    return case


def rounded(weight: Tensor, bits: int, per_channel: bool) -> Tensor:
    rows = weight.reshape(len(weight) if per_channel else 1, -1)
    if bits == 1:
        return torch.mul(torch.where(rows >= 0, 1, -1), rows.abs().mean(1, keepdim=True)).view(weight.shape)
    scales = rows.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
    return torch.mul((rows / scales).round(), scales).view(weight.shape)


def sweep() -> Case:
    """Each of the CNN's four layers at five weight schemes. PyTorch rounds the weights alone, and runs in float."""
    model: Any = NETWORKS["cnn"]().eval()
    x = torch.rand(1000, *INPUT_SHAPES["cnn"])
    with torch.no_grad():
        labels = model(x).argmax(1)
    case = Case({"x": x, "labels": labels} | weights_of(model), tolerance=0.2)
    model.to(memory_format=torch.channels_last)

    @torch.no_grad()
    def trials() -> Tensor:
        scores = []
        for layer in (model.first.conv, model.second.conv, model.fc1, model.fc2):
            original = layer.weight.clone()
            for bits, per_channel in ((8, False), (8, True), (4, False), (4, True), (1, True)):
                layer.weight.copy_(rounded(original, bits, per_channel))
                predicted = torch.cat([model(images).argmax(1) for images in torch.split(x, 125)])
                scores.append((predicted == labels).float().mean())
            layer.weight.copy_(original)
        return torch.stack(scores)

    case.ways["PyTorch"] = trials
    return case
