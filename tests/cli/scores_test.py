"""scores_test.py TORSHQ: no score misleads. ONNX Runtime says what the written models really do."""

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


def save_model(nodes, shape, outputs, **weights):
    def port(name, shape):
        element = onnx.TensorProto.INT64 if name == "label" else onnx.TensorProto.FLOAT
        return helper.make_tensor_value_info(name, element, ["batch", *shape])

    constants = [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()]
    graph = helper.make_graph(nodes, "model", [port("x", shape)], [port(*o) for o in outputs.items()], constants)
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), "float.onnx")


def save_classifier():
    """It wants inputs from 0 to 1."""
    weight = normal(16, 10)
    save_model([node("Gemm", ["x", "W", "b"], ["y"])], [16], {"y": [10]}, W=weight, b=-weight.sum(0) / 2)
    x = rng.random((400, 16), np.float32)
    return x, outputs_of("float.onnx", x)[0].argmax(1)


def outputs_of(path, x):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return ort.InferenceSession(path, options).run(None, {"x": x})


def divergence(expected, got):
    return np.sum((expected - got) ** 2, dtype=float) / np.sum(expected**2, dtype=float)


def setUpModule():
    folder = tempfile.TemporaryDirectory()
    unittest.addModuleCleanup(folder.cleanup)
    unittest.addModuleCleanup(os.chdir, os.getcwd())
    os.chdir(folder.name)
    Path("four.json").write_text('{"others": {"weights": "per_channel_symmetric(4)"}}')


class Scores(unittest.TestCase):
    def torshq(self, options, status=0, command="quantize float.onnx -o q.onnx", **data):
        """The JSON, or after a failure the message."""
        np.savez("data.npz", **data)
        words = f"{command} --data data.npz --json --quiet {options}".split()
        done = subprocess.run([PROGRAM, *words], capture_output=True, text=True, check=False)
        self.assertEqual(done.returncode, status, done.stderr)
        if status != 0:
            return done.stderr
        result = json.loads(done.stdout)
        for doubt in result["doubts"]:
            self.assertEqual(done.stderr.count(doubt), 1)
        return result

    def doubts(self, options, **data):
        return "\n".join(self.torshq(options, **data)["doubts"])

    def test_a_budget_covers_a_quiet_output_with_a_mask(self):
        nodes = [
            node("MatMul", ["x", "W"], ["y"]),
            node("MatMul", ["x", "U"], ["l"]),
            node("Where", ["allowed", "l", "fill"], ["z"]),
        ]
        weights = {"W": normal(64, 64) * 100, "U": normal(64, 16), "allowed": np.arange(16) < 15}
        save_model(nodes, [64], {"y": [64], "z": [16]}, **weights, fill=np.float32(-1e9))
        x = normal(256, 64)
        result = self.torshq("--max-drop 0.001", x=x)
        (y, z), (got_y, got_z) = outputs_of("float.onnx", x), outputs_of("q.onnx", x)
        true = [divergence(y, got_y), divergence(z[:, :15], got_z[:, :15])]
        self.assertLess(max(true), 0.001)
        self.assertEqual(([output["output"] for output in result["outputs"]], result["doubts"]), (["y", "z"], []))
        np.testing.assert_allclose([output["score"] for output in result["outputs"]], true, rtol=0.02)

        own = [output["score"] for output in self.torshq("--recipe four.json", x=x)["outputs"]]
        self.assertEqual(self.torshq("--recipe four.json --outputs z", x=x)["score"], own[1])
        weighted = self.torshq("--recipe four.json --outputs y=3,z", x=x)["score"]
        self.assertAlmostEqual(weighted, (3 * own[0] + own[1]) / 4)
        self.assertIn('it has "y", "z"', self.torshq("--outputs w", 1, x=x))
        for misuse in ("--outputs y=0", "--outputs y,", "--class-axis first", "--output-kind scores"):
            self.assertIn(misuse.split()[0], self.torshq(misuse, 2, x=x))

    def test_labels_as_an_output(self):
        nodes = [
            node("MatMul", ["x", "W"], ["l"]),
            node("Softmax", ["l"], ["p"]),
            node("ArgMax", ["p"], ["label"], axis=1, keepdims=0),
        ]
        save_model(nodes, [16], {"label": [], "p": [10]}, W=normal(16, 10))
        x = normal(256, 16)
        labels = outputs_of("float.onnx", x)[0]
        score = self.torshq("--recipe four.json --metric agreement", x=x)["score"]
        self.assertAlmostEqual(score, np.mean(labels == outputs_of("q.onnx", x)[0]), delta=0.005)
        self.assertEqual(self.torshq("", x=x, target=labels)["float_score"], 1)

    def test_classes_first(self):
        for stride, side in ((1, 10), (2, 5)):
            nodes = [node("Conv", ["x", "W"], ["y"], pads=[1] * 4, strides=[stride] * 2)]
            save_model(nodes, [3, 10, 10], {"y": [5, side, side]}, W=normal(5, 3, 3, 3))
            x = normal(32, 3, 10, 10)
            labels = outputs_of("float.onnx", x)[0].argmax(1)
            self.assertGreater(self.torshq("", x=x, target=labels)["float_score"], 0.999)
            if stride == 2:
                self.assertIn("--class-axis", self.torshq("--metric agreement", 1, x=x))
            told = "--class-axis 1" if stride == 2 else "--metric agreement"
            score = self.torshq(f"--recipe four.json {told}", x=x)["score"]
            self.assertAlmostEqual(score, np.mean(labels == outputs_of("q.onnx", x)[0].argmax(1)), delta=0.005)

    def test_float_one_hot_targets_are_labels(self):
        x, labels = save_classifier()
        one_hot = np.eye(10, dtype=np.float32)[labels]
        result = self.torshq("--max-drop 0.03", x=x, target=one_hot)
        self.assertEqual((result["metric"], result["float_score"], result["doubts"]), ("accuracy", 1, []))
        self.assertIn("look like labels", self.doubts("--max-drop 0.03 --metric mse", x=x, target=one_hot))

    def test_data_that_cannot_vouch_for_a_budget(self):
        x, labels = save_classifier()
        for budget in ("--max-drop 0.03", ""):
            self.assertIn("scaled as in training", self.doubts(budget, x=x * 255, target=labels))
            self.assertIn("chance", self.doubts(budget, x=x, target=np.roll(labels, 1)))
            self.assertIn("constant", self.doubts(budget, x=np.ones_like(x)))
        self.assertEqual(self.doubts("", x=x, target=np.roll(labels, 1)).count("chance"), 1)
        self.assertIn("chance", self.doubts("", command="analyze float.onnx", x=x, target=np.roll(labels, 1)))
        for samples in (8, 32):
            result = self.torshq("--max-drop 0.01", x=x[:samples], target=labels[:samples])
            self.assertIn(f"{samples} samples are too few", result["doubts"][-1])
            self.assertGreater(result["drop_interval"][1], 3 / samples)
        x[70, 3] = np.inf
        self.assertIn("an infinity in sample 70", self.torshq("--max-drop 0.03", 1, x=x, target=labels))

    def test_a_search_gives_a_dynamic_range_where_an_outlier_ruins_a_static_one(self):
        x, labels = save_classifier()
        x[0, 3] = -9999
        result = self.torshq("--max-drop 0.05 --target torshq", x=x, target=labels)
        self.assertIn("dynamic", result["layers"][0]["precision"])
        self.assertGreater(np.mean(outputs_of("q.onnx", x)[0].argmax(1) == labels), 0.94)

    def test_the_score_holds_in_a_runtime_that_rounds_biases(self):
        first, bias = normal(8, 4, 3, 3), normal(8)
        first[0], bias[0] = first[0] * 1e-7, 9
        nodes = [node("Conv", ["x", "W", "b"], ["c"]), node("Relu", ["c"], ["h"]), node("Conv", ["h", "U"], ["y"])]
        save_model(nodes, [4, 8, 8], {"y": [4, 6, 6]}, W=first, b=bias, U=normal(4, 8, 1, 1))
        x = normal(32, 4, 8, 8)
        for inputs, zero_type in (("per_tensor_affine(8)", np.uint8), ("per_tensor_symmetric(8)", np.int8)):
            Path("recipe.json").write_text(json.dumps({"others": {"activations": inputs}}))
            result = self.torshq("--recipe recipe.json", x=x)
            optimized = ort.InferenceSession("q.onnx").run(None, {"x": x})[0]
            self.assertLess(divergence(outputs_of("float.onnx", x)[0], optimized), 1.5 * result["score"])
            graph = onnx.load("q.onnx").graph
            constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
            zeros = [constants[each.input[2]] for each in graph.node if each.op_type == "QuantizeLinear"]
            self.assertEqual([zero.dtype for zero in zeros], [zero_type] * 2)


if __name__ == "__main__":
    unittest.main()
