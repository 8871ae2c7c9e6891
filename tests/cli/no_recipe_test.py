"""no_recipe_test.py TORSHQ: quantize with no recipe and no budget. ONNX Runtime judges the models that it writes."""

import json
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

PROGRAM = str(Path(sys.argv.pop(1)).resolve())
node = helper.make_node
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, dtype=np.float32)


def save_model(nodes, x, y, weights, element=onnx.TensorProto.FLOAT):
    ports = [[helper.make_tensor_value_info(name, element, shape)] for name, shape in (("x", x), ("y", y))]
    graph = helper.make_graph(nodes, "model", *ports, [numpy_helper.from_array(v, k) for k, v in weights.items()])
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), "float.onnx")


def save_loud_model(batch="batch"):
    gains = np.where(np.arange(32) < 2, 200, 1).astype(np.float32)
    nodes = [
        node("MatMul", ["x", "calm.weight"], ["a"]),
        node("Tanh", ["a"], ["b"]),
        node("Mul", ["b", "gains"], ["c"]),
        node("MatMul", ["c", "loud.weight"], ["y"]),
    ]
    weights = {"calm.weight": normal(32, 32) / 4, "gains": gains, "loud.weight": normal(32, 32) / gains[:, None]}
    save_model(nodes, [batch, 32], [batch, 32], weights)


def decibels(path, x):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    wanted, got = (ort.InferenceSession(file, options).run(None, {"x": x})[0] for file in ("float.onnx", path))
    return 10 * np.log10(np.sum(wanted**2) / np.sum((wanted - got) ** 2))


def ops_that_run(path):
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.optimized_model_filepath = "optimized.onnx"
    ort.InferenceSession(path, options)
    return [each.op_type for each in onnx.load("optimized.onnx").graph.node]


class NoRecipe(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(folder.name)

    def call(self, line, status=0):
        command = [PROGRAM, "quantize", "float.onnx", "--data", "x.npy", *line.split()]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        self.assertEqual(done.returncode, status, done.stderr)
        return done

    def result(self, line):
        return json.loads(self.call(line + " --json").stdout)

    def test_it_mends_what_plain_int8_ruins_and_its_recipe_gives_the_same_file(self):
        save_loud_model()
        np.save("x.npy", normal(256, 32))
        for extension in ("safetensors", "onnx"):
            done = self.result(f"-o chosen.{extension} --save-recipe chosen.json")
            self.assertEqual([change["layer"] for change in done["changes"]], ["loud"])
            self.assertEqual((done["samples"], done["held_out"], done["doubts"]), (64, True, []))
            self.call(f"-o again.{extension} --recipe chosen.json")
            self.assertEqual(Path(f"again.{extension}").read_bytes(), Path(f"chosen.{extension}").read_bytes())
        fresh = normal(256, 32)
        self.assertGreater(decibels("chosen.onnx", fresh), 30)
        self.assertAlmostEqual(decibels("chosen.onnx", fresh), done["snr_db"], delta=2)
        self.assertRegex(self.call("-o chosen.onnx").stdout, "loud +smoothing +some input channels")

        Path("plain.json").write_text("{}")
        plain = self.result("-o plain.onnx --recipe plain.json")
        self.assertEqual((plain["changes"], plain["samples"], plain["held_out"]), ([], 256, False))
        self.assertLess(decibels("plain.onnx", fresh), 12)

    def test_a_fixed_batch_is_held_out_whole_or_not_at_all(self):
        save_loud_model(batch=8)
        np.save("x.npy", normal(40, 32))
        self.assertEqual(self.result("-o q.onnx")["samples"], 8)
        self.assertEqual(self.result("-o q.onnx --calibration x.npy")["samples"], 8)
        np.save("x.npy", normal(8, 32))
        done = self.call("-o q.onnx")
        self.assertIn("too few samples to hold any out", done.stderr)
        self.assertIn("which also calibrated it", done.stdout)

    def test_what_stays_float_is_named_before_the_work(self):
        nodes = [node("Add", ["x", "positions.weight"], ["a"]), node("MatMul", ["a", "fc.weight"], ["y"])]
        weights = {"positions.weight": normal(50, 40), "fc.weight": normal(40, 8)}
        save_model(nodes, ["batch", 50, 40], ["batch", 50, 8], weights)
        np.save("x.npy", normal(16, 50, 40))
        for budget in ("", "--max-drop 0.01"):
            self.assertRegex(self.call(f"-o q.onnx {budget}").stderr.split("calibrating")[0], r"positions.*8\.0 KB")
        save_model([node("Relu", ["x"], ["y"])], ["batch", 50, 40], ["batch", 50, 40], {})
        self.assertIn("nothing to quantize", self.call("-o none.onnx", 1).stderr)
        self.assertFalse(Path("none.onnx").exists())

    def test_fine_tuning_moves_batch_norm_only_if_asked(self):
        nodes = [node("Conv", ["x", "conv.weight"], ["a"]), node("BatchNormalization", ["a", *"gbmv"], ["y"])]
        weight = normal(8, 4, 1, 1)
        statistics = {"m": np.zeros(8, np.float32), "v": (weight**2).sum((1, 2, 3))}
        weights = {"conv.weight": weight, "g": normal(8), "b": normal(8)}
        save_model(nodes, [1, 4, 2, 2], [1, 8, 2, 2], weights | statistics)
        np.save("x.npy", normal(32, 4, 1, 1) + normal(32, 4, 2, 2) / 2)
        Path("four.json").write_text('{"others": {"weights": "per_channel_symmetric(4)"}}')
        ratios = []
        for flag in ("", "--update-batch-norm"):
            self.call(f"-o q.onnx --recipe four.json --finetune --report report.json {flag}")
            report = json.loads(Path("report.json").read_text())
            ratios.append(report["fine_tuned"]["drop"] / report["calibrated"]["drop"])
        self.assertLess(ratios[0], 1.1)
        self.assertGreater(ratios[1], 5)
        self.assertIn("needs --finetune", self.call("-o q.onnx --update-batch-norm", 2).stderr)

    def test_an_onnx_file_is_for_onnxruntime_and_fuses_there_in_f32_and_f16(self):
        nodes = [node("Conv", ["x", "a"], ["c"]), node("Relu", ["c"], ["h"]), node("Conv", ["h", "b"], ["y"])]
        for dtype, element in ((np.float32, onnx.TensorProto.FLOAT), (np.float16, onnx.TensorProto.FLOAT16)):
            weights = {"a": normal(8, 4, 3, 3).astype(dtype), "b": normal(4, 8, 1, 1).astype(dtype)}
            save_model(nodes, ["n", 4, 8, 8], ["n", 4, 6, 6], weights, element)
            np.save("x.npy", normal(32, 4, 8, 8).astype(dtype))
            self.assertEqual(self.result("-o q.onnx")["target"], "onnxruntime")
            self.assertIn("QLinearConv", ops_that_run("q.onnx"))

        Path("plain.json").write_text("{}")
        self.assertIn("runs a convolution in float", self.call("-o q.onnx --recipe plain.json").stderr)
        Path("aimed.json").write_text('{"target": "openvino"}')
        self.assertIn("target is openvino", self.call("-o q.onnx --recipe aimed.json --target tensorrt", 2).stderr)
        self.assertIn("onnxruntime, openvino or tensorrt", self.call("-o q.onnx --target ort", 2).stderr)


unittest.main()
