"""Writes the models of this folder with the onnx package. They seed the fuzzer and the mutation test."""

from pathlib import Path

import onnx

MODELS = {
    "images": """
        g (float[n,2,5,4] x) => (float[n,3] y)
        <int8[2,2,1,2] w = {1,-2,3,4,5,-128,7,8}, float[2] ws = {0.5,0.25}, float s = {0.1}, uint8 z = {9},
         float[2] one = {1,2}, float[3,2] fc = {1,2,3,4,5,6}, float[3] b = {1,0,-1}, float[4] up = {1,1,2,1.5},
         int64[8] pads = {0,0,1,0,0,0,0,1}> {
          q = QuantizeLinear(x, s, z)
          d = DequantizeLinear(q, s, z)
          k = DequantizeLinear<axis=0>(w, ws)
          c = Conv<pads=[0,1,0,0], strides=[2,1]>(d, k, one)
          n = BatchNormalization(c, one, ws, ws, one)
          p = Pad<mode="reflect">(n, pads)
          r = Resize<mode="linear">(p, , up)
          m = MaxPool<kernel_shape=[2,2], auto_pad="SAME_UPPER">(r)
          a = GlobalAveragePool(m)
          f = Flatten(a)
          y = Gemm<transB=1>(f, fc, b)
        }""",
    "tokens": """
        g (int64[n,t] x) => (float[n,?,2] y)
        <float[3,2] table = {1,2,3,4,5,6}, float[2,2] w = {1,0,2,1}, float[2] b = {1,2}, int64[1] zero = {0},
         int64[1] two = {2}, int64[1] rest = {-1}, float half = {0.5}> {
          e = Gather(table, x)
          p = MatMul(e, w)
          q = Add(p, b)
          k = Transpose<perm=[0,2,1]>(e)
          scores = MatMul(q, k)
          scaled = Mul(scores, half)
          weights = Softmax(scaled)
          mixed = MatMul(weights, e)
          shape = Shape(mixed)
          lead = Slice(shape, zero, two)
          whole = Concat<axis=0>(lead, rest)
          r = Reshape(mixed, whole)
          s = Einsum<equation="...i,ij->...j">(r, w)
          y = LayerNormalization(s, b)
        }""",
    "branches": """
        g (float[t,n,1] x) => (float[?,?,?] y, int64[?,?,?] top)
        <float[1,3,1] w = {1,2,3}, float[1,3,1] r = {0.5,0.25,1}, int64[1] one = {1}> {
          all, last = GRU<hidden_size=1>(x, w, r)
          time = Shape<end=1>(x)
          single = Equal(time, one)
          y = If(single) <then_branch = a () => (float[?,?,?] t) { t = Neg(last) },
                          else_branch = b () => (float[?,?,?] e) { e = Squeeze(all, one) }>
          best, top = TopK<axis=0>(y, one)
        }""",
}

for name, text in MODELS.items():
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 21]>' + text)
    onnx.checker.check_model(model)
    onnx.save(model, Path(__file__).parent / f"{name}.onnx")
