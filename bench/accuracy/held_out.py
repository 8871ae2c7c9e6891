"""What each repair does to data that is unlike the calibration data, for docs/figures.md.

FOLDER holds what no_recipe.py exported.
"""

import argparse
import json
import subprocess
from pathlib import Path

import numpy as np

VIT_BLOCK = 10


def export_feed_forward(vit: Path, folder: Path) -> None:
    """One block of ViT-base, with the inputs that the photographs give it."""
    import torch
    from transformers import ViTModel

    model = ViTModel.from_pretrained("google/vit-base-patch16-224")
    linears = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
    first, second = [layer for layer in linears if 3072 in layer.weight.shape][2 * VIT_BLOCK :][:2]
    seen: list[torch.Tensor] = []
    with first.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])), torch.no_grad():
        for side, step in (("calibration", 1), ("test", 2)):
            model(torch.from_numpy(np.load(vit / f"{side}.npz")["pixel_values"][::step]))
            np.savez(folder / f"{side}.npz", x=seen[-1].numpy())
    block = torch.nn.Sequential(first, torch.nn.GELU(), second).eval()
    axes = {"x": {0: "batch"}}
    torch.onnx.export(block, (seen[0][:2],), folder / "float.onnx", input_names=["x"], dynamic_axes=axes, dynamo=False)


def copy_a_dozen_sentences(minilm: Path, folder: Path) -> None:
    for side, count in (("calibration", 12), ("test", 48)):
        np.savez(folder / f"{side}.npz", **{name: x[:count] for name, x in np.load(minilm / f"{side}.npz").items()})
    (folder / "float.onnx").symlink_to((minilm / "float.onnx").resolve())


def decibels(torshq: Path, folder: Path, dynamic: bool, repairs: list[str]) -> float:
    (folder / "recipe.json").write_text(json.dumps({"others": {"dynamic": dynamic}, "repairs": repairs}))
    options = ["--calibration", "calibration.npz", "--data", "test.npz", "--recipe", "recipe.json", "--json", "--quiet"]
    command = [str(torshq.resolve()), "quantize", "float.onnx", "-o", "quantized.safetensors", *options]
    done = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE)
    return float(-10 * np.log10(json.loads(done.stdout)["score"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("torshq", type=Path)
    args = parser.parse_args()
    for source, name, prepare in (
        ("vit", "vit-block", export_feed_forward),
        ("minilm", "dozen", copy_a_dozen_sentences),
    ):
        folder = args.folder / name
        if not (folder / "float.onnx").exists():
            folder.mkdir(exist_ok=True)
            prepare(args.folder / source, folder)
        for dynamic in (False, True):
            for repairs in ([], ["smoothing"], ["rounding", "refit"]):
                label = f"{name}, {'dynamic' if dynamic else 'static'}, {' and '.join(repairs) or 'no repair'}"
                print(f"{label}: {decibels(args.torshq, folder, dynamic, repairs):.1f} dB", flush=True)


if __name__ == "__main__":
    main()
