"""package_test.py ONNX: the installed package as a user meets it. ONNX is a classifier with one input."""

import json
import subprocess
import sys
import tempfile
import unittest
import warnings
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import numpy as np
import torshq

ONNX = Path(sys.argv.pop(1))
COMMAND = Path(sys.executable).with_name("torshq")
model = torshq.load(ONNX)
NAME = model.inputs[0].name
samples = np.random.default_rng(0).standard_normal((96, *model.inputs[0].shape[1:]))
scores = model(samples)
labels = np.arange(96) % scores.shape[1]


def batches():
    return ((samples[at : at + 24], labels[at : at + 24]) for at in range(0, 96, 24))


def snr_db(got):
    return 10 * np.log10(np.sum(scores**2) / np.sum((scores - got) ** 2))


def field(number, *parts):
    """Of a protocol buffer: a small integer, or else texts and other fields."""
    if isinstance(parts[0], int):
        return bytes([number << 3, parts[0]])
    body = b"".join(part.encode() if isinstance(part, str) else part for part in parts)
    return bytes([number << 3 | 2, len(body) & 127 | 128, len(body) >> 7]) + body


def recurrent_model():
    """next = x @ w + h, and y = -next, as ONNX."""
    shape = field(2, field(1, field(1, 1)), field(1, field(1, 8)))
    ports = [
        field(kind, field(1, name), field(2, field(1, field(1, 1), shape)))
        for kind, name in ((11, "x"), (11, "h"), (12, "y"), (12, "next"))
    ]
    nodes = [
        field(1, *(field(1, name) for name in inputs), field(2, output), field(4, op))
        for op, inputs, output in (("MatMul", "xw", "a"), ("Add", "ah", "next"), ("Neg", ["next"], "y"))
    ]
    values = np.random.default_rng(1).standard_normal(64).astype("<f4").tobytes()
    weight = field(5, field(1, 8), field(1, 8), field(2, 1), field(8, "w"), field(9, values))
    return torshq.load(field(1, 8) + field(8, field(2, 17)) + field(7, *nodes, weight, *ports))


class Package(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        warnings.simplefilter("ignore")

    def test_it_needs_only_numpy_and_is_typed(self):
        self.assertEqual([need.split(">")[0] for need in metadata.requires("torshq")], ["numpy"])
        self.assertTrue(Path(torshq.__file__).with_name("py.typed").exists())
        self.assertEqual(subprocess.check_output([COMMAND, "--version"], text=True).split()[1], torshq.__version__)

    def test_it_runs_any_array_as_the_command_does(self):
        np.save(self.folder / "x.npy", samples.astype(np.float32))
        subprocess.run(
            [COMMAND, "run", ONNX, "x.npy", "-q", "-o", "y.npy"], cwd=self.folder, check=True, capture_output=True
        )
        np.testing.assert_array_equal(np.load(self.folder / "y.npy"), scores)
        for given in (samples.tolist(), np.asfortranarray(samples), samples.astype(">f4")):
            np.testing.assert_array_equal(model.run(**{NAME: given})[model.outputs[0].name], scores)
        np.testing.assert_array_equal(torshq.load(ONNX.read_bytes())(samples), scores)
        with ThreadPoolExecutor(3) as pool:
            for got in pool.map(model, [samples] * 6):
                np.testing.assert_array_equal(got, scores)

    def test_errors_name_the_cause(self):
        self.assertRaises(FileNotFoundError, torshq.load, self.folder / "absent.onnx")
        self.assertRaises(torshq.Error, torshq.load, b"no model")
        self.assertRaisesRegex(torshq.Error, "picture", model, picture=samples)
        self.assertRaisesRegex(torshq.Error, NAME, model, samples[0])
        self.assertRaisesRegex(TypeError, "not numbers", model, "text")
        self.assertRaisesRegex(TypeError, "takes 1 inputs", model, samples, samples)
        self.assertRaisesRegex(ValueError, "no batches", torshq.quantize, model, iter(()))
        self.assertRaisesRegex(ValueError, "max_drop", torshq.quantize, model, samples, max_drop=-1)
        self.assertRaisesRegex(TypeError, "higher_is_better", torshq.quantize, model, samples, metric=np.subtract)
        self.assertRaisesRegex(torshq.Error, "no recipe meets", torshq.quantize, model, samples, max_bytes=1)

    def test_it_quantizes_from_a_generator_that_reuses_its_array(self):
        def reusing():
            array = np.empty_like(samples[:24], np.float32)
            for x, _ in batches():
                array[:] = x
                yield array

        small, report = torshq.quantize(ONNX, reusing())
        np.testing.assert_array_equal(small(samples), torshq.quantize(model, [x for x, _ in batches()]).model(samples))
        self.assertTrue(25 < snr_db(small(samples)) < 80)
        self.assertLess(report.data["chosen"]["bytes"], report.data["original"]["bytes"] / 2)
        small.save(self.folder / "модель.safetensors")
        np.testing.assert_array_equal(torshq.load(self.folder / "модель.safetensors")(samples), small(samples))
        small.save(self.folder / "small.onnx")
        self.assertGreater(snr_db(torshq.load(self.folder / "small.onnx")(samples)), 25)
        self.assertRegex(report._repr_html_(), r'^<iframe sandbox srcdoc="&lt;[^"<]+" style')

    def test_a_metric_is_a_function_of_samples_or_of_batches(self):
        def surprise(output, target):
            return np.log(np.exp(output).sum(1)) - output[np.arange(len(target)), target]

        built_in = torshq.analyze(model, batches(), metric="cross_entropy").data
        drops = [[trial["drop"] for trial in layer["trials"]] for layer in built_in["layers"]]
        self.assertGreater(np.max(drops), 1e-4)
        for metric in (surprise, lambda output, target: surprise(output, target).mean()):
            own = torshq.analyze(model, batches(), metric=metric, higher_is_better=False).data
            np.testing.assert_allclose(
                [[t["drop"] for t in layer["trials"]] for layer in own["layers"]], drops, atol=1e-6
            )

        stages = set()
        small, report = torshq.quantize(
            model,
            batches(),
            metric=surprise,
            higher_is_better=False,
            max_drop=0.01,
            progress=lambda s, *_: stages.add(s),
        )
        self.assertAlmostEqual(report.data["chosen"]["score"], surprise(small(samples), labels).mean(), 5)
        self.assertIn("searching", stages)
        self.assertIn("surprise", repr(report))
        report.save(self.folder / "report.json")
        self.assertEqual(json.loads((self.folder / "report.json").read_text()), report.data)

    def test_an_exception_in_a_function_stops_the_job(self):
        calls = []

        def fails_later(output, _):
            calls.append(1)
            return output[:, 0] if len(calls) < 20 else 1 / 0

        def interrupts(*_):
            raise KeyboardInterrupt

        self.assertRaises(
            ZeroDivisionError, torshq.analyze, model, batches(), metric=fails_later, higher_is_better=True
        )
        self.assertEqual(len(calls), 20)
        self.assertRaises(KeyboardInterrupt, torshq.quantize, model, samples, progress=interrupts)
        np.testing.assert_array_equal(model(samples), scores)

    def test_a_metric_gives_a_score_for_each_sample(self):
        for wrong in (lambda *_: np.ones(3), lambda output, _: output.mean(0), lambda output, _: output[1:, 0]):
            with self.assertRaisesRegex(torshq.Error, "for 24 samples"):
                torshq.quantize(model, batches(), metric=wrong, higher_is_better=True, recipe={})

    def test_state_is_named_by_a_keyword_and_saved(self):
        cell, signal = recurrent_model(), {"x": np.random.default_rng(2).standard_normal((40, 8))}
        self.assertRaisesRegex(torshq.Error, "give state={'next': 'h'}$", torshq.quantize, cell, signal)
        self.assertRaisesRegex(torshq.Error, 'no output "z"', torshq.analyze, cell, signal, state={"z": "h"})
        self.assertRaisesRegex(TypeError, "mapping", torshq.quantize, cell, signal, state="next=h")
        self.assertRaisesRegex(ValueError, "steps", torshq.quantize, cell, signal, steps="files")
        self.assertRaisesRegex(torshq.Error, "needs state", torshq.quantize, model, samples, steps="samples")
        self.assertRaisesRegex(torshq.Error, 'no input "z"', torshq.quantize, model, samples, mask="z")
        self.assertRaisesRegex(torshq.Error, "no axis 7", torshq.quantize, model, samples, sample_axes={NAME: 7})
        small = torshq.quantize(cell, signal, state={"next": "h"}, steps="samples", recipe={}).model
        small.save(self.folder / "cell.safetensors")
        said = subprocess.check_output(
            [COMMAND, "compile", "cell.safetensors", "-q", "-o", "c.c"], cwd=self.folder, text=True
        )
        self.assertRegex(said, "state +h:")

    def test_a_warning_is_pythons(self):
        with self.assertWarnsRegex(UserWarning, "no use for.*spare"):
            torshq.quantize(model, {NAME: samples, "spare": labels})


if __name__ == "__main__":
    unittest.main()
