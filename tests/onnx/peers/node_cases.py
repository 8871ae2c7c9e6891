"""Writes the onnx package's node tests as FOLDER/NAME/{model.onnx,input_N.pb,output_N.pb,tolerance}."""

import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator


def write_case(folder, model, inputs, outputs, rtol, atol):
    """A value that is not a tensor has no file. Such a model must be refused."""
    folder.mkdir(parents=True, exist_ok=True)
    if model is not None:
        onnx.save(model, folder / "model.onnx")
    (folder / "tolerance").write_text(f"{rtol} {atol}\n")
    for kind, values in (("input", inputs), ("output", outputs)):
        for position, value in enumerate(values):
            is_array = isinstance(value, (np.ndarray, np.generic))
            proto = numpy_helper.from_array(np.asarray(value)) if is_array else value
            if isinstance(proto, onnx.TensorProto):
                (folder / f"{kind}_{position}.pb").write_bytes(proto.SerializeToString())


def main():
    from onnx.backend.test.case.node import collect_testcases

    np.random.seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    for case in cases:
        if any(node.op_type.startswith(("Random", "Bernoulli")) for node in case.model.graph.node):
            continue  # it expects NumPy's own draws
        inputs, outputs = case.data_sets[0]
        if [node.op_type for node in case.model.graph.node] == ["DFT"]:
            # Computed in float32, the stored results have errors beyond their own tolerance.
            names = [port.name for port in case.model.graph.input]
            feed = dict(zip(names, [inputs[0].astype(np.float64), *inputs[1:]], strict=True))
            outputs = [ReferenceEvaluator(case.model).run(None, feed)[0].astype(outputs[0].dtype)]
        write_case(Path(sys.argv[1]) / case.name, case.model, inputs, outputs, case.rtol, case.atol)


if __name__ == "__main__":
    main()
