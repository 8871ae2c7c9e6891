"""runtime_test.py WRITE_CASES: what save_onnx writes passes ONNX's checker, and gives our outputs in ONNX Runtime."""

import re
import subprocess
import sys
import tempfile

import numpy as np
import onnx
import onnxruntime as ort

# Losses, and what only training does.
MAY_BE_REFUSED = re.compile(r"(loss|entropy|logits|kl_div|dropout): |batch_norm: it uses the batch's own statistics")


def run(path, inputs, optimized):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(path, options)
    return session.run(None, {port.name: inputs[f"input{index}"] for index, port in enumerate(session.get_inputs())})


def snr_db(expected, got):
    return 10 * np.log10(np.sum(expected**2) / max(np.sum((expected - got) ** 2), 1e-30))


def check(kind, stem):
    onnx.checker.check_model(f"{stem}.onnx", full_check=True)
    tensors = dict(np.load(f"{stem}.npz"))
    for optimized in (False, True):
        outputs = run(f"{stem}.onnx", tensors, optimized)
        assert len(outputs) == sum(name.startswith("output") for name in tensors)
        for index, got in enumerate(outputs):
            expected = tensors[f"output{index}"]
            assert (got.dtype, got.shape) == (expected.dtype, expected.shape), (got.dtype, got.shape)
            if kind == "quantized":
                # Float sums flip a code now and then, and fused kernels round biases and inputs of their own accord.
                assert snr_db(expected, got) > (20 if optimized else 50), f"{snr_db(expected, got):.1f} dB"
            elif kind == "targeted":
                assert snr_db(expected, got) > 50, f"{snr_db(expected, got):.1f} dB"
            else:
                tolerance = 2e-3 if got.dtype == np.float16 else 2e-5
                np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)


def main():
    passed, refused, failures = 0, 0, []
    with tempfile.TemporaryDirectory() as folder:
        listing = subprocess.run([sys.argv[1], folder], check=True, stdout=subprocess.PIPE, text=True).stdout
        for line in listing.splitlines():
            kind, stem, name, refusal = line.split("\t")
            try:
                if refusal:
                    assert MAY_BE_REFUSED.search(refusal), refusal
                    refused += 1
                else:
                    check(kind, f"{folder}/{stem}")
                    passed += 1
            except Exception as error:
                failures.append(f"{name}: {' '.join(str(error).split())[:300]}")
    print(*failures, f"{passed} models agree, {refused} were refused, {len(failures)} failed", sep="\n")
    sys.exit(1 if failures or passed == 0 else 0)


main()
