"""random_test.py TORSHQ [COUNT [FIRST]]: seeded random models, quantized for each target, agree with its runtime.

A code that lies on a rounding boundary may fall either way, which changes that one sample. Any other difference shows
in all samples. So most of them must agree to float precision, and the rest must be near.
"""

import collections
import json
import subprocess
import sys
import tempfile
import traceback

import numpy as np
import onnx
import runtimes
from random_models import random_case

SAMPLES = 32
# A left product with smoothing, int4 with an odd side, a one-axis pool, and a dead channel of binary weights.
RARE_SEEDS = 108, 204, 223, 314
PROGRAM = sys.argv[1]
totals = collections.Counter()


def torshq(*words):
    done = subprocess.run([PROGRAM, *words, "--threads", "1", "--json"], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def evaluated(folder, file):
    words = f"{folder}/x.npz", "-o", f"{folder}/y.npz", "--batch-size", str(runtimes.BATCH)
    torshq("run", f"{folder}/{file}", *words)
    return np.load(f"{folder}/y.npz")["y"]


def errors(expected, got):
    assert got.shape == expected.shape, (got.shape, expected.shape)
    return np.sqrt(np.mean((got - expected).reshape(len(got), -1) ** 2, axis=1) / np.mean(expected**2))


def require_agreement(who, expected, got):
    by_sample = errors(expected, got)
    totals[f"{who}: samples"] += len(by_sample)
    totals[f"{who}: samples that differ"] += int(np.sum(by_sample > 1e-5))
    assert np.mean(by_sample < 1e-5) >= 0.75, f"{who}: {np.mean(by_sample > 1e-5):.0%} of the samples differ"
    assert by_sample.max() < 0.1, f"{who}: a sample is {by_sample.max():.0%} off"


def require_fused(who, kind, wanted, found):
    totals[f"{who}: integer {kind}"] += wanted
    totals[f"{who}: fused {kind}"] += min(found, wanted)
    assert found >= wanted, f"{who}: {found} of {wanted} {kind} run on integers"


def check(seed, target, folder):
    builder, model, x, recipe = random_case(seed, SAMPLES)
    onnx.save(model, f"{folder}/float.onnx")
    np.savez(f"{folder}/x.npz", x=x)
    with open(f"{folder}/recipe.json", "w") as file:
        json.dump({**recipe, "target": target}, file)
    path = f"{folder}/out.onnx"
    words = "quantize", f"{folder}/float.onnx", "--data", f"{folder}/x.npz", "--recipe", f"{folder}/recipe.json"
    layers = torshq(*words, "-o", path)["layers"]
    torshq(*words, "-o", f"{folder}/out.safetensors")
    expected = evaluated(folder, "out.safetensors")
    onnx.checker.check_model(path, full_check=True)
    require_agreement("loaded again", expected, evaluated(folder, "out.onnx"))

    quantized = [layer["precision"] for layer in layers if layer["precision"] != "float32"]
    visible = [layer for layer in torshq("info", path)["layers"] if layer["precision"] != "float32"]
    assert len(visible) >= sum(not each.startswith("float") for each in quantized), "layers are lost in loading"
    if quantized and all(each.startswith(("w8 channel", "w8 tensor", "w7", "w6")) for each in quantized):
        assert onnx.load(path).opset_import[0].version == max(builder.opset, 13), "the opset is raised for nothing"

    on_bytes = {layer["name"] for layer in layers if ", a" in layer["precision"]}
    convolutions, matrices = len(on_bytes & set(builder.convolutions)), len(on_bytes & set(builder.matrices))
    if target == "onnxruntime":
        got, ops = runtimes.in_onnxruntime(path, x)
        require_agreement(target, expected, got)
        require_fused(target, "convolutions", convolutions, ops["QLinearConv"])
        require_fused(target, "matrices", matrices, sum(ops[op] for op in runtimes.INTEGER_PRODUCTS))
    elif target == "openvino":
        require_agreement(target, expected, runtimes.in_openvino(path, x, runtimes.EXACT_OPENVINO)[0])
        got, kinds = runtimes.in_openvino(path, x)
        assert np.median(errors(expected, got)) < 0.1, "openvino is far off with its default settings"
        wanted = convolutions + matrices - len(on_bytes & set(builder.strided_points))
        require_fused(target, "layers", wanted, sum(kinds[k] for k in ("Convolution", "FullyConnected", "MatMul")))
    else:
        runtimes.check_rules_of_tensorrt(onnx.load(path))
        require_agreement(target, expected, runtimes.in_onnxruntime(path, x, optimized=False)[0])


def main():
    count = int(sys.argv[2]) if len(sys.argv) > 2 else 40
    first = int(sys.argv[3]) if len(sys.argv) > 3 else 0
    with tempfile.TemporaryDirectory() as folder:
        for seed in sorted({*range(first, first + count), *RARE_SEEDS}):
            for target in ("onnxruntime", "openvino", "tensorrt")[: 3 if seed % 4 == 0 else 2]:
                totals[f"{target}: exports"] += 1
                try:
                    check(seed, target, folder)
                except Exception as error:
                    totals["failed"] += 1
                    cause = " ".join(str(error).split()) or traceback.format_exc().splitlines()[-3]
                    print(f"seed {seed}, {target}: {cause[-400:]}", flush=True)
    print(*(f"{name}: {number}" for name, number in sorted(totals.items())), sep="\n")
    sys.exit(1 if totals["failed"] else 0)


if __name__ == "__main__":
    main()
