"""Exports three well-known models with PyTorch, with dynamic axes: onnx_models.py FOLDER [--dynamo]."""

import argparse
from pathlib import Path
from typing import Any

import timm
import torch
from transformers import AutoModelForSequenceClassification

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def image_model(name: str) -> torch.nn.Module:
    """Pretrained if its weights can be had. Otherwise random, with batch-norm statistics that fit the weights."""
    try:
        model: torch.nn.Module = timm.create_model(name, pretrained=True)
    except Exception as error:
        print(f"{name}: no pretrained weights ({type(error).__name__}); it is randomly initialized")
        model = timm.create_model(name)
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
        with torch.no_grad():
            model.train()(torch.randn(4, 3, 224, 224))
    return model.eval()


def export(model: torch.nn.Module, inputs: dict[str, Any], axes: dict[int, str], path: Path, dynamo: bool) -> None:
    names = list(inputs)
    dynamic: dict[str, Any] = (
        {"dynamic_shapes": tuple(axes for _ in names)}
        if dynamo
        else {"dynamic_axes": {**dict.fromkeys(names, axes), "logits": {0: "batch"}}, "opset_version": 17}
    )
    torch.onnx.export(
        model, tuple(inputs.values()), path, input_names=names, output_names=["logits"], dynamo=dynamo, **dynamic
    )
    print(f"wrote {path}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dynamo", action="store_true", help="use the torch.export-based exporter")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)

    for file, name in (("resnet18", "resnet18.a1_in1k"), ("mobilenet", "mobilenetv3_small_100.lamb_in1k")):
        images = {"input": torch.randn(2, 3, 224, 224)}
        export(image_model(name), images, {0: "batch"}, args.folder / f"{file}.onnx", args.dynamo)

    mask = torch.ones(2, 9, dtype=torch.int64)
    mask[1, 6:] = 0
    tokens = {"input_ids": torch.randint(1000, 2000, (2, 9)), "attention_mask": mask}
    model = AutoModelForSequenceClassification.from_pretrained(DISTILBERT, return_dict=False).eval()
    export(model, tokens, {0: "batch", 1: "sequence"}, args.folder / "distilbert.onnx", args.dynamo)


if __name__ == "__main__":
    main()
