"""Running an exported file in each target's runtime, and seeing what became of its layers."""

import collections

import numpy as np
import onnx
import onnxruntime as ort
import openvino
from onnx import numpy_helper

BATCH = 2
INTEGER_PRODUCTS = ("QGemm", "QLinearMatMul", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "MatMulNBits")
# OpenVINO otherwise computes floats in bf16 where the processor can, and rounds the inputs of weight-only layers.
EXACT_OPENVINO = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0}
core = openvino.Core()


def in_batches(run, x):
    return np.concatenate([run(x[at : at + BATCH]) for at in range(0, len(x), BATCH)])


def in_onnxruntime(path, x, optimized=True):
    """The outputs, and the count of each op that ran."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.optimized_model_filepath = f"{path}.optimized"
    if not optimized:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(path, options)
    ops = collections.Counter(node.op_type for node in onnx.load(f"{path}.optimized").graph.node)
    return in_batches(lambda batch: session.run(None, {"x": batch})[0], x), ops


def in_openvino(path, x, settings=None):
    """The outputs, and the count of each kind of layer that ran on integers."""
    model = core.read_model(path)
    model.reshape([BATCH, *x.shape[1:]])
    compiled = core.compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": 1, **(settings or {})})
    facts = [op.get_rt_info() for op in compiled.get_runtime_model().get_ops()]
    kinds = [fact["layerType"].astype(str) for fact in facts if fact["runtimePrecision"].astype(str) in ("u8", "i8")]
    return in_batches(lambda batch: compiled(batch)[0].copy(), x), collections.Counter(kinds)


def check_rules_of_tensorrt(model):
    """Those of its developer guide, on explicit quantization."""
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    readers = {name: node for node in model.graph.node for name in node.input}
    assert [opset.domain for opset in model.opset_import] == [""]
    for node in model.graph.node:
        assert node.op_type not in ("DynamicQuantizeLinear", "MatMulInteger", "ConvInteger", "QLinearConv")
        if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
            continue
        attributes = {attribute.name: attribute.i for attribute in node.attribute}
        scale = numpy_helper.to_array(constants[node.input[1]])
        assert scale.dtype == np.float32
        assert (scale > 0).all()
        if len(node.input) > 2:
            zero = numpy_helper.to_array(constants[node.input[2]])
            assert zero.dtype == np.int8
            assert not zero.any()
        codes = constants.get(node.input[0]) if node.op_type == "DequantizeLinear" else None
        if codes is None:
            assert scale.size == 1, "an activation has one scale"
        elif "block_size" in attributes:
            assert (codes.data_type, len(codes.dims)) == (onnx.TensorProto.INT4, 2)
            assert attributes["block_size"] in (64, 128)
            assert codes.dims[attributes["axis"]] % attributes["block_size"] == 0
        else:
            assert codes.data_type == onnx.TensorProto.INT8, "a bias stays float, and int4 needs blocks"
            output_axis = {"Conv": 0, "ConvTranspose": 1}.get(readers[node.output[0]].op_type)
            assert scale.size == 1 or output_axis in (None, attributes["axis"])
