"""Seeded random ONNX models and recipes, of the kinds that people export."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


class Builder:
    def __init__(self, seed, opset=None):
        self.rng = np.random.default_rng(seed)
        self.opset = opset or self.pick(11, 13, 14, 17, 17, 19, 21)
        self.nodes, self.weights = [], {}
        self.convolutions, self.matrices = [], []  # the layers for which a runtime has integer kernels
        self.strided_points = []  # OpenVINO makes a float pool of their stride

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def chance(self, probability):
        return self.rng.random() < probability

    def normal(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def constant(self, value, name=None):
        name = name or f"constant{len(self.weights)}"
        value = np.asarray(value)
        self.weights[name] = value.astype(np.float32) if value.dtype == np.float64 else value
        return name

    def node(self, op, *inputs, **attributes):
        name = f"{op}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name=name, **attributes))
        return name

    def with_axes(self, op, x, axes, since, **attributes):
        if self.opset < since:
            return self.node(op, x, axes=axes, **attributes)
        return self.node(op, x, self.constant(axes), **attributes)

    def layer(self, weight, depth, listed=None):
        name = f"layer{len(self.weights)}"
        if listed is not None:
            listed.append(name)
        return name, self.constant(weight / np.float32(depth**0.5), f"{name}.weight")

    def model(self, x, y, rank):
        self.nodes.append(helper.make_node("Identity", [y], ["y"]))
        port = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), ["n", *x.shape[1:]])
        result = helper.make_tensor_value_info("y", TensorProto.FLOAT, ["n"] + [None] * (rank - 1))
        weights = [numpy_helper.from_array(value, name) for name, value in self.weights.items()]
        graph = helper.make_graph(self.nodes, "random", [port], [result], weights)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=10)
        onnx.checker.check_model(model, full_check=True)
        return model


class ImageModel(Builder):
    """Over one axis or two. `channels` and `size` follow the main path."""

    axes, channels, size = 2, 3, 8

    def convolution(self, x, outputs, kernel=None, stride=1, groups=1, inputs=None):
        kernel, dilation = kernel or self.pick(1, 3, 3), self.pick(1, 1, 1, 2)
        weight = self.normal(outputs, (inputs or self.channels) // groups, *[kernel] * self.axes) * 1.4
        bias = self.normal(outputs) * 0.3
        if self.chance(0.15):
            weight[0], bias[0] = weight[0] * 1e-7, 2
        name, weight = self.layer(weight, weight[0].size, self.convolutions)
        operands = [x, weight] + ([self.constant(bias, f"{name}.bias")] if self.chance(0.75) else [])
        if kernel == 1 and stride > 1:
            self.strided_points.append(name)
        window = {"strides": [stride] * self.axes, "dilations": [dilation] * self.axes}
        y = self.node("Conv", *operands, group=groups, pads=[kernel // 2 * dilation] * 2 * self.axes, **window)
        if self.chance(0.25):
            gain = self.rng.uniform(0.5, 1.5, outputs) * self.rng.choice([1, 1, -1], outputs)
            parts = gain, self.normal(outputs) * 0.2, self.normal(outputs) * 0.2, self.rng.uniform(0.5, 2, outputs)
            names = ("weight", "bias", "running_mean", "running_var")
            y = self.node(
                "BatchNormalization", y, *(self.constant(p, f"{name}_norm.{n}") for p, n in zip(parts, names))
            )
        return y

    def activation(self, x):
        kind = self.pick("Relu", "Relu", "Relu", "Clip", "HardSwish", "Swish", "LeakyRelu", "Sigmoid", None)
        if kind == "Clip":
            return self.node("Clip", x, self.constant(0.0), self.constant(self.pick(6.0, 1.0)))
        if kind == "Swish":
            return self.node("Mul", x, self.node("Sigmoid", x))
        if kind == "HardSwish" and self.opset < 14:
            return self.node("Mul", x, self.node("HardSigmoid", x, alpha=1 / 6))
        return self.node(kind, x) if kind else x

    def plain(self, x):
        outputs, stride = self.pick(4, 6, 7, 8, 16), self.pick(1, 1, 2) if self.size > 3 else 1
        groups = 2 if self.channels % 2 == outputs % 2 == 0 and self.chance(0.2) else 1
        x = self.activation(self.convolution(x, outputs, stride=stride, groups=groups))
        self.channels, self.size = outputs, -(-self.size // stride)
        return x

    def depthwise(self, x):
        return self.activation(self.convolution(x, self.channels, 3, groups=self.channels))

    def residual(self, x):
        y = self.convolution(self.activation(self.convolution(x, self.channels)), self.channels)
        skip = self.convolution(x, self.channels, 1) if self.chance(0.3) else x
        return self.activation(self.node("Add", *self.pick((y, skip), (skip, y))))

    def average(self, x):
        if self.chance(0.5):
            return self.node("GlobalAveragePool", x)
        return self.with_axes("ReduceMean", x, list(range(2, 2 + self.axes)), 18)

    def excite(self, x):
        squeezed = self.node("Relu", self.convolution(self.average(x), 4, 1))
        gate = self.node(self.pick("Sigmoid", "HardSigmoid"), self.convolution(squeezed, self.channels, 1, inputs=4))
        return self.node("Mul", x, gate)

    def concatenate(self, x):
        x = self.node("Concat", x, self.activation(self.convolution(x, 4)), axis=1)
        self.channels += 4
        return x

    def pool(self, x):
        if self.size < 4:
            return x
        kernel, ceil = self.pick(2, 3), self.pick(0, 1)
        self.size = (self.size - kernel + ceil) // 2 + 1
        window = {"kernel_shape": [kernel] * self.axes, "strides": [2] * self.axes, "ceil_mode": ceil}
        return self.node(self.pick("MaxPool", "MaxPool", "AveragePool"), x, **window)

    def enlarge(self, x):
        if self.size > 5:
            return x
        self.size *= 2
        mode = self.pick("nearest", "linear", "cubic" if self.axes == 2 else "nearest", None, None)
        if mode:
            unused = self.constant(np.zeros(0)) if self.opset < 13 else ""
            return self.node("Resize", x, unused, self.constant([1.0, 1] + [2] * self.axes), mode=mode)
        name, weight = self.layer(self.normal(self.channels, 4, *[2] * self.axes), self.channels)
        self.channels = 4
        bias = self.constant(self.normal(4) * 0.3, f"{name}.bias")
        return self.activation(self.node("ConvTranspose", x, weight, bias, strides=[2] * self.axes))

    def build(self, samples):
        self.axes, self.channels, self.size = self.pick(2, 2, 2, 1), self.pick(1, 3, 3, 4), self.pick(6, 7, 8)
        data = self.normal(samples, self.channels, *[self.size] * self.axes)
        x = self.plain("x")
        for _ in range(self.rng.integers(1, 5)):
            blocks = self.plain, self.depthwise, self.residual, self.residual, self.excite, self.concatenate
            x = self.pick(*blocks, self.pool, self.enlarge)(x)
        if self.chance(0.5):
            y = self.convolution(x, 3)
            self.convolutions.pop()  # its result stays float
            return self.model(data, y, 2 + self.axes), data
        x = self.node("Flatten", self.node("GlobalAveragePool", x))
        name, weight = self.layer(self.normal(5, self.channels), self.channels, self.matrices)
        return self.model(
            data, self.node("Gemm", x, weight, self.constant(self.normal(5), f"{name}.bias"), transB=1), 2
        ), data


class SequenceModel(Builder):
    width, length = 32, 4

    def linear(self, x, outputs, inputs=None):
        inputs = inputs or self.width
        name, weight = self.layer(self.normal(inputs, outputs), inputs, self.matrices)
        y = self.node("MatMul", x, weight)
        return self.node("Add", y, self.constant(self.normal(outputs) * 0.3, f"{name}.bias")) if self.chance(0.7) else y

    def norm(self, x):
        gain, shift = (
            self.constant(self.rng.uniform(0.5, 1.5, self.width)),
            self.constant(self.normal(self.width) * 0.1),
        )
        if self.opset >= 17:
            return self.node("LayerNormalization", x, gain, shift)
        centred = self.node("Sub", x, self.node("ReduceMean", x, axes=[-1]))
        variance = self.node("ReduceMean", self.node("Pow", centred, self.constant(2.0)), axes=[-1])
        deviation = self.node("Sqrt", self.node("Add", variance, self.constant(1e-5)))
        return self.node("Add", self.node("Mul", self.node("Div", centred, deviation), gain), shift)

    def feed_forward(self, x):
        inner = self.pick(24, 33, 64, 80, 128)
        y = self.linear(x, inner)
        if self.chance(0.5):
            y = self.node("Relu", y)
        else:
            curve = self.node("Add", self.node("Erf", self.node("Div", y, self.constant(2**0.5))), self.constant(1.0))
            y = self.node("Mul", self.node("Mul", y, curve), self.constant(0.5))
        return self.norm(self.node("Add", x, self.linear(y, self.width, inner)))

    def attention(self, x):
        query, key, value = (self.linear(x, self.width) for _ in range(3))
        scores = self.node("MatMul", query, self.node("Transpose", key, perm=[0, 2, 1]))
        weights = self.node("Softmax", self.node("Mul", scores, self.constant(self.width**-0.5)), axis=-1)
        return self.node("Add", x, self.linear(self.node("MatMul", weights, value), self.width))

    def recurrent(self, x):
        op, gates = self.pick(("LSTM", 4), ("GRU", 3))
        weights = [self.layer(self.normal(1, gates * self.width, self.width), self.width)[1] for _ in range(2)]
        steps = self.node(op, self.node("Transpose", x, perm=[1, 0, 2]), *weights, hidden_size=self.width)
        return self.node("Transpose", self.with_axes("Squeeze", steps, [1], 13), perm=[1, 0, 2])

    def mix_positions(self, x):
        return self.node("MatMul", self.layer(self.normal(self.length, self.length), self.length)[1], x)

    def build(self, samples):
        self.width, self.length = self.pick(16, 20, 32, 64, 96), self.pick(2, 3, 4)
        data, x, table = self.normal(samples, self.length, self.width), "x", None
        if self.chance(0.4):
            data, table = (
                self.rng.integers(40, size=(samples, self.length)),
                self.layer(self.normal(40, self.width), 1)[1],
            )
            # Without positions its values would lie on a grid, and so often exactly on the next rounding's boundaries.
            x = self.node("Add", self.node("Gather", table, x), self.constant(self.normal(self.length, self.width)))
        for _ in range(self.rng.integers(1, 3)):
            blocks = self.feed_forward, self.feed_forward, self.attention, self.attention
            x = self.pick(*blocks, self.recurrent, self.mix_positions)(x)
        tied = table and self.chance(0.5)
        y = self.node("MatMul", x, self.node("Transpose", table)) if tied else self.linear(x, 7)
        return self.model(data, y, 3), data


def random_precision(draw):
    weights = draw.pick(
        *["per_channel_symmetric(8)"] * 5,
        *("per_tensor_symmetric(8)", "per_channel_affine(8)", "per_tensor_affine(8)", "ternary", "binary"),
        *(f"per_channel_symmetric({bits})" for bits in (6, 4, 4, 3)),
        *(f"per_group({bits}, {size})" for bits, size in ((4, 16), (4, 32), (4, 64), (8, 32), (3, 24))),
        "float32",
    )
    inputs = draw.pick(*["per_tensor_affine(8)"] * 6, "per_tensor_symmetric(8)", "per_tensor_affine(6)", "float32")
    return {"weights": weights, "activations": inputs, "dynamic": draw.chance(0.25), "pair_safe": draw.chance(0.8)}


def random_case(seed, samples):
    """A builder, its model, inputs for it, and a recipe."""
    builder = (SequenceModel if seed % 3 == 0 else ImageModel)(seed)
    model, data = builder.build(samples)
    recipe = {"others": random_precision(builder) if builder.chance(0.7) else {}}
    named = [name for name in builder.convolutions + builder.matrices if builder.chance(0.15)]
    recipe["layers"] = {name: builder.pick("float32", random_precision(builder)) for name in named}
    recipe["activation_range"] = builder.pick("min_max", "min_max", "mse", "percentile")
    recipe["repairs"] = [name for name in ("rounding", "refit", "smoothing", "equalization") if builder.chance(0.2)]
    return builder, model, data, recipe
