"""cli_test.py TORSHQ: the program as a user meets it. ONNX Runtime judges the models that it writes."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper
from safetensors.numpy import load_file, save_file

PROGRAM = str(Path(sys.argv.pop(1)).resolve())
COMMANDS = "info run analyze quantize compile bench".split()
node = helper.make_node
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, dtype=np.float32)


def save_model(path, opset, nodes, inputs, output, weights, dtype=np.float32):
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    graph = helper.make_graph(
        nodes,
        "model",
        [
            helper.make_tensor_value_info(name, onnx.TensorProto.INT64 if name == "ids" else element, shape)
            for name, shape in inputs.items()
        ],
        [helper.make_tensor_value_info("y", element, output)],
        [numpy_helper.from_array((normal(*shape) * 0.3).astype(dtype), name) for name, shape in weights.items()],
    )
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", opset)]), path)


def runtime_output(path, inputs):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return ort.InferenceSession(path, options).run(None, inputs)[0].astype(np.float64)


def divergence(expected, got):
    return np.sum((expected - got) ** 2) / np.sum(expected**2)


def setUpModule():
    folder = tempfile.TemporaryDirectory()
    unittest.addModuleCleanup(folder.cleanup)
    unittest.addModuleCleanup(os.chdir, os.getcwd())
    os.chdir(folder.name)
    mlp = [
        node("Gemm", ["x", "fc1.weight", "fc1.bias"], ["a"], transB=1),
        node("Relu", ["a"], ["b"]),
        node("MatMul", ["b", "fc2.weight"], ["c"]),
        node("Add", ["c", "fc2.bias"], ["y"]),
    ]
    weights = {"fc1.weight": (96, 64), "fc1.bias": (96,), "fc2.weight": (96, 5), "fc2.bias": (5,)}
    save_model("mlp.onnx", 17, mlp, {"x": ["batch", 64]}, ["batch", 5], weights)
    save_model("fixed.onnx", 17, mlp, {"x": [4, 64]}, [4, 5], weights)
    save_model("half.onnx", 17, mlp, {"x": ["batch", 64]}, ["batch", 5], weights, np.float16)
    # Each of these ops has changed since opset 11.
    old = [
        node("Conv", ["x", "conv.weight"], ["a"], pads=[1, 1]),
        node("Split", ["a"], ["b", "c"], axis=1),
        node("Softmax", ["b"], ["d"]),
        node("Mul", ["c", "d"], ["e"]),
        node("ReduceSum", ["e"], ["f"], axes=[2]),
        node("Squeeze", ["f"], ["g"], axes=[2]),
        node("Dropout", ["g"], ["h"], ratio=0.25),
        node("Transpose", ["h"], ["i"]),
        node("Gemm", ["i", "fc.weight", "fc.bias"], ["y"], transA=1, alpha=2.0, beta=0.5),
    ]
    weights = {"conv.weight": (40, 6, 3), "fc.weight": (20, 7), "fc.bias": (7,)}
    save_model("old.onnx", 11, old, {"x": ["batch", 6, "time"]}, ["batch", 7], weights)
    text = [
        node("Gather", ["words.weight", "ids"], ["a"]),
        node("Transpose", ["a"], ["b"], perm=[1, 0, 2]),
        node("LSTM", ["b", "lstm.W", "lstm.R", "lstm.B"], ["", "c"], hidden_size=24, direction="bidirectional"),
        node("ReduceMean", ["c"], ["d"], axes=[0], keepdims=0),
        node("Transpose", ["words.weight"], ["e"]),
        node("MatMul", ["d", "e"], ["y"]),
    ]
    weights = {"words.weight": (30, 24), "lstm.W": (2, 96, 24), "lstm.R": (2, 96, 24), "lstm.B": (2, 192)}
    save_model("text.onnx", 14, text, {"ids": ["batch", "time"]}, ["batch", 30], weights)
    # Products that are not plain linear layers, and weights that are read in several ways.
    products = [
        node("Gemm", ["x", "scaled.weight", "scaled.bias"], ["a"], transB=1, alpha=2.0),
        node("Gemm", ["a", "residual.weight", "x"], ["b"], transB=1),
        node("Gemm", ["b", "tied.weight"], ["c"], transB=1),
        node("Gemm", ["c", "tied.weight"], ["d"]),
        node("Gemm", ["left.weight", "d"], ["e"], transA=1, transB=1),
        node("MatMul", ["twice.weight", "e"], ["f"]),
        node("MatMul", ["twice.weight", "f"], ["g"]),
        node("Transpose", ["g"], ["y"]),
    ]
    weights = {f"{name}.weight": (16, 16) for name in ("scaled", "residual", "tied", "left", "twice")}
    save_model("products.onnx", 17, products, {"x": ["batch", 16]}, ["batch", 16], weights | {"scaled.bias": (16,)})
    # As the TorchScript exporter writes cross-attention's projections.
    sliced = [
        node("Shape", ["x"], ["width"], start=1),
        node("Sub", ["width", "width"], ["zero"]),
        node("Add", ["width", "width"], ["end"]),
        node("Slice", ["attn.in_proj_weight", "width", "end"], ["second"]),
        node("Gemm", ["x", "second"], ["a"], transB=1),
        node("Slice", ["attn.in_proj_weight", "zero", "width"], ["first"]),
        node("Transpose", ["first"], ["turned"]),
        node("MatMul", ["a", "turned"], ["y"]),
    ]
    save_model("sliced.onnx", 17, sliced, {"x": ["batch", 16]}, ["batch", 16], {"attn.in_proj_weight": (32, 16)})
    window = {"strides": [2, 1, 2], "pads": [1, 0, 1, 0, 1, 1]}
    volume = [
        node("Conv", ["x", "conv.weight", "conv.bias"], ["a"], dilations=[2, 1, 1], group=2, **window),
        node("MaxPool", ["a"], ["b"], kernel_shape=[2, 3, 2], **window),
        node("AveragePool", ["b"], ["y"], kernel_shape=[3, 2, 2], pads=[1, 0, 1, 1, 1, 0]),
    ]
    weights = {"conv.weight": (6, 2, 3, 2, 4), "conv.bias": (6,)}
    save_model("volume.onnx", 17, volume, {"x": ["batch", 4, 13, 6, 9]}, ["batch", 6, 3, 5, 3], weights)

    x = normal(256, 64)
    np.save("x.npy", x)
    np.savez("labelled.npz", x=x, target=runtime_output("mlp.onnx", {"x": x}).argmax(1))
    np.savez("mlp.npz", x=x)
    np.savez("half.npz", x=x.astype(np.float16))
    np.savez("old.npz", x=normal(64, 6, 9))
    np.savez("text.npz", ids=rng.integers(0, 30, (64, 5)))
    np.savez("products.npz", x=normal(64, 16))
    np.savez("sliced.npz", x=normal(64, 16))
    np.savez("volume.npz", x=normal(8, 4, 13, 6, 9))


class Case(unittest.TestCase):
    def call(self, line, status):
        done = subprocess.run([PROGRAM, *line.split()], capture_output=True, text=True, check=False)
        self.assertEqual(done.returncode, status, f"{line}\n{done.stderr}")
        return done

    def result(self, line):
        return json.loads(self.call(line + " --json", 0).stdout)

    def refused(self, line, status, words):
        before = {path: path.read_bytes() for path in Path().iterdir()}
        done = self.call(line, status)
        self.assertIn(words, done.stderr)
        self.assertEqual(done.stdout, "")
        self.assertEqual({path: path.read_bytes() for path in Path().iterdir()}, before)


class CommandLine(Case):
    def test_help(self):
        for command in COMMANDS:
            self.assertIn(command, self.call("--help", 0).stdout)
            for option in ("--json", "--device", "--threads"):
                self.assertIn(option, self.call(f"{command} --help", 0).stdout)
        self.assertRegex(self.call("--version", 0).stdout, r"^torshq \d+\.\d+\.\d+$")

    def test_misuse_has_status_2(self):
        quantize = "quantize mlp.onnx --data x.npy -o no.onnx"
        for line, words in {
            "": "Commands:",
            "quantise mlp.onnx": "did you mean quantize?",
            "info": "MODEL is missing",
            "info mlp.onnx x.npy": "one argument too many",
            "info mlp.onnx --jsn": "did you mean --json?",
            "info mlp.onnx --json=1": "takes no value",
            "info mlp.onnx --threads 0": "a whole number of 1 or more",
            "info mlp.onnx --threads --json": "--threads needs a value",
            "info mlp.onnx --device gpu": "cpu, cuda or cuda:N",
            "bench mlp.onnx --precision half": "f32, tf32, bf16 or f16",
            "run mlp.onnx x.npy -o y.npy --precision bf16": "needs --device cuda",
            "run mlp.onnx x.npy": "-o OUTPUTS is missing",
            "run mlp.onnx x.npy -o y.csv": ".safetensors, .npz or .npy",
            "run mlp.onnx x.npy -o ./x.npy": "would be overwritten",
            "bench mlp.onnx --axes batch": "batch=8",
            "analyze mlp.onnx --data x.npy --report r.pdf": ".html, .json or .txt",
            "analyze mlp.onnx --data x.npy --metric f1": "accuracy, top5",
            "quantize mlp.onnx --data x.npy -o mlp.onnx": "would be overwritten",
            "quantize absent.onnx --data x.npy -o q.gguf": ".safetensors or .onnx",
            "quantize absent.onnx --data x.npy -o q": ".safetensors or .onnx",
            "quantize mlp.onnx --data x.safetensors -o x.safetensors": "would be overwritten",
            f"{quantize} -o other.onnx": "given twice",
            f"{quantize} --max-drop -1": "0.5%",
            f"{quantize} --max-bytes 3parsecs": "250KB",
            f"{quantize} --max-ms nan": "a number above 0",
            f"{quantize} --epochs 2": "needs --finetune",
        }.items():
            with self.subTest(line):
                self.refused(line, 2, words)

    def test_failure_has_status_1_and_writes_nothing(self):
        x = np.load("x.npy")
        np.savez("named.npz", images=x)
        np.savez("narrow.npz", x=x[:, :9])
        np.savez("bytes.npz", x=x.astype(np.uint8))
        np.savez("uneven.npz", x=x, target=np.zeros(7, np.int64))
        np.savez("classes.npz", x=x, target=np.full(256, 9))
        np.savez("six.npz", x=x[:6])
        np.savez("none.npz", x=x[:0])
        np.savez("real.npz", x=x, target=np.full(256, 0.5))
        for name, value in (("nan", np.nan), ("infinite", np.inf)):
            x[70, 3] = value
            np.savez(f"{name}.npz", x=x)
        Path("cut.onnx").write_bytes(Path("mlp.onnx").read_bytes()[:999])
        Path("unknown.json").write_text('{"layers": {"fc9": {}}}')
        Path("kept.onnx").write_text("as it was")
        quantize = "quantize mlp.onnx -o kept.onnx --data"
        for line, words in {
            "info absent.onnx": "absent.onnx",
            "info cut.onnx": "cut.onnx",
            "info x.npy": "x.npy",
            "run mlp.onnx named.npz -o y.npz": 'holds "images", but the model takes "x" (f32 [batch, 64])',
            "run mlp.onnx narrow.npz -o y.npz": "is f32 [256, 9], but the model takes f32 [batch, 64]",
            "run mlp.onnx bytes.npz -o y.npz": "convert and scale",
            "run mlp.onnx x.npy -o absent/y.npz": "there is no folder absent",
            "run fixed.onnx six.npz -o y.npz": "batches of exactly 4",
            "bench mlp.onnx --axes time=3": "it has batch",
            f"{quantize} uneven.npz": '"target" is [7]',
            f"{quantize} classes.npz": "9",
            f"{quantize} real.npz": "choose a --metric",
            f"{quantize} nan.npz": 'nan.npz: "x" has a NaN in sample 70',
            f"{quantize} x.npy --calibration nan.npz": 'nan.npz: "x" has a NaN in sample 70',
            f"{quantize} infinite.npz": "NaN or infinite",
            f"{quantize} none.npz": "holds no samples",
            f"{quantize} x.npy --metric accuracy": "needs labels",
            f"{quantize} x.npy --recipe unknown.json": 'no layer "fc9"',
            f"{quantize} x.npy --max-bytes 1KB": "no recipe meets the budget",
        }.items():
            with self.subTest(line):
                self.refused(line, 1, words)

    def test_progress_and_warnings_go_to_standard_error(self):
        np.savez("misnamed.npz", x=np.load("x.npy"), labels=np.zeros(256))
        errors = self.call("quantize mlp.onnx --data misnamed.npz -o q.onnx", 0).stderr
        self.assertIn("calibrating", errors)
        self.assertIn('no use for "labels"; labels go under "target"', errors)
        self.assertEqual(self.call("quantize mlp.onnx --data x.npy -o q.onnx --quiet", 0).stderr, "")


class Commands(Case):
    def test_info(self):
        info = self.result("info mlp.onnx")
        self.assertEqual(info["inputs"], [{"name": "x", "dtype": "f32", "shape": ["batch", 64]}])
        self.assertEqual(info["parameters"], 96 * 65 + 5 * 97)
        self.assertEqual([layer["name"] for layer in info["layers"]], ["fc1", "fc2"])
        self.assertEqual((info["format"], info["opset"], info["dynamic_axes"]), ("onnx", 17, ["batch"]))
        for model, bits in (("mlp", 32), ("half", 16)):
            self.assertEqual({layer["bits"] for layer in self.result(f"info {model}.onnx")["layers"]}, {bits})

    def test_info_shows_integer_layers(self):
        Path("mixed.json").write_text('{"layers": {"fc1": {"weights": "per_channel_symmetric(4)"}}}')
        for path in ("q.onnx", "q.safetensors"):
            with self.subTest(path):
                written = self.result(f"quantize mlp.onnx --data x.npy -o {path} --recipe mixed.json")
                info = self.result(f"info {path}")
                self.assertEqual(info["inputs"], [{"name": "x", "dtype": "f32", "shape": ["batch", 64]}])
                self.assertEqual([(layer["name"], layer["bits"]) for layer in info["layers"]], [("fc1", 4), ("fc2", 8)])
                self.assertAlmostEqual(info["layers"][0]["bytes"] / written["layers"][0]["bytes"], 1, delta=0.15)
                self.assertAlmostEqual(info["weight_bytes"] / written["weight_bytes"], 1, delta=0.15)
                self.assertLessEqual(info["parameters"], 96 + 5)
                self.assertRegex(self.call(f"info {path}", 0).stdout, r"fc1 .* w4 channel, a8 +4 ")

    def test_run(self):
        x = np.load("x.npy")
        save_file({"x": x}, "x.safetensors")
        self.result("run mlp.onnx x.safetensors -o y.npy --threads 1")
        self.result("run mlp.onnx x.npy -o y.safetensors --batch-size 100")
        self.result("run fixed.onnx labelled.npz --output=y.npz")
        outputs = (np.load("y.npy"), load_file("y.safetensors")["y"], np.load("y.npz")["y"])
        for model, got in zip(("mlp", "mlp", "fixed"), outputs):
            expected = np.concatenate([runtime_output(f"{model}.onnx", {"x": part}) for part in np.split(x, 64)])
            np.testing.assert_allclose(got, expected, atol=1e-4)

    def test_run_joins_batches_along_their_own_axis(self):
        x = np.load("x.npy")[:4, :2]
        np.save("pairs.npy", x)
        turn = [node("Transpose", ["x"], ["y"])]
        save_model("turn.onnx", 17, turn, {"x": ["batch", 2]}, [2, "batch"], {})
        self.result("run turn.onnx pairs.npy -o y.npy --batch-size 2")
        np.testing.assert_array_equal(np.load("y.npy"), x.T)
        save_model("turn.onnx", 17, turn, {"x": ["batch", 2]}, [2, "other"], {})
        self.refused("run turn.onnx pairs.npy -o y.npy --batch-size 2", 1, "cannot be joined")

    def test_compile(self):
        self.result("quantize mlp.onnx --data x.npy -o tiny.safetensors --max-drop 0.5 --max-ram 200")
        needs = self.result("compile tiny.safetensors -o my-net.c")
        self.assertLessEqual(needs["workspace_bytes"], 200)
        self.assertIn(f"MY_NET_WORKSPACE_BYTES {needs['workspace_bytes']}\n", Path("my-net.h").read_text())
        self.assertRegex(
            self.call("compile old.onnx -o net.c --axes batch=3", 0).stdout, r"(?s)\[3, 6, 128\].*flash.*RAM"
        )
        self.refused("compile mlp.onnx -o net.cpp", 2, "ends in .c")
        self.refused("compile mlp.onnx -o other.c --state z=x", 1, 'no output "z"')
        self.refused("compile mlp.onnx -o other.c --state y=x", 1, "[1, 64]")

    def test_bench(self):
        timing = self.result("bench old.onnx --axes batch=3 --seconds 0.01 --threads 1")
        self.assertEqual(timing["inputs"][0]["shape"], [3, 6, 128])
        self.assertEqual(timing["threads"], 1)
        self.assertTrue(0 < timing["min_ms"] <= timing["median_ms"] <= timing["p90_ms"])

    def test_analyze(self):
        labelled = self.result("analyze mlp.onnx --data labelled.npz --report report.html")
        self.assertEqual((labelled["metric"], labelled["baseline"]), ("accuracy", 1))
        self.assertIn("fc2", Path("report.html").read_text())
        unlabelled = self.result("analyze mlp.onnx --data x.npy --estimate")
        self.assertEqual(unlabelled["metric"], "divergence")
        drops = [trial["drop"] for trial in unlabelled["layers"][0]["trials"]]
        self.assertLess(drops[0], drops[-1])
        every = self.result("analyze mlp.onnx --data x.npy --estimate --all-precisions")
        self.assertGreater(len(every["layers"][0]["trials"]), len(drops))

    def test_attention(self):
        nodes = [
            node("MatMul", ["x", "attn.query.weight"], ["q"]),
            node("Transpose", ["x"], ["k"], perm=[0, 2, 1]),
            node("MatMul", ["q", "k"], ["scores"]),
            node("Softmax", ["scores"], ["p"]),
            node("MatMul", ["p", "x"], ["mixed"]),
            node("MatMul", ["mixed", "attn.out.weight"], ["y"]),
        ]
        weights = {"attn.query.weight": (16, 16), "attn.out.weight": (16, 16)}
        save_model("attn.onnx", 17, nodes, {"x": ["batch", "time", 16]}, ["batch", "time", 16], weights)
        np.save("tokens.npy", np.random.default_rng(1).standard_normal((96, 7, 16), dtype=np.float32))
        products = ["attn:scores", "attn:values"]
        rows = self.result("analyze attn.onnx --data tokens.npy --attention")["layers"]
        self.assertEqual([row["layer"] for row in rows if row.get("is_attention")], products)
        quantize = "quantize attn.onnx --data tokens.npy --attention -o attn"
        self.result(f"{quantize}.safetensors --max-drop 0.05")
        for file, precision in (("attn.onnx", "float32"), ("attn.safetensors", "w8 channel, a8 dynamic")):
            listed = self.result(f"info {file}")["attention"]
            self.assertEqual(listed, [{"name": name, "precision": precision} for name in products])
        self.assertIn("needs --max-drop", self.call(f"{quantize}.safetensors", 2).stderr)
        self.assertIn("needs OUT.safetensors", self.call(f"{quantize}2.onnx --max-drop 0.05", 2).stderr)

    def test_budgets(self):
        quantize = "quantize mlp.onnx -o q.onnx --data"
        plain = self.result(f"{quantize} labelled.npz --report plain.html")
        self.assertEqual({layer["precision"] for layer in plain["layers"]}, {"w8 channel, a8"})
        self.assertIn("fc2", Path("plain.html").read_text())
        limit = plain["file_bytes"] - 1000
        small = self.result(f"{quantize} x.npy --max-bytes {limit} --save-recipe recipe.json --report report.json")
        self.assertLessEqual(Path("q.onnx").stat().st_size, limit)
        self.assertEqual(self.result(f"{quantize} x.npy --recipe recipe.json")["score"], small["score"])
        self.assertEqual(json.loads(Path("report.json").read_text())["chosen"]["bytes"], small["weight_bytes"])
        self.assertLessEqual(self.result(f"{quantize} x.npy --max-drop 0.1%")["drop"], 0.001)
        self.assertLessEqual(self.result(f"{quantize} x.npy --max-ms 1000")["latency_ms"], 1000)

    def test_fine_tuning_helps_and_is_what_is_written(self):
        Path("four.json").write_text('{"others": {"weights": "per_tensor_symmetric(4)"}}')
        line = "quantize mlp.onnx -o q.onnx --data x.npy --recipe four.json"
        before = self.result(line)["score"]
        after = self.result(f"{line} --finetune --epochs 8 --learning-rate 0.002")["score"]
        self.assertLess(after, before)
        inputs = {"x": np.load("x.npy")}
        written = divergence(runtime_output("mlp.onnx", inputs), runtime_output("q.onnx", inputs))
        self.assertAlmostEqual(written / after, 1, delta=0.01)

    def test_slices_of_a_weight_are_layers_of_its_module(self):
        names = [layer["name"] for layer in self.result("info sliced.onnx")["layers"]]
        self.assertEqual(names, ["attn:in_proj_weight[16:32]", "attn:in_proj_weight[0:16]"])
        errors = self.call("quantize sliced.onnx --data sliced.npz -o q.onnx", 0).stderr
        self.assertIn("as calibration saw it", errors)

    def test_windows_of_three_axes(self):
        inputs = dict(np.load("volume.npz"))
        expected = runtime_output("volume.onnx", inputs)
        self.result("run volume.onnx volume.npz -o y.npy")
        np.testing.assert_allclose(np.load("y.npy"), expected, atol=1e-5)
        line = "quantize volume.onnx --data volume.npz -o q.onnx --recipe recipe.json"
        Path("recipe.json").write_text('{"others": {"weights": "per_group(4, 16)"}, "repairs": ["rounding", "refit"]}')
        for more in ("", "--finetune --epochs 8"):
            score = self.result(f"{line} {more}")["score"]
            onnx.checker.check_model("q.onnx", full_check=True)
            self.assertAlmostEqual(divergence(expected, runtime_output("q.onnx", inputs)) / score, 1, delta=0.01)
        Path("recipe.json").write_text('{"others": {"dynamic": true}}')
        self.refused(line, 1, "three axes cannot be written with smoothing or a dynamic range")

    def test_what_is_written_is_what_was_measured(self):
        repairs = ["rounding", "refit", "smoothing"]
        recipes = [
            {},
            {"others": {"weights": "per_group(4, 16)", "dynamic": True}},
            {"others": {"weights": "per_channel_affine(3)"}, "repairs": repairs},
            {"others": {"weights": "per_channel_symmetric(4)", "activations": "float32"}, "repairs": repairs},
        ]
        for model in ("mlp", "half", "old", "text", "products", "sliced"):
            inputs = dict(np.load(f"{model}.npz"))
            for recipe in recipes:
                with self.subTest(model=model, recipe=recipe):
                    Path("recipe.json").write_text(json.dumps(recipe))
                    done = self.call(
                        f"quantize {model}.onnx --data {model}.npz -o q.onnx --recipe recipe.json --json", 0
                    )
                    onnx.checker.check_model("q.onnx", full_check=True)
                    self.assertEqual(onnx.load("q.onnx").graph.input, onnx.load(f"{model}.onnx").graph.input)
                    quantized = runtime_output("q.onnx", inputs)
                    ratio = (
                        divergence(runtime_output(f"{model}.onnx", inputs), quantized)
                        / json.loads(done.stdout)["score"]
                    )
                    widened = model == "text" and recipe is not recipes[-1]
                    self.assertEqual("widened to float" in done.stderr, widened)
                    self.assertTrue(0.95 < ratio < 1.05, ratio)
                    self.result(f"run q.onnx {model}.npz -o y.npy")
                    self.assertLess(divergence(quantized, np.load("y.npy")), 1e-5)


class FileThatStandsAlone(Case):
    def test_it_runs_without_the_float_model_as_it_was_evaluated(self):
        for model in ("mlp", "half", "old", "text", "products", "sliced", "volume"):
            with self.subTest(model):
                self.result(f"run {model}.onnx {model}.npz -o float.npy")
                shutil.copy(f"{model}.onnx", "gone.onnx")
                done = self.result(f"quantize gone.onnx --data {model}.npz -o q.safetensors")
                Path("gone.onnx").unlink()
                self.assertEqual(done["file_bytes"], Path("q.safetensors").stat().st_size)
                self.result(f"run q.safetensors {model}.npz -o evaluated.npy --batch-size 32")
                self.result(f"run q.safetensors {model}.npz -o other.npy --batch-size 7")
                self.assertEqual(np.load("other.npy").tobytes(), np.load("evaluated.npy").tobytes())
                got = divergence(np.load("float.npy").astype(np.float64), np.load("other.npy"))
                self.assertAlmostEqual(got, done["file_score"], delta=done["file_score"] * 1e-4)

    def test_it_scores_exactly_as_the_model_in_memory(self):
        self.result("quantize text.onnx --data text.npz -o q.safetensors --finetune --report report.json")
        report = json.loads(Path("report.json").read_text())
        self.assertEqual(report["chosen"]["drop"], min(report[stage]["drop"] for stage in ("calibrated", "fine_tuned")))

    def test_it_keeps_its_dynamic_axes(self):
        self.result("quantize text.onnx --data text.npz -o q.safetensors")
        info = self.result("info q.safetensors")
        self.assertEqual((info["format"], info["dynamic_axes"]), ("safetensors", ["batch", "time"]))
        timing = self.result("bench q.safetensors --axes batch=3,time=11 --seconds 0.01")
        self.assertEqual(timing["inputs"][0]["shape"], [3, 11])
        longer = {"ids": rng.integers(0, 30, (3, 11))}
        np.savez("longer.npz", **longer)
        self.result("run q.safetensors longer.npz -o y.npy")
        self.assertLess(divergence(runtime_output("text.onnx", longer), np.load("y.npy")), 0.05)

    def test_a_tight_size_takes_fewer_than_four_bits(self):
        quantize = "quantize mlp.onnx --data x.npy -o q.safetensors"
        Path("four.json").write_text('{"others": {"weights": "per_channel_symmetric(4)"}}')
        limit = self.result(f"{quantize} --recipe four.json")["file_bytes"] - 1000
        self.result(f"{quantize} --max-bytes {limit}")
        self.assertLessEqual(Path("q.safetensors").stat().st_size, limit)
        self.assertLess(min(layer["bits"] for layer in self.result("info q.safetensors")["layers"]), 4)
        self.assertLessEqual(self.result(f"{quantize} --max-drop 1%")["drop"], 0.01)

    def test_a_float_one_can_be_analysed_and_quantized(self):
        Path("float.json").write_text('{"others": {"weights": "float32", "activations": "float32"}}')
        self.result("quantize mlp.onnx --data x.npy -o float.safetensors --recipe float.json")
        self.assertEqual(len(self.result("analyze float.safetensors --data x.npy")["layers"]), 2)
        for path in ("q.onnx", "q.safetensors"):
            scores = [
                self.result(f"quantize {model} --data x.npy -o {path}")["score"]
                for model in ("mlp.onnx", "float.safetensors")
            ]
            self.assertEqual(*scores)
        self.refused("quantize q.safetensors --data x.npy -o again.safetensors", 1, "quantized already")

    def test_its_contents_tell_its_format(self):
        self.result("quantize mlp.onnx --data x.npy -o q.safetensors")
        shutil.copy("q.safetensors", "model.bin")
        shutil.copy("mlp.onnx", "misnamed.safetensors")
        self.assertEqual(self.result("info model.bin")["format"], "safetensors")
        self.assertEqual(self.result("info misnamed.safetensors")["format"], "onnx")

    def test_a_damaged_one_is_refused_by_name(self):
        self.result("quantize mlp.onnx --data x.npy -o q.safetensors")
        whole = Path("q.safetensors").read_bytes()
        flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in (0, 8, 300, len(whole) - 1)]
        for damaged in (*flipped, whole[:-1], whole[:100], b""):
            Path("bad.safetensors").write_bytes(damaged)
            for line in ("info bad.safetensors", "run bad.safetensors x.npy -o no.npy", "bench bad.safetensors"):
                self.refused(f"{line} --quiet", 1, "bad.safetensors")
        save_file({"x": np.load("x.npy")}, "tensors.safetensors")
        self.refused("info tensors.safetensors", 1, "tensors.safetensors: it holds tensors, but not a model")


unittest.main()
