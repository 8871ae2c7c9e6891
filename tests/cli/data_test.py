"""data_test.py TORSHQ: data as models really have it, the progress bar and interrupts."""

import contextlib
import json
import os
import pty
import signal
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
rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, dtype=np.float32)


def node(op, inputs, outputs, **attributes):
    return helper.make_node(op, inputs.split(","), outputs.split(","), **attributes)


def ports(shapes):
    integers = ("rate", "attention_mask", "real")
    kind = onnx.TensorProto
    return [helper.make_tensor_value_info(n, kind.INT64 if n in integers else kind.FLOAT, s) for n, s in shapes.items()]


def save_model(nodes, inputs, outputs, **weights):
    constants = [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()]
    graph = helper.make_graph(nodes, "model", ports(inputs), ports(outputs), constants)
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), "m.onnx")


def save_projection(*axes):
    save_model(
        [node("MatMul", "x,fc.weight", "y")], {"x": [*axes, 8]}, {"y": [*axes, 8]}, **{"fc.weight": normal(8, 8)}
    )


def save_recurrence(*axes):
    """An RNN over the first axis."""
    nodes = [node("RNN", "x,W,R", "o", hidden_size=8), node("Squeeze", "o,one", "h"), node("MatMul", "h,U", "y")]
    weights = {"W": normal(1, 8, 4) * 0.3, "R": normal(1, 8, 8) * 0.3, "U": normal(8, 4), "one": [1]}
    save_model(nodes, {"x": [*axes, 4]}, {"y": [*axes, 4]}, **weights)


def save_detector():
    """With the ports of a voice detector: no axis has a name, the state has its samples second, and the rate none."""
    nodes = [
        node("Cast", "rate", "gain", to=onnx.TensorProto.FLOAT),
        node("MatMul", "x,W", "a"),
        node("Mul", "state,half", "kept"),
        node("Add", "a,kept", "next"),
        node("ReduceSum", "next,first", "b", keepdims=0),
        node("Mul", "b,gain", "y"),
    ]
    inputs = {"x": [None, None], "state": [2, None, 8], "rate": []}
    save_model(nodes, inputs, {"y": [None, 8], "next": [2, None, 8]}, W=normal(4, 8), half=np.float32(0.9), first=[0])


def reference(path="m.onnx", **inputs):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return ort.InferenceSession(path, options).run(None, inputs)


def streamed(calls, path="m.onnx"):
    state, outputs = np.zeros((2, len(calls[0]), 8), np.float32), []
    for x in calls:
        y, state = reference(path, x=x, state=state, rate=np.array(2))
        outputs.append(y)
    return np.stack(outputs)


def divergence(expected, got):
    return np.sum((expected - got) ** 2) / np.sum(expected**2)


class Case(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.addCleanup(os.chdir, os.getcwd())
        os.chdir(folder.name)
        Path("int8.json").write_text("{}")

    def call(self, line, status=0):
        done = subprocess.run([PROGRAM, *line.split(), "--json", "-q"], capture_output=True, text=True, check=False)
        self.assertEqual(done.returncode, status, f"{line}\n{done.stderr}")
        return dict(json.loads(done.stdout or "{}"), errors=done.stderr)

    def quantize(self, options, status=0):
        return self.call(f"quantize m.onnx -o q.onnx --recipe int8.json {options}", status)

    def refused(self, options, words, status=1):
        self.assertIn(words, self.quantize(options, status)["errors"])

    def outputs(self, options):
        self.call(f"run m.onnx {options} -o y.npz")
        return np.load("y.npz")["y"]


class Files(Case):
    def test_every_file_counts_whatever_its_shape(self):
        save_projection("batch", "time")
        Path("data").mkdir()
        loud = normal(5, 9, 8) * 30
        np.save("data/2.npy", normal(40, 3, 8))
        np.savez("data/10.npz", x=loud)
        for name in ("._2.npy", "notes.txt"):
            Path("data", name).write_text("no tensors")
        for options in ("--data data", "--data data/2.npy --data data/10.npz"):
            result = self.quantize(options)
            self.assertEqual(result["samples"], 45)
            self.assertLess(divergence(reference(x=loud)[0], reference("q.onnx", x=loud)[0]), 1e-3)
        result = self.quantize("--data data/10.npz --calibration data")
        self.assertLess(result["score"], 1e-3)
        self.assertIn('"notes.txt" is left out', result["errors"])
        self.assertIn("taken for data", self.call("quantize m.onnx --data data -o data/q.safetensors", 2)["errors"])
        np.savez("labelled.npz", x=loud, target=loud)
        self.refused("--data data --data labelled.npz", "only one of")
        Path("empty").mkdir()
        self.refused("--data empty", "holds no .npz")

    def test_infinity_is_refused(self):
        save_recurrence("time", "batch")
        x = normal(6, 4, 4)
        x[5, 2, 1] = -np.inf
        np.savez("x.npz", x=x)
        self.refused("--data x.npz", '"x" has an infinity in sample 2')

    def test_padding_is_left_out_by_name(self):
        for mask, options, is_left_out in (
            ("attention_mask", "", True),
            ("attention_mask", "--mask none", False),
            ("real", "--mask real", True),
        ):
            with self.subTest(mask=mask, options=options):
                shape = ["batch", "time", 8]
                save_model([node("MatMul", "x,W", "y")], {"x": shape, mask: shape[:2]}, {"y": shape}, W=normal(8, 8))
                x, real = normal(16, 6, 8), np.ones((16, 6), np.int64)
                x[:, 4:], real[:, 4:] = 1000, 0
                np.savez("x.npz", x=x, **{mask: real})
                self.quantize(f"--data x.npz {options}")
                expected, got = (reference(path, x=x, **{mask: real})[0][:, :4] for path in ("m.onnx", "q.onnx"))
                self.assertEqual(divergence(expected, got) < 1e-3, is_left_out)


class SampleAxes(Case):
    def test_time_is_never_cut_whatever_its_name(self):
        x = normal(40, 6, 4)
        np.savez("x.npz", x=x)
        for axes in (("time", "batch"), (None, None), ("batch", "sequence_or_not"), ("batch", "other"), (40, "n")):
            with self.subTest(axes):
                save_recurrence(*axes)
                result = self.quantize("--data x.npz")
                written = divergence(reference(x=x)[0], reference("q.onnx", x=x)[0])
                self.assertAlmostEqual(result["score"] / written, 1, delta=0.05)
                is_whole = axes[1] == "sequence_or_not"
                self.assertEqual(result["samples"], 1 if is_whole else 6)
                self.assertEqual("--sample-axis" in result["errors"], is_whole)
                if is_whole:
                    self.refused("--data x.npz --batch-size 4", "the model mixes the entries along axis 0")
                cut = self.outputs("x.npz --batch-size 4" + (" --sample-axis 1" if is_whole else ""))
                np.testing.assert_allclose(cut, reference(x=x)[0], atol=1e-4)

    def test_a_range_of_the_whole_batch_does_not_hide_the_samples(self):
        nodes = [
            node("ReduceMax", "x", "top", keepdims=0),
            node("Div", "top,levels", "step"),
            node("QuantizeLinear", "x,step", "q"),
            node("DequantizeLinear", "q,step", "y"),
        ]
        save_model(nodes, {"x": [None, 8]}, {"y": [None, 8]}, levels=np.float32(255))
        x = np.abs(normal(3, 8)) * np.float32([[8], [1], [1]])
        np.save("x.npy", x)
        np.testing.assert_allclose(self.outputs("x.npy --batch-size 2"), x, atol=0.1)

    def test_a_fixed_axis_is_asked_for(self):
        save_recurrence(10, 1)
        np.savez("x.npz", x=normal(10, 6, 4))
        self.refused("--data x.npz", "if axis 1 holds samples, say so with --sample-axis")
        self.assertEqual(self.quantize("--data x.npz --sample-axis x=1")["samples"], 6)
        self.refused("--data x.npz --sample-axis x=3", "no axis 3")
        self.refused("--data x.npz --sample-axis z=0", 'no input "z"; it has "x"')
        self.refused("--data x.npz --sample-axis x", "an axis or none", 2)

    def test_an_extra_axis_counts_calls(self):
        save_projection(3)
        x = normal(20, 3, 8)
        np.save("x.npy", x)
        self.assertEqual(self.quantize("--data x.npy")["samples"], 20)
        np.testing.assert_allclose(self.outputs("x.npy"), [reference(x=one)[0] for one in x], atol=1e-5)

    def test_scalars_and_state_that_is_given(self):
        save_detector()
        inputs = {"x": normal(40, 4), "state": normal(2, 40, 8)}
        for rate in (2, [2], 2.0, np.full(40, 2)):
            np.savez("x.npz", **inputs, rate=rate)
            expected = reference(**inputs, rate=np.array(2))[0]
            np.testing.assert_allclose(self.outputs("x.npz --batch-size 7"), expected, atol=1e-4)
        result = self.quantize("--data x.npz")
        self.assertEqual(result["samples"], 40)
        self.assertIn("--state next=state", result["errors"])
        np.savez("x.npz", **inputs, rate=np.arange(40))
        self.refused("--data x.npz", "a file of its own")


class State(Case):
    def setUp(self):
        super().setUp()
        save_detector()

    def test_each_file_is_a_stream_of_its_samples(self):
        streams = normal(30, 4), normal(11, 4)
        Path("data").mkdir()
        for name, x in zip(("9", "10"), streams):
            np.savez(f"data/{name}.npz", x=x, rate=2)
        expected, state = np.concatenate([streamed(x[:, None]) for x in streams]), "--state next=state"
        np.testing.assert_allclose(self.outputs(f"data {state}"), expected, atol=1e-4)
        result = self.quantize(f"--data data {state} --outputs y")
        written = np.concatenate([streamed(x[:, None], "q.onnx") for x in streams])
        self.assertAlmostEqual(result["score"] / divergence(expected, written), 1, delta=0.05)
        for more in ("", "--finetune", "--max-drop 1%", "--report report.json"):
            self.assertLess(self.call(f"quantize m.onnx -o q.onnx --data data {state} {more}")["score"], 0.01)
        self.refused("--data data", "--state next=state")
        self.refused(f"--data data {state} --batch-size 4", "leave out --batch-size")
        self.refused("--data data --state y=state", "cannot be carried")
        self.refused("--data data --state next", "an output and an input", 2)

    def test_state_is_saved_and_then_need_not_be_told(self):
        x = normal(30, 4)
        np.savez("x.npz", x=x, rate=2)
        np.savez("call.npz", x=x[:1], state=normal(2, 1, 8), rate=2)
        for name in ("q.onnx", "q.safetensors"):
            self.call(f"quantize m.onnx -o {name} --data x.npz --state next=state")
            self.call(f"compile {name} -o net.c --inputs call.npz")
            self.assertIn("NET_INPUTS 2", Path("net.h").read_text())
            self.call(f"compile {name} -o net.c --inputs call.npz --state none")
            self.assertIn("NET_INPUTS 3", Path("net.h").read_text())
        declaring = onnx.load("m.onnx")
        helper.set_model_props(declaring, {"torshq.state": '{"next": "state"}'})
        onnx.save(declaring, "m.onnx")
        np.testing.assert_allclose(self.outputs("x.npz --steps samples"), streamed(x[:, None]), atol=1e-4)
        self.assertLess(self.quantize("--data x.npz")["score"], 0.01)
        self.call("analyze m.onnx --data x.npz")
        self.refused("--data x.npz --state none", "--state next=state")
        self.refused("--data x.npz --state none --steps files", "needs --state", 2)

    def test_a_setting_that_the_model_branches_on_is_compiled_in(self):
        branches = {
            f"{name}_branch": helper.make_graph([node(op, "x", name)], name, [], ports({name: [1, 4]}))
            for name, op in (("then", "Neg"), ("else", "Abs"))
        }
        nodes = [node("Equal", "rate,usual", "is_usual"), node("If", "is_usual", "y", **branches)]
        save_model(nodes, {"rate": [], "x": [1, 4]}, {"y": [1, 4]}, usual=16000)
        np.savez("call.npz", x=normal(1, 4), rate=16000)
        self.assertIn("--fix rate=16000", self.call("compile m.onnx -o net.c --inputs call.npz", 1)["errors"])
        for rate, op in ((16000, "neg"), (8000, "abs")):
            self.call(f"compile m.onnx -o net.c --fix rate={rate}")
            self.assertRegex(Path("net.h").read_text(), rf'rate = {rate} \*/\n#define NET_INPUTS 1\n.*"x"')
            self.assertIn(f"/* {op} ", Path("net.c").read_text())
        self.assertIn("not one integer", self.call("compile m.onnx -o net.c --fix x=1", 1)["errors"])
        self.assertIn("a whole number", self.call("compile m.onnx -o net.c --fix rate=high", 2)["errors"])

    def test_whole_sequences_are_not_taken_for_steps(self):
        inputs, outputs = {"x": ["time", "batch", 4], "h": [1, "batch", 8]}, {"y": ["time", 1, "batch", 8]}
        rnn = node("RNN", "x,W,R,,,h", "y,next", hidden_size=8)
        save_model([rnn], inputs, outputs | {"next": inputs["h"]}, W=normal(1, 8, 4), R=normal(1, 8, 8))
        np.savez("x.npz", x=normal(6, 5, 4))
        self.refused("--data x.npz --state next=h", "--steps")
        self.assertIn("no state is carried", self.quantize("--data x.npz --state next=h --steps files")["errors"])

    def test_streams_side_by_side(self):
        calls = normal(3, 5, 4)
        np.savez("calls.npz", x=calls, rate=2)
        np.testing.assert_allclose(self.outputs("calls.npz --state next=state"), streamed(calls), atol=1e-4)
        Path("data").mkdir()
        for number, x in enumerate(calls):
            np.savez(f"data/{number}.npz", x=x, rate=2)
        self.refused("--data data --state next=state", "--steps samples for the one, or --steps files")
        np.testing.assert_allclose(self.outputs("data --state next=state --steps files"), streamed(calls), atol=1e-4)
        apart = np.concatenate([streamed(x[:, None]) for x in calls])
        np.testing.assert_allclose(self.outputs("data --state next=state --steps samples"), apart, atol=1e-4)


class Info(Case):
    def test_layers_come_from_the_graph(self):
        nodes = [
            node("Reshape", "x,shape", "image"),
            node("Conv", "image,conv.weight", "a", group=2, dilations=[2]),
            node("Transpose", "a", "b", perm=[2, 0, 1]),
            node("GRU", "b,gru.W,gru.R", ",c", hidden_size=5, direction="bidirectional"),
            node("ArgMax", "c", "ids", keepdims=0),
            node("Gather", "words.weight,ids", "d"),
            node("MatMul", "d,fc.weight", "e"),
            node("Flatten", "e", "f", axis=2),
            node("Gemm", "f,head.weight", "g", transB=1),
            node("MatMul", "left.weight,g", "y"),
        ]
        shapes = {"conv.weight": (6, 2, 3), "gru.W": (2, 15, 6), "gru.R": (2, 15, 5), "words.weight": (2, 7)}
        shapes |= {"fc.weight": (7, 9), "head.weight": (3, 9), "left.weight": (2, 5)}
        weights = {name: normal(*shape) for name, shape in shapes.items()}
        save_model(nodes, {"x": ["batch", "length"]}, {"y": [2, 3]}, shape=[1, 4, 11], **weights)
        of_a_run = self.call("info m.onnx --axes length=44")["layers"]
        self.assertEqual(len(of_a_run), 11)
        self.assertEqual(self.call("info m.onnx")["layers"], of_a_run)


class LongWork(Case):
    def test_a_terminal_shows_a_bar_with_the_time_left(self):
        save_projection("batch")
        np.save("x.npy", normal(100000, 8))
        reader, terminal = pty.openpty()
        command = [PROGRAM, *"quantize m.onnx --data x.npy --batch-size 1 -o q.onnx".split()]
        with subprocess.Popen(command, stderr=terminal) as program:
            os.close(terminal)
            shown = b""
            with contextlib.suppress(OSError):
                while b" left" not in shown and (more := os.read(reader, 256)):
                    shown += more
            program.send_signal(signal.SIGTERM)
        os.close(reader)
        self.assertRegex(shown.decode(), r"\r[a-z ]+ \[[=> ]{20}\] \d+ of \d+, \d+:\d\d left")
        self.assertEqual(program.returncode, -signal.SIGTERM)
        self.assertEqual(sorted(os.listdir()), ["int8.json", "m.onnx", "x.npy"])

    def test_an_interrupt_while_writing_leaves_no_temporary_file(self):
        save_model([node("Expand", "x,shape", "y")], {"x": [1]}, {"y": [None]}, shape=[1 << 22])
        np.save("x.npy", normal(1))
        before = set(os.listdir())
        with subprocess.Popen([PROGRAM, *"run m.onnx x.npy -o y.npz -q".split()], stdout=subprocess.DEVNULL) as program:
            while set(os.listdir()) == before and program.poll() is None:
                pass
            program.send_signal(signal.SIGTERM)
        self.assertEqual(set(os.listdir()) - before, {"y.npz"})
        self.assertEqual(np.load("y.npz")["y"].size, 1 << 22)


unittest.main()
