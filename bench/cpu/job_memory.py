#!/usr/bin/env python3
"""Peak resident memory of the whole Fashion-MNIST job: the quickstart, and the same steps in PyTorch."""

from __future__ import annotations

import argparse
import copy
import gzip
import os
import subprocess
import sys
import warnings
from pathlib import Path
from typing import Any


def pytorch_job(folder: Path) -> None:
    """Trains for two epochs, calibrates, fine-tunes for one, converts and scores. The images stay bytes until used."""
    import torch
    from networks import cnn
    from torch.ao.quantization import get_default_qat_qconfig_mapping, get_default_qconfig_mapping, quantize_fx

    def read(stem: str) -> list[tuple[torch.Tensor, torch.Tensor]]:
        images, labels = (
            torch.frombuffer(
                bytearray(gzip.decompress((folder / f"{stem}-{name}-ubyte.gz").read_bytes())), dtype=torch.uint8
            )
            for name in ("images-idx3", "labels-idx1")
        )
        return list(zip(torch.split(images[16:].view(-1, 1, 28, 28), 128), torch.split(labels[8:].long(), 128)))

    def run_epoch(network: Any, optimizer: torch.optim.Optimizer) -> None:
        for images, labels in train:
            optimizer.zero_grad()
            loss: Any = torch.nn.functional.cross_entropy(network(images / 255), labels)
            loss.backward()
            optimizer.step()

    warnings.filterwarnings("ignore")
    train, test = read("train"), read("t10k")
    model: Any = cnn()
    model.to(memory_format=torch.channels_last)
    adam = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    for _ in range(2):
        run_epoch(model, adam)
    example = (train[0][0] / 255,)
    calibrated = quantize_fx.prepare_fx(copy.deepcopy(model).eval(), get_default_qconfig_mapping("x86"), example)
    with torch.no_grad():
        for images, _ in train[:8]:
            calibrated(images / 255)
    tuned = quantize_fx.prepare_qat_fx(copy.deepcopy(model), get_default_qat_qconfig_mapping("x86"), example)
    run_epoch(tuned, torch.optim.Adam(tuned.parameters(), 1e-4, fused=True))
    with torch.no_grad():
        for network in (model.eval(), quantize_fx.convert_fx(calibrated), quantize_fx.convert_fx(tuned.eval())):
            print(sum(int((network(images / 255).argmax(1) == labels).sum()) for images, labels in test) / 100)


def peak_megabytes(command: list[str]) -> float:
    process = subprocess.Popen(command, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"{command[0]} failed")
    return usage.ru_maxrss * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds Fashion-MNIST's four .gz files")
    parser.add_argument("quickstart", nargs="?", help="the built example; without it, PyTorch's side runs alone")
    options = parser.parse_args()
    if options.quickstart is None:
        pytorch_job(options.folder)
        return
    ours = peak_megabytes([options.quickstart, str(options.folder)])
    theirs = peak_megabytes([sys.executable, __file__, str(options.folder)])
    print(f"torshq {ours:.0f} MB, PyTorch {theirs:.0f} MB: {ours / theirs:.2f} of it")


if __name__ == "__main__":
    main()
