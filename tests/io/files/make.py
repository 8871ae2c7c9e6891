"""Writes the files in this folder with PyTorch, safetensors, NumPy and gzip. They also seed the fuzzers."""

import gzip
import json
import struct
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

HERE = Path(__file__).parent
ONE_TO_SIX = np.arange(1, 7).reshape(2, 3)

network = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
network[0].load_state_dict({"weight": torch.tensor(ONE_TO_SIX), "bias": torch.tensor([0.5, -0.5])})
for _ in range(3):
    network(torch.ones(4, 3))
save_file(network.state_dict(), HERE / "state_dict.safetensors", {"format": "pt"})

TYPES = "float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz"
TYPES += " int64 int32 int16 int8 uint64 uint32 uint16 uint8"
tensors = {name: torch.tensor(ONE_TO_SIX).to(getattr(torch, name)) for name in TYPES.split()}
save_file(tensors, HERE / "types.safetensors")

np.save(HERE / "fortran.npy", np.arange(1.0, 7.0).reshape((2, 3), order="F"))
codes = [order + code for order in "<>" for code in "f8 f4 f2 i8 i4 i2 i1 u8 u4 u2 u1".split()]
np.savez_compressed(HERE / "types.npz", **{code: ONE_TO_SIX.astype(code) for code in codes})
np.savez(HERE / "stored.npz", scalar=np.float32(7), empty=np.zeros((0, 3)), mask=ONE_TO_SIX > 4)

# Skewed and repetitive, so that the stream has long codes and matches.
index = np.arange(30 * 20 * 17)
pixels = np.where(index % 7 == 0, index * index % 251, index % 3).astype(np.uint8)
idx = struct.pack(">4B3I", 0, 0, 8, 3, 30, 20, 17) + pixels.tobytes()
with gzip.GzipFile(HERE / "images.idx.gz", "wb", mtime=0) as file:
    file.write(idx)
(HERE / "images.deflate").write_bytes(gzip.compress(idx)[10:-8])
(HERE / "labels.idx").write_bytes(struct.pack(">4BI3h", 0, 0, 11, 1, 3, 1, -2, 300))

document = {"name": 'café \U0001f600 "\n', "sizes": [0, -1, 2**64 - 1, 0.5, 1e-9], "more": {"a": None, "b": [True, {}]}}
(HERE / "document.json").write_text(json.dumps(document, indent=1))
