"""Writes small models from both of PyTorch's exporters, with ONNX Runtime's outputs, as cases in FOLDER.

Each is exported with dynamic axes at one size, and run at another.
"""

import logging
import sys
import warnings
from pathlib import Path

import onnxruntime
import torch
from node_cases import write_case
from onnxruntime import quantization
from torch import nn
from torch.nn import functional


class Convolutional(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), nn.ReLU6())
        self.blocks = nn.Sequential(
            nn.Sequential(nn.Conv2d(8, 8, (3, 5), padding="same", groups=8), nn.Hardswish()),
            nn.Sequential(nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect"), nn.SiLU()),
        )
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Hardsigmoid())
        self.up = nn.Sequential(nn.BatchNorm2d(8), nn.ConvTranspose2d(8, 4, 3, 2, 1, 1), nn.PReLU(4))
        self.head = nn.Linear(14, 5)

    def forward(self, x):
        x = self.stem(x)
        x = x + self.blocks(x) * self.gate(x)
        small = functional.max_pool2d(x, 3, 2, 1)
        parts = (
            functional.avg_pool2d(self.up(x), 2),
            functional.interpolate(small, size=x.shape[2:], mode="bilinear"),
            functional.avg_pool2d(functional.pixel_shuffle(functional.interpolate(x, scale_factor=2), 2), 4),
        )
        return self.head(torch.cat(parts, 1).square().mean((2, 3)))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 6)
        self.conv = nn.Conv1d(6, 6, 3, padding=2, dilation=2)
        self.lstm = nn.LSTM(6, 5, 2, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(10, 7, batch_first=True)
        self.head = nn.Linear(7, 3)

    def forward(self, tokens):
        x = self.conv(self.embed(tokens).transpose(1, 2)).transpose(1, 2)
        x, (_, cell) = self.lstm(x)
        x, last = self.gru(x)
        return self.head(x[:, -1] + last.squeeze(0)).log_softmax(-1), cell


class Elman(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.RNN(4, 6, nonlinearity="relu", batch_first=True)

    def forward(self, x):
        return self.rnn(x)[0]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(12)
        self.qkv = nn.Linear(12, 36)
        self.mlp = nn.Sequential(nn.Linear(12, 16), nn.GELU("tanh"), nn.Linear(16, 12, bias=False))

    def forward(self, x):
        batch, time, _ = x.shape
        query, key, value = self.qkv(self.norm(x)).view(batch, time, 3, 3, 4).permute(2, 0, 3, 1, 4).unbind(0)
        scores = torch.einsum("bhqd,bhkd->bhqk", query, key) / 2
        hidden = torch.ones(time, time, dtype=torch.bool).triu(1)
        mixed = scores.masked_fill(hidden, float("-inf")).softmax(-1) @ value
        mixed = mixed + functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + mixed.transpose(1, 2).reshape(batch, time, 12)
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 12)
        self.pos_embed = nn.Parameter(torch.randn(1, 16, 12))
        self.blocks = nn.ModuleList([Block()])
        self.head = nn.Linear(12, 20)

    def forward(self, tokens):
        x = self.embed(tokens) + self.pos_embed[:, : tokens.shape[1]]
        return self.head(functional.gelu(self.blocks[0](x)))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(8, 2, 12, activation="gelu", batch_first=True)

    def forward(self, x):
        return self.layer(x, src_key_padding_mask=x[..., 0] > 1.5)


class Windows(nn.Module):
    """Each sample is two windows of three tokens, with a mask for each window, as in Swin."""

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(8, 24)
        self.bias = nn.Parameter(torch.randn(1, 2, 3, 3))
        self.register_buffer("mask", (torch.rand(1, 2, 1, 3, 3) > 0.7) * -100.0)

    def forward(self, x):
        query, key, value = self.qkv(x.reshape(-1, 3, 8)).reshape(-1, 3, 3, 2, 4).permute(2, 0, 3, 1, 4).unbind(0)
        scores = (query * 0.5) @ key.transpose(-2, -1) + self.bias
        scores = (scores.view(-1, 2, 2, 3, 3) + self.mask).view(-1, 2, 3, 3)
        return (scores.softmax(-1) @ value).transpose(1, 2).reshape(-1, 6, 8)


def images(batch, size):
    return torch.randn(batch, 3, size + 8, size + 12)


def tokens(batch, size):
    return torch.randint(20, (batch, size))


def features(width):
    return lambda batch, size: torch.randn(batch, size, width)


# The model, its input, the axes besides the batch that may vary, and layers that it must be found to have.
MODELS = [
    (Convolutional, images, {}, "stem.0 blocks.0.0 blocks.1.1 gate.1 head"),
    (Recurrent, tokens, {}, "embed conv gru:weight_hh head"),
    (Elman, features(4), {}, ""),
    (Transformer, tokens, {1: "time"}, "embed blocks.0.qkv blocks.0.mlp.0 blocks.0.mlp.2 head"),
    (Encoder, features(8), {}, "layer.linear1 layer.linear2 layer.self_attn.out_proj"),
    (Windows, features(8), {}, "qkv"),
]
EXPORTERS = {"script14": (False, 14), "script": (False, None), "dynamo": (True, None)}


def record(folder, x, layers, tolerance):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    outputs = onnxruntime.InferenceSession(folder / "model.onnx", options).run(None, {"x": x.numpy()})
    write_case(folder, None, [x.numpy()], outputs, 0, tolerance * max(abs(output).max() for output in outputs))
    (folder / "layers").write_text(layers)


def export(folder, kind, make_input, more_axes, dynamo, opset):
    model = kind().eval()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(torch.rand_like(tensor) / 10)
    axes = {0: "batch", **more_axes}
    dynamic = {"dynamic_shapes": (axes,), "verbose": False} if dynamo else {"dynamic_axes": {"x": axes}}
    folder.mkdir(parents=True, exist_ok=True)
    example = (make_input(2, 6),)
    torch.onnx.export(
        model, example, folder / "model.onnx", input_names=["x"], dynamo=dynamo, opset_version=opset, **dynamic
    )


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, x):
        self.batches = iter([{"x": x.numpy()}])

    def get_next(self):
        return next(self.batches, None)


def quantized(root, source, name, x, **options):
    """A rounding that falls the other way moves an output by a step of its grid, so the tolerance is a few of those."""
    (root / name).mkdir(exist_ok=True)
    quantization.quantize_static(root / source / "model.onnx", root / name / "model.onnx", Calibration(x), **options)
    record(root / name, x, "", 0.02)


def main():
    root = Path(sys.argv[1])
    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    onnxruntime.set_default_logger_severity(3)
    for kind, make_input, more_axes, layers in MODELS:
        for exporter, (dynamo, opset) in EXPORTERS.items():
            folder = root / f"{kind.__name__.lower()}_{exporter}"
            export(folder, kind, make_input, more_axes, dynamo, opset)
            record(folder, make_input(3, 9 if more_axes else 6), layers, 1e-5)
    unsigned = {"activation_type": quantization.QuantType.QUInt8, "weight_type": quantization.QuantType.QUInt8}
    quantized(root, "convolutional_script", "convolutional_int8", images(3, 6), per_channel=True)
    quantized(root, "convolutional_script", "convolutional_uint8", images(3, 6), **unsigned)
    quantized(root, "encoder_script", "encoder_int8", torch.randn(3, 6, 8), op_types_to_quantize=["MatMul", "Gemm"])


if __name__ == "__main__":
    main()
