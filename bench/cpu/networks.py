"""The networks of ../networks.hpp, in PyTorch."""

from __future__ import annotations

from collections import OrderedDict

import torch
from torch import Tensor, nn


def named(**children: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(children))


def conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1, bias: bool = False) -> nn.Module:
    return named(conv=nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=bias), norm=nn.BatchNorm2d(outputs))


def mlp() -> nn.Module:
    return named(
        fc1=nn.Linear(784, 256), relu1=nn.ReLU(), fc2=nn.Linear(256, 128), relu2=nn.ReLU(), fc3=nn.Linear(128, 10)
    )


def cnn() -> nn.Module:
    return named(
        first=conv_norm(1, 32, 3, bias=True),
        relu1=nn.ReLU(inplace=True),
        pool1=nn.MaxPool2d(2),
        second=conv_norm(32, 64, 3, bias=True),
        relu2=nn.ReLU(inplace=True),
        pool2=nn.MaxPool2d(2),
        flatten=nn.Flatten(),
        fc1=nn.Linear(3136, 128),
        relu3=nn.ReLU(inplace=True),
        fc2=nn.Linear(128, 10),
    )


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first = conv_norm(inputs, outputs, 3, outputs // inputs)
        self.second = conv_norm(outputs, outputs, 3)
        self.shortcut = nn.Identity() if inputs == outputs else conv_norm(inputs, outputs, 1, 2)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.second(torch.relu(self.first(x))) + self.shortcut(x))


def resnet18() -> nn.Module:
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    return named(
        stem=conv_norm(3, 64, 7, 2),
        relu=nn.ReLU(),
        pool=nn.MaxPool2d(3, 2, 1),
        **{f"block{block}": Residual(widths[block], widths[block + 1]) for block in range(8)},
        average=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        fc=nn.Linear(512, 1000),
    )


class EncoderBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(768, 768) for _ in range(4))
        self.norm1, self.norm2 = nn.LayerNorm(768), nn.LayerNorm(768)
        self.up, self.down = nn.Linear(768, 3072), nn.Linear(3072, 768)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (
            projection(x).view(1, -1, 12, 64).transpose(1, 2) for projection in (self.query, self.key, self.value)
        )
        mixed = torch.softmax(query @ key.transpose(2, 3) * 0.125, -1) @ value
        attended = self.norm1(self.out(mixed.transpose(1, 2).reshape(1, -1, 768)) + x)
        result: Tensor = self.norm2(self.down(nn.functional.gelu(self.up(attended))) + attended)
        return result


def distilbert() -> nn.Module:
    return nn.Sequential(*(EncoderBlock() for _ in range(6)))


NETWORKS = {"mlp": mlp, "cnn": cnn, "resnet18": resnet18, "distilbert": distilbert}
INPUT_SHAPES = {"mlp": (784,), "cnn": (1, 28, 28), "resnet18": (3, 224, 224), "distilbert": (128, 768), "tower": (256,)}
