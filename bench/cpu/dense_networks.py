"""Two networks whose outputs are images: a detector in the style of YOLO's nano sizes, and a U-Net."""

from __future__ import annotations

import torch
from torch import Tensor, nn


def unit(inputs: int, outputs: int, kernel: int, stride: int = 1, activation: type[nn.Module] = nn.SiLU) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


class SplitStage(nn.Module):
    """Half of the channels pass through a chain of blocks, and every block's result is kept."""

    def __init__(self, inputs: int, outputs: int, depth: int, residual: bool) -> None:
        super().__init__()
        half = outputs // 2
        self.enter, self.leave = unit(inputs, outputs, 1), unit((2 + depth) * half, outputs, 1)
        self.blocks = nn.ModuleList(nn.Sequential(unit(half, half, 3), unit(half, half, 3)) for _ in range(depth))
        self.residual = residual

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.enter(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]) if self.residual else block(parts[-1]))
        result: Tensor = self.leave(torch.cat(parts, 1))
        return result


class Pyramid(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.enter, self.leave = unit(channels, channels // 2, 1), unit(2 * channels, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        parts = [self.enter(x)]
        for _ in range(3):
            parts.append(nn.functional.max_pool2d(parts[-1], 5, 1, 2))
        result: Tensor = self.leave(torch.cat(parts, 1))
        return result


class Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(
            unit(3, 16, 3, 2),
            unit(16, 32, 3, 2),
            SplitStage(32, 32, 1, True),
            unit(32, 64, 3, 2),
            SplitStage(64, 64, 2, True),
        )
        self.middle = nn.Sequential(unit(64, 128, 3, 2), SplitStage(128, 128, 2, True))
        self.coarse = nn.Sequential(unit(128, 256, 3, 2), SplitStage(256, 256, 1, True), Pyramid(256))
        self.mix = nn.ModuleList(
            SplitStage(*widths, 1, False) for widths in ((384, 128), (192, 64), (192, 128), (384, 256))
        )
        self.down = nn.ModuleList(unit(width, width, 3, 2) for width in (64, 128))
        self.heads = nn.ModuleList(
            nn.Sequential(unit(width, outputs, 3), unit(outputs, outputs, 3), nn.Conv2d(outputs, outputs, 1))
            for width in (64, 128, 256)
            for outputs in (64, 80)
        )

    def forward(self, x: Tensor) -> Tensor:
        def doubled(features: Tensor) -> Tensor:
            return nn.functional.interpolate(features, scale_factor=2.0)

        fine = self.fine(x)
        middle = self.middle(fine)
        coarse = self.coarse(middle)
        middle = self.mix[0](torch.cat([doubled(coarse), middle], 1))
        fine = self.mix[1](torch.cat([doubled(middle), fine], 1))
        middle = self.mix[2](torch.cat([self.down[0](fine), middle], 1))
        coarse = self.mix[3](torch.cat([self.down[1](middle), coarse], 1))
        levels = (fine, middle, coarse)
        boxes, classes = (
            torch.cat([self.heads[2 * index + part](level).flatten(2) for index, level in enumerate(levels)], 2)
            for part in (0, 1)
        )
        return torch.cat([boxes, classes.sigmoid()], 1)


class UNet(nn.Module):
    """It grows by transposed convolutions and by bilinear resizing, in turn."""

    def __init__(self) -> None:
        super().__init__()

        def pair(inputs: int, outputs: int) -> nn.Module:
            return nn.Sequential(unit(inputs, outputs, 3, 1, nn.ReLU), unit(outputs, outputs, 3, 1, nn.ReLU))

        widths = (32, 64, 128, 256)
        self.down = nn.ModuleList(pair(*sizes) for sizes in zip((3, *widths), widths, strict=False))
        self.grow = nn.ModuleList(
            nn.Sequential(nn.Upsample(scale_factor=2.0, mode="bilinear"), nn.Conv2d(2 * width, width, 1))
            if width == 64
            else nn.ConvTranspose2d(2 * width, width, 2, 2)
            for width in widths[-2::-1]
        )
        self.up = nn.ModuleList(pair(2 * width, width) for width in widths[-2::-1])
        self.classes = nn.Conv2d(widths[0], 4, 1)

    def forward(self, x: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for stage in self.down:
            x = stage(nn.functional.max_pool2d(x, 2) if skips else x)
            skips.append(x)
        for grow, stage, skip in zip(self.grow, self.up, skips[-2::-1], strict=True):
            x = stage(torch.cat([skip, grow(x)], 1))
        result: Tensor = self.classes(x)
        return result
