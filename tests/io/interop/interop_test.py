"""Files that NumPy, safetensors and zlib write go through torshq, and must come back to them with the same values.

Usage: interop_test.py PATH_OF_RESAVE
"""

import gzip
import itertools
import struct
import subprocess
import sys
import tempfile
import unittest
import zipfile
import zlib
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

RESAVE = sys.argv.pop(1)
LOADS_AS = {"f8": "f4", "g": "f4", "i2": "i4", "u2": "i4", "u4": "i8", "u8": "i8"}
LOADS_AS |= {code: code for code in "f4 f2 i8 i4 i1 u1 ?".split()}


class InteropTest(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        self.random = np.random.default_rng(1)

    def resave(self, source, target):
        subprocess.run([RESAVE, self.folder / source, self.folder / target], check=True)
        return self.folder / target

    def values(self, code, shape):
        if np.dtype(code).kind in "iu":
            limits = np.iinfo(code)
            return self.random.integers(limits.min, min(limits.max, 2**63 - 1), shape, code, endpoint=True)
        return np.asarray(self.random.normal(size=shape) > 0 if code == "?" else self.random.normal(size=shape), code)

    def test_every_numpy_type_order_and_shape(self):
        arrays, expected = {}, {}
        for code, byte_order, order, shape in itertools.product(LOADS_AS, "<>", "CF", [(), (0, 3), (5,), (7, 30, 11)]):
            name = f"é {code} {byte_order} {order} {shape}"
            arrays[name] = self.values(code, shape).astype(np.dtype(code).newbyteorder(byte_order), order=order)
            expected[name] = arrays[name].astype(LOADS_AS[code])
        for save in (np.savez, np.savez_compressed):
            save(self.folder / "in.npz", **arrays)
            from_safetensors = safetensors.torch.load_file(self.resave("in.npz", "out.safetensors"))
            with np.load(self.resave("in.npz", "out.npz")) as from_npz:
                self.assertEqual(set(from_npz), set(expected))
                for name, array in expected.items():
                    np.testing.assert_array_equal(from_npz[name], array, name, strict=True)
                    np.testing.assert_array_equal(from_safetensors[name].numpy(), array, name, strict=True)

    def test_every_npy_version(self):
        array = self.values("f4", (600, 500))
        for version in (1, 2, 3):
            with (self.folder / "in.npy").open("wb") as file:
                np.lib.format.write_array(file, array, (version, 0))
            np.testing.assert_array_equal(np.load(self.resave("in.npy", "out.npy")), array, strict=True)

    def test_every_code_of_the_8_bit_floats(self):
        names = [f"float8_{name}" for name in "e4m3fn e5m2 e4m3fnuz e5m2fnuz e8m0fnu".split()]
        tensors = {name: torch.arange(256, dtype=torch.uint8).view(getattr(torch, name)) for name in names}
        tensors["bf16"] = torch.randn(3, 5).bfloat16()
        safetensors.torch.save_file(tensors, self.folder / "in.safetensors")
        loaded = safetensors.torch.load_file(self.resave("in.safetensors", "out.safetensors"))
        for name, tensor in tensors.items():
            np.testing.assert_array_equal(loaded[name].float(), tensor.float(), name)

    def test_every_deflate_level_and_strategy(self):
        block = self.random.geometric(0.3, 32_000).astype("u1")
        pixels = np.concatenate([block, block, np.zeros(70_000, "u1"), self.values("u1", 70_000)])
        idx = struct.pack(">4BI", 0, 0, 8, 1, pixels.size) + pixels.tobytes()
        strategies = [zlib.Z_DEFAULT_STRATEGY, zlib.Z_HUFFMAN_ONLY, zlib.Z_RLE, zlib.Z_FIXED]
        files = [gzip.compress(idx[:9]) + gzip.compress(idx[9:])]
        for level, strategy in itertools.product((0, 1, 6, 9), strategies):
            packer = zlib.compressobj(level, wbits=31, strategy=strategy)
            files.append(packer.compress(idx[:999]) + packer.flush(zlib.Z_SYNC_FLUSH))
            files[-1] += packer.compress(idx[999:]) + packer.flush()
        for file in files:
            (self.folder / "in.idx.gz").write_bytes(file)
            np.testing.assert_array_equal(np.load(self.resave("in.idx.gz", "out.npy")), pixels)

    def test_more_members_than_a_plain_zip_can_count(self):
        np.save(self.folder / "one.npy", np.int32(5))
        member = (self.folder / "one.npy").read_bytes()
        with zipfile.ZipFile(self.folder / "in.npz", "w") as archive:
            for index in range(66_000):
                archive.writestr(f"{index}.npy", member)
        with np.load(self.resave("in.npz", "out.npz")) as loaded:
            self.assertEqual((len(loaded), loaded["65999"]), (66_000, 5))

    def test_what_torch_save_writes_is_named_as_a_pickle(self):
        for zipped in (True, False):
            torch.save({"w": torch.ones(2)}, self.folder / "in.pt", _use_new_zipfile_serialization=zipped)
            command = [RESAVE, self.folder / "in.pt", self.folder / "out"]
            self.assertIn("pickle", subprocess.run(command, capture_output=True, text=True, check=False).stderr)


if __name__ == "__main__":
    unittest.main()
