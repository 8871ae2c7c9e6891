"""Writes small models that ONNX's node tests lack, with ONNX Runtime's results, in the layout of node_cases.py.

They have old opsets, local functions, that runtime's own ops, and the forms that its quantizers write.
"""

import logging
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from node_cases import write_case
from onnx import helper, numpy_helper
from onnxruntime import quantization

RANDOM = np.random.default_rng(0)
FOLDER = Path(sys.argv[1])


def normal(*shape):
    return RANDOM.standard_normal(shape, dtype=np.float32)


def codes(*shape, low=0, high=256, dtype=np.uint8):
    return RANDOM.integers(low, high, shape).astype(dtype)


def floats(values):
    return np.array(values, np.float32)


def ints(values):
    return np.array(values, np.int32)


def node(op, inputs, outputs="y", **attributes):
    """An op that begins with a dot is one of ONNX Runtime's."""
    domain = "com.microsoft" if op[0] == "." else attributes.pop("domain", "")
    return helper.make_node(op.lstrip("."), inputs.split(","), outputs.split(","), domain=domain, **attributes)


def model_of(nodes, inputs, stored=None, opset=17, functions=()):
    """Its outputs are those of the last node."""
    ports = [
        helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape) for k, v in inputs.items()
    ]
    outputs = [helper.make_empty_tensor_value_info(name) for name in nodes[-1].output if name]
    tensors = [numpy_helper.from_array(np.asarray(v), k) for k, v in (stored or {}).items()]
    opsets = [helper.make_opsetid(*pair) for pair in (("", opset), ("com.microsoft", 1), ("local", 1))]
    graph = helper.make_graph(nodes, "case", ports, outputs, tensors)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10, functions=functions)


def write(name, model, inputs, integer_layers=0, tolerance=1e-5):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    options.intra_op_num_threads = 1
    outputs = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)
    for port, value in zip(model.graph.output, outputs, strict=True):
        port.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(value.dtype)
    largest = max(float(np.abs(value).max(initial=0)) for value in outputs)
    write_case(FOLDER / name, model, inputs.values(), outputs, 0, tolerance * largest)
    (FOLDER / name / "integer_layers").write_text(str(integer_layers))


def case(name, nodes, inputs, stored=None, opset=17, **expected):
    write(name, model_of(nodes if isinstance(nodes, list) else [nodes], inputs, stored, opset), inputs, **expected)


def old_opsets():
    x = {"x": normal(2, 3, 5, 7)}
    statistics = {"g": normal(3), "b": normal(3), "m": normal(3), "v": np.abs(normal(3))}
    nodes = [
        node("BatchNormalization", "x,g,b,m,v", "a", spatial=1),
        node("Pad", "a", "p", pads=[0, 0, 1, 0, 0, 0, 2, 1], value=0.5),
        node("Slice", "p", "s", starts=[1, -6], ends=[100, -1], axes=[2, 3]),
        node("Clip", "s", "c", max=0.75),
        node("Dropout", "c", "d,mask", ratio=0.3),
        node("Upsample", "d", "u", scales=[1.0, 1.0, 2.0, 1.5], mode="linear"),
        node("Softmax", "u", "f", axis=2),
        node("ReduceSum", "f", "r", axes=[3]),
        node("TopK", "r", "y,places", k=2, axis=2),
    ]
    case("opset_7", nodes, x, statistics, 7)
    case("upsample_9", node("Upsample", "x,s"), x, {"s": floats([1, 1, 1.5, 2])}, 9)
    case("resize_10", node("Resize", "x,s"), x, {"s": floats([1, 1, 1.7, 0.6])}, 10)
    case("hardmax_11", node("Hardmax", "x", axis=2), x, opset=11)
    case("grid_sample_16", node("GridSample", "x,g", mode="bicubic"), x | {"g": normal(2, 4, 3, 2)}, opset=16)
    regions = x | {"r": floats([[0.5, 1, 9, 7.5], [-4, -3, 2, 1], [3, 3, 3, 3]]), "n": np.array([1, 0, 1])}
    for opset in (10, 16):
        align = node("RoiAlign", "x,r,n", output_height=2, output_width=3, spatial_scale=0.7)
        case(f"roi_align_{opset}", align, regions, opset=opset)


def local_functions():
    leaky = node("LeakyRelu", "a", "o")
    leaky.attribute.append(helper.make_attribute_ref("alpha", onnx.AttributeProto.FLOAT))
    leaky.attribute[0].ref_attr_name = "slope"
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("local", 1)]
    usual = [helper.make_attribute("slope", 0.25)]
    inner = helper.make_function("local", "Bend", ["a"], ["o"], [leaky], opsets, attribute_protos=usual)
    body = [node("Gemm", "a,w,b", "x"), node("Bend", "x", "o", domain="local")]
    outer = helper.make_function("local", "Dense", ["a", "w", "b"], ["o"], body, opsets)
    nodes = [node("Dense", "x,W,B", "h", domain="local"), node("Dense", "h,W", "g", domain="local")]
    nodes.append(node("Bend", "g", domain="local", slope=-2.0))
    x = {"x": normal(3, 4)}
    write("functions", model_of(nodes, x, {"W": normal(4, 4), "B": normal(4)}, functions=[inner, outer]), x)


def signals():
    for length in (7, 360, 1024):
        case(f"dft_{length}", node("DFT", "x", inverse=length % 2), {"x": normal(2, length, 2)}, tolerance=1e-4)
    stored = {"step": np.array(160), "w": np.hanning(400).astype(np.float32)}
    case("stft", node("STFT", "x,step,w"), {"x": normal(2, 1000, 1)}, stored, tolerance=1e-4)


def fused_layers():
    x, bias = {"x": normal(2, 5, 8)}, {"b": normal(8)}
    for op, inputs in (("Gelu", "x"), ("BiasGelu", "x,b"), ("FastGelu", "x,b"), ("QuickGelu", "x")):
        case(op, node("." + op, inputs), x, bias)
    case("FusedMatMul", node(".FusedMatMul", "x,x", transB=1, alpha=0.5), x)
    norm, pair = bias | {"g": normal(8), "e": normal(8)}, x | {"s": normal(2, 5, 8)}
    case("skip_norm", node(".SkipLayerNormalization", "x,s,g,e,b", "y,,,total"), pair, norm)
    case("skip_rms", node(".SkipSimplifiedLayerNormalization", "x,s,g", "y,,,total", epsilon=0.1), pair, norm)
    case("rms", node("SimplifiedLayerNormalization", "x,g", epsilon=0.1), x, norm)
    tokens = {"t": codes(2, 5, high=9, dtype=np.int32), "k": codes(2, 5, high=2, dtype=np.int32)}
    tables = norm | {"T": normal(9, 8), "P": normal(7, 8), "K": normal(2, 8)}
    mask = {"m": ints([[1] * 5, [1, 1, 1, 0, 0]])}
    case("embed_norm", node(".EmbedLayerNormalization", "t,k,T,P,K,g,e,m", "y,ends,total"), tokens | mask, tables)


def attention():
    x, weights = {"x": normal(2, 5, 8)}, {"W": normal(8, 24) / 3, "B": normal(24)}
    masks = {
        "ends": [5, 3],
        "starts": [5, 4, 1, 2],
        "rows": [[1] * 5, [0, 1, 1, 0, 1]],
        "square": codes(2, 5, 5, high=2) | np.eye(5, dtype=np.uint8),
    }
    for name, mask in masks.items():
        inputs = x | {"m": ints(mask), "a": normal(1, 2, 5, 5)}
        case("attention_" + name, node(".Attention", "x,W,B,m,,a", num_heads=2), inputs, weights)
    past = x | {"p": normal(2, 2, 2, 3, 4)}
    case("attention_past", node(".Attention", "x,W,B,,p", "y,present", num_heads=2, unidirectional=1), past, weights)
    case(
        "attention_sizes", node(".Attention", "x,W,B", num_heads=2, qkv_hidden_sizes=[6, 6, 12], scale=0.3), x, weights
    )
    three = x | {"k": normal(2, 3, 8), "v": normal(2, 3, 8)}
    cache = three | {"m": ints([[1] * 7, [0, 1, 1, 1, 1, 1, 0]]), "i": normal(2, 2, 4, 4), "j": normal(2, 2, 4, 4)}
    case("multi_head", node(".MultiHeadAttention", "x,k,v,B,m,,i,j", "y,keys,values", num_heads=2), cache, weights)
    heads = x | {"k": normal(2, 2, 3, 4), "v": normal(2, 2, 3, 4)}
    case("multi_head_cross", node(".MultiHeadAttention", "x,k,v", num_heads=2), heads)

    tables = {"c": np.cos(normal(12, 8)), "s": np.sin(normal(12, 8))}
    for name, shape, places, attributes in (
        ("start", (2, 3, 32), np.array([4]), {}),
        ("heads", (2, 2, 3, 16), codes(2, 3, high=12, dtype=np.int64), {"interleaved": 1}),
        ("part", (2, 3, 64), codes(2, 3, high=12, dtype=np.int64), {"num_heads": 2, "rotary_embedding_dim": 16}),
    ):
        case(
            "rotary_" + name,
            node(".RotaryEmbedding", "x,p,c,s", **attributes),
            {"x": normal(*shape), "p": places},
            tables,
        )
    for name, new, room, ends, attributes in (
        ("prompt", 4, 0, [4, 4], {"do_rotary": 1}),
        ("token", 1, 5, [6, 3], {"do_rotary": 1, "rotary_interleaved": 1, "softcap": 2.0}),
        ("chunk", 3, 4, [7], {"local_window_size": 3}),
        ("packed", 1, 5, [6], {"do_rotary": 1, "scale": 0.2}),
    ):
        batch, packed = len(ends), name == "packed"
        inputs = {
            "q": normal(batch, new, 128 if packed else 64),
            "k": normal(batch, new, 32),
            "v": normal(batch, new, 32),
        }
        written = (np.arange(room) < np.array(ends)[:, None] - new)[:, None, :, None]
        inputs |= {key: normal(batch, 2, room, 16) * written for key in "ij"} | {
            "e": ints(ends) - 1,
            "t": ints(max(ends)),
        }
        names = ("q,," if packed else "q,k,v") + ",i,j,e,t" + (",c,s" if "do_rotary" in attributes else "")
        grouped = node(".GroupQueryAttention", names, "y,keys,values", num_heads=4, kv_num_heads=2, **attributes)
        case("grouped_" + name, grouped, inputs, tables)


def blocks():
    for bits, depth, has_zeros, layers in ((4, 64, False, 1), (4, 80, True, 1), (8, 64, False, 1), (2, 96, True, 1)):
        count = -(-depth // 32)
        stored = {"W": codes(6, count, 4 * bits), "s": np.abs(normal(6 * count)) + 0.1, "b": normal(6)}
        stored["z"] = codes(6 * -(-count * bits // 8))
        product = node(".MatMulNBits", f"x,W,s,{'z' * has_zeros},,b", K=depth, N=6, bits=bits, block_size=32)
        case(f"bits_{bits}_{depth}", product, {"x": normal(2, 3, depth)}, stored, integer_layers=layers)
    stored = {"W": codes(5, 32), "s": np.abs(normal(5, 2)) + 0.1}
    rows = node(".GatherBlockQuantized", "W,t,s", block_size=32)
    case("gather_blocks", rows, {"t": np.array([[4, 0, 2]])}, stored, integer_layers=1)


class Samples(quantization.CalibrationDataReader):
    def __init__(self, inputs):
        self.batches = iter([inputs])

    def get_next(self):
        return next(self.batches, None)


def quantized(name, nodes, inputs, stored, layers, static=False, **options):
    """Weights have 7 bits, since the runtime's sums of 8-bit ones saturate on some processors."""
    model = model_of(nodes, inputs, stored)
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    path = FOLDER / name / "model.onnx"
    path.parent.mkdir(parents=True, exist_ok=True)
    if static:
        options |= {
            "quant_format": quantization.QuantFormat.QOperator,
            "activation_type": quantization.QuantType.QUInt8,
        }
        quantization.quantize_static(model, path, Samples(inputs), reduce_range=True, **options)
    else:
        quantization.quantize_dynamic(model, path, reduce_range=True, **options)
    write(name, onnx.load(path), inputs, layers, 1e-4)


def quantizers():
    images = {"x": normal(2, 3, 6, 6)}
    stored = {"W": normal(4, 3, 3, 3), "B": normal(4), "G": normal(5, 8), "C": normal(5), "M": normal(5, 3)}
    nodes = [
        node("Conv", "x,W,B", "c", pads=[1, 1, 1, 1]),
        node("Sigmoid", "c", "s"),
        node("Mul", "c,s", "m"),
        node("LeakyRelu", "c", "l"),
        node("Add", "m,l", "a"),
        node("Concat", "a,s", "j", axis=1),
        node("AveragePool", "j", "p", kernel_shape=[3, 3]),
        node("GlobalAveragePool", "p", "g"),
        node("Flatten", "g", "f"),
        node("Gemm", "f,G,C", "h", transB=1),
        node("MatMul", "h,M"),
    ]
    for per_channel in (False, True):
        quantized(f"static_{per_channel}", nodes, images, stored, 3, static=True, per_channel=per_channel)
    quantized("dynamic_images", nodes, images, stored, 3, weight_type=quantization.QuantType.QUInt8)
    stored = {"T": normal(9, 8), "W": normal(2, 16, 8), "R": normal(2, 16, 4), "B": normal(2, 32), "M": normal(4, 3)}
    nodes = [
        node("Gather", "T,t", "e"),
        node("LSTM", "e,W,R,B", "h", hidden_size=4, direction="bidirectional"),
        node("MatMul", "h,M"),
    ]
    for per_channel in (False, True):
        tokens = {"t": codes(5, 2, high=9, dtype=np.int64)}
        quantized(f"dynamic_lstm_{per_channel}", nodes, tokens, stored, 6, per_channel=per_channel)
    x = {"x": normal(2, 5, 8)}
    quantized(
        "dynamic_attention", [node(".Attention", "x,W,B", num_heads=2)], x, {"W": normal(8, 24), "B": normal(24)}, 1
    )
    stored = {"W": codes(8, 3, low=-64, high=64, dtype=np.int8), "s": floats([0.1, 0.2, 0.3]), "b": normal(3)}
    case("dynamic_matmul", node(".DynamicQuantizeMatMul", "x,W,s,,b"), x, stored, integer_layers=1)
    stored |= {"z": np.uint8(100), "k": np.float32(0.5)}
    given = {"q": codes(4, 8)}
    case("to_float", node(".MatMulIntegerToFloat", "q,W,k,s,z,,b"), given, stored, integer_layers=1)
    case("cast", [node("MatMulInteger", "q,W,z", "p"), node("Cast", "p", to=1)], given, stored, integer_layers=1)
    deep = {"q": codes(1, 300, 3, 3, low=200), "W": codes(2, 300, 2, 2, low=200)}
    case("exact_sums", node("ConvInteger", "q,W"), deep)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    for group in (old_opsets, local_functions, signals, fused_layers, attention, blocks, quantizers):
        group()
