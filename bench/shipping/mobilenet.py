"""mobilenet.py FOLDER: writes torchvision's MobileNetV2, with random weights, and images to calibrate it on."""

import sys
from pathlib import Path

import numpy as np
import torch
import torchvision

folder = Path(sys.argv[1])
torch.manual_seed(0)
images = torch.randn(4, 3, 224, 224)
model = torchvision.models.mobilenet_v2()
for layer in model.modules():
    if isinstance(layer, torch.nn.BatchNorm2d):
        layer.momentum = 1
with torch.no_grad():
    model(images)  # for batch norm's statistics
torch.onnx.export(model.eval(), (images[:1],), folder / "mobilenet.onnx", input_names=["images"], dynamo=False)
np.save(folder / "images.npy", images.numpy())
(folder / "int8.json").write_text("{}")
