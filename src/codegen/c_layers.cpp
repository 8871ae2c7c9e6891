// The C of the float layers, and of what follows a product.
#include "codegen/c_steps.hpp"
#include "kernels/operand_rules.hpp"

namespace torshq::detail::c {
namespace {

constexpr std::int64_t kFloatBlock = 128;

void require_both(Text& condition, const Text& more) { condition += (condition.empty() ? "" : " && ") + more; }

// Opens the loops over all axes but the last two, and gives their indices.
std::vector<Text> open_batches(Function& f, const Shape& shape) {
  std::vector<Text> indices;
  for (int axis = 0; axis + 2 < shape.rank(); ++axis) indices.push_back(f.loop(text('n', axis), shape[axis]));
  return indices;
}

std::vector<Text> with_matrix(std::vector<Text> indices, const Text& row, const Text& column) {
  indices.insert(indices.end(), {row, column});
  return indices;
}

Text row_start(const Shape& shape, const std::vector<Text>& indices) {
  const Layout dense = Layout::dense(shape);
  std::vector<Term> terms;
  for (const Text& index : indices) terms.push_back({index, dense.strides[static_cast<int>(terms.size())]});
  return sum_of(terms);
}

// As open_taps(), for the positions of a convolution's result that read y, x.
Tap open_transposed_taps(Function& f, const Window& window, const Shape& image, const Text& y, const Text& x) {
  Tap tap;
  for (int axis = 0; axis < 2; ++axis) {
    const Text k = (axis == 0 ? tap.ky : tap.kx) = f.loop(axis == 0 ? "ky" : "kx", window.size[axis]);
    const Text spread = axis == 0 ? "sy" : "sx";
    f.line("const ptrdiff_t ", spread, " = ", sum_of({{axis == 0 ? y : x}}, window.padding[axis]), " - ",
           sum_of({{k, window.dilation[axis]}}), ';');
    require_both(tap.inside, text(spread, " >= 0 && ", spread, " < ", image[axis + 1] * window.stride[axis], " && ",
                                  spread, " % ", window.stride[axis], " == 0"));
    (axis == 0 ? tap.iy : tap.ix) = text(spread, " / ", window.stride[axis]);
  }
  return tap;
}

// The row of the ring is `iy`.
Tap open_ring_taps(Function& f, const Window& window, std::int64_t length) {
  const Text ky = f.loop("ky", window.size[0]), kx = f.loop("kx", window.size[1]);
  const Text row = f.input(kTapRows, "rows").element(sum_of({{ky, window.size[1]}, {kx}}));
  return {ky, kx, checked_index(f, row, length), {}, {}};
}

void open_adaptive_taps(Function& f, const Shape& image, const Shape& result, const Text& y, const Text& x) {
  for (int axis = 1; axis <= 2; ++axis) {
    const Text name = axis == 1 ? "iy" : "ix", &at = axis == 1 ? y : x;
    f.open("for (ptrdiff_t ", name, " = ", at, " * ", image[axis], " / ", result[axis], "; ", name, " * ", result[axis],
           " < (", at, " + 1) * ", image[axis], "; ++", name, ')');
  }
}

}  // namespace

Tap open_taps(Function& f, const Window& window, const Shape& image, const Shape& result, const Text& y,
              const Text& x) {
  Tap tap;
  for (int axis = 0; axis < 2; ++axis) {
    const std::int64_t stride = window.stride[axis], dilation = window.dilation[axis], padding = window.padding[axis];
    const Text k = (axis == 0 ? tap.ky : tap.kx) = f.loop(axis == 0 ? "ky" : "kx", window.size[axis]);
    const Text at = (axis == 0 ? tap.iy : tap.ix) =
        f.let(axis == 0 ? "iy" : "ix", sum_of({{axis == 0 ? y : x, stride}, {k, dilation}}, -padding));
    if (padding > 0) require_both(tap.inside, at + " >= 0");
    if ((result[axis + 1] - 1) * stride + (window.size[axis] - 1) * dilation - padding >= image[axis + 1])
      require_both(tap.inside, text(at, " < ", image[axis + 1]));
  }
  return tap;
}

void write_epilogue(Function& f, const Epilogue& epilogue, const Block& block, const Text& channel, const Text& start,
                    FunctionRef<Text(const Text& lane)> product) {
  const int outside = f.depth();
  const bool quantizes = f.gives(Epilogue::kCodes);
  const Text at = f.let("at", sum_of({{start}, {channel}}));
  if (quantizes) f.line("int32_t wide[", block.most, "];");  // narrowing in a loop of its own keeps the vectors wide
  Text c = f.lanes("c", block.width);
  const Text own = sum_of({{channel}, {c}}), place = sum_of({{at}, {c}});
  f.line("float v = ", product(c), ';');
  if (f.has(Epilogue::kBias)) f.line("v += ", f.input(Epilogue::kBias, "bias").element(own), ';');
  if (f.has(Epilogue::kScale)) f.line("v = tq_mul(v, ", f.input(Epilogue::kScale, "gain").element(own), ");");
  if (f.has(Epilogue::kShift)) f.line("v += ", f.input(Epilogue::kShift, "shift").element(own), ';');
  if (f.has(Epilogue::kResidual)) f.line("v += ", f.input(Epilogue::kResidual, "residual").element(place), ';');
  if (epilogue.activation != Epilogue::Activation::none)
    f.line("v = ", expression_of(activation_of(epilogue), DType::f32, {"v"}), ';');
  if (f.gives(Epilogue::kValues)) f.line(f.output(Epilogue::kValues, "values").element(place), " = v;");
  if (quantizes) {
    const Instruction quantize{Opcode::quantize, {}, DType::u8, 0, epilogue.code_lo, epilogue.code_hi};
    f.line(
        "wide[", c, "] = (int32_t)",
        expression_of(quantize, DType::f32,
                      {"v", f.number(Epilogue::kCodeScale, "code_scale"), f.number(Epilogue::kCodeZero, "code_zero")}),
        ';');
    f.close_to(outside);
    c = f.lanes("c", block.width);
    f.line(f.output(Epilogue::kCodes, "codes").element(place), " = (uint8_t)wide[", c, "];");
  }
  f.close_to(outside);
}

void write_matmul(Function& f, const Matmul& matmul) {
  const Array a = f.input(Matmul::kA, "a"), b = f.input(Matmul::kB, "b");
  if (a.dtype != DType::f32) return f.refuse(text("it multiplies ", a.dtype));
  Shape result = a.layout.shape;
  result[-1] = b.extent(-1);
  std::vector<Text> batch = open_batches(f, result);
  const Text row = f.loop("row", result[-2]);
  const Block block = f.blocks("first", result[-1], kFloatBlock);
  const int outside = f.depth();
  f.line("float sums[", block.most, "] = {0};");
  const Text k = f.loop("k", a.extent(-1)), c = block.most > 16 ? f.loop("c", block.width) : f.lanes("c", block.width);
  f.line("sums[", c, "] = tq_fma(", a.at(with_matrix(batch, row, k)), ", ",
         b.at(with_matrix(batch, k, sum_of({{block.first}, {c}}))), ", sums[", c, "]);");
  f.close_to(outside);
  batch.push_back(row);
  write_epilogue(f, matmul.epilogue, block, block.first, row_start(result, batch),
                 [](const Text& lane) { return "sums[" + lane + "] + 0.0f"; });
}

void write_conv(Function& f, const Conv& conv) {
  if (conv.pass == Conv::Pass::weight_gradient) return f.refuse("it is a gradient");
  const bool forward = conv.pass == Conv::Pass::forward;
  const bool reads_ring = f.has(kTapRows);
  const Array image = f.input(Conv::kFirst, reads_ring ? "ring" : "image");
  const Array weight = f.input(Conv::kSecond, "weight", forward ? Shape{2, 3, 1, 0} : Shape{2, 3, 0, 1});
  const Shape& result = f.step.result_shape();
  const std::int64_t group_in = image.extent(-1) / conv.groups, group_out = result[3] / conv.groups;
  const bool depthwise = group_in == 1 && group_out == 1;
  const Text n = f.loop("n", result[0]), y = f.loop("y", result[1]), x = f.loop("x", result[2]);
  const Text group = f.loop("group", depthwise ? 1 : conv.groups);
  const Block block = f.blocks("first", depthwise ? result[3] : group_out, kFloatBlock);
  const int outside = f.depth();
  f.line("float sums[", block.most, "] = {0};");
  f.line("/* each sum is one chain, in the order of the weight's [kh, kw, channel] */");
  const Tap tap = reads_ring ? open_ring_taps(f, conv.window, image.extent(1))
                  : forward  ? open_taps(f, conv.window, image.layout.shape, result, y, x)
                             : open_transposed_taps(f, conv.window, image.layout.shape, y, x);
  if (!tap.inside.empty()) f.open("if (", tap.inside, ')');
  const Text k = f.loop("k", group_in), c = block.most > 16 ? f.loop("c", block.width) : f.lanes("c", block.width);
  const Text lane = sum_of({{block.first}, {c}});
  const Text from = depthwise ? lane : sum_of({{group, group_in}, {k}}), to = sum_of({{group, group_out}, {lane}});
  f.line("sums[", c, "] = tq_fma(", reads_ring ? image.at({n, tap.iy, from}) : image.at({n, tap.iy, tap.ix, from}),
         ", ", weight.at({forward ? to : from, forward || depthwise ? k : lane, tap.ky, tap.kx}), ", sums[", c, "]);");
  f.close_to(outside);
  write_epilogue(f, conv.epilogue, block, sum_of({{group, group_out}, {block.first}}), row_start(result, {n, y, x}),
                 [](const Text& own) { return "sums[" + own + "] + 0.0f"; });
}

void write_pooling(Function& f, const Pooling& pooling) {
  const bool averages = pooling.kind == Pooling::Kind::average;
  if (!averages && pooling.kind != Pooling::Kind::max) return f.refuse("it is a gradient");
  const Array image = f.input(0, "image"), pooled = f.output(0, "pooled");
  const Shape &from = image.layout.shape, &to = pooled.layout.shape;
  const Text n = f.loop("n", to[0]), y = f.loop("y", to[1]), x = f.loop("x", to[2]), channels = text(to[3]);
  const int outside = f.depth();
  f.line(type_name(image.dtype), "* const pixel = &", pooled.at({n, y, x}), ';');
  if (f.gives(1)) {
    const Array places = f.output(1, "places");
    f.line(type_name(places.dtype), "* const place = &", places.at({n, y, x}), ';');
    f.line("int first = 1;");
  }
  if (averages) f.line("int32_t count = 0;");
  f.line("for (ptrdiff_t c = 0; c < ", channels,
         "; ++c) pixel[c] = ", averages || image.dtype != DType::f32 ? "0;" : "-INFINITY;");
  Tap tap{"0", "0", "iy", "ix", {}};
  if (pooling.adaptive) open_adaptive_taps(f, from, to, y, x);
  if (!pooling.adaptive) tap = open_taps(f, pooling.window, from, to, y, x);
  const bool counts_padding = averages && pooling.counts_padding && !tap.inside.empty();
  if (counts_padding) {
    f.line("count += ", tap.iy, " < ", from[1] + pooling.window.padding[0], " && ", tap.ix, " < ",
           from[2] + pooling.window.padding[1], ';');
  }
  if (!tap.inside.empty()) f.open("if (", tap.inside, ')');
  const int within_tap = f.depth();
  if (averages && !counts_padding) f.line("++count;");
  const Text c = f.lanes("c", channels), best = "pixel[" + c + ']';
  f.line("const ", type_name(image.dtype), " next = ", image.at({n, tap.iy, tap.ix, c}), ';');
  const Text stays = "next <= " + best + (image.dtype == DType::f32 ? " || tq_is_nan(" + best + ')' : "");
  if (f.gives(1)) {
    f.line("if (first || !(", stays, ")) place[", c, "] = (", type_name(f.step.outputs[1].dtype), ")(",
           sum_of({{tap.ky, pooling.window.size[1]}, {tap.kx}}), ");");
  }
  averages ? f.line(best, " += next;") : f.line(best, " = ", stays, " ? ", best, " : next;");
  f.close_to(within_tap);
  if (f.gives(1)) f.line("first = 0;");
  f.close_to(outside);
  if (averages) f.line("for (ptrdiff_t c = 0; c < ", channels, "; ++c) pixel[c] = tq_div(pixel[c], (float)count);");
}

void write_softmax(Function& f, const Softmax& softmax) {
  const Array x = f.input(0, "x"), y = f.output(0, "y");
  const std::int64_t length = x.layout.rank() == 0 ? 1 : x.extent(-1);
  const Text start = sum_of({{f.loop("row", x.layout.numel() / length), length}});
  f.line(softmax.logarithmic ? "tq_log_softmax(&" : "tq_softmax(&", y.element(start), ", &", x.element(start), ", ",
         length, ");");
}

void write_normalize(Function& f, const Normalize& normalize) {
  const Array x = f.input(Normalize::kX, "x"), y = f.output(Normalize::kY, "y");
  const std::int64_t length = x.layout.rank() == 0 ? 1 : x.extent(-1);
  if (length == 0) return f.refuse("its rows have no elements");
  const Text row = f.loop("row", x.layout.numel() / length);
  f.line("const tq_moments m = tq_moments_of(&", x.element(sum_of({{row, length}})), ", ", length, ", ",
         normalize.centered ? 1 : 0, ", ", literal(normalize.epsilon), ");");
  if (f.gives(Normalize::kMean)) f.line(f.output(Normalize::kMean, "mean").element(row), " = m.centre + m.residue;");
  if (f.gives(Normalize::kInverseDeviation))
    f.line(f.output(Normalize::kInverseDeviation, "inverse").element(row), " = m.inverse;");
  const Text c = f.lanes("c", text(length)), place = sum_of({{row, length}, {c}});
  f.line("float v = tq_mul(", x.element(place), " - m.centre - m.residue, m.inverse);");
  if (f.has(Normalize::kWeight)) f.line("v = tq_mul(v, ", f.input(Normalize::kWeight, "weight").element(c), ");");
  if (f.has(Normalize::kBias)) f.line("v += ", f.input(Normalize::kBias, "bias").element(c), ';');
  f.line(y.element(place), " = v;");
}

void write_attention(Function& f, const Attention& attention) {
  const Array query = f.input(Attention::kQuery, "query"), key = f.input(Attention::kKey, "key");
  const Array value = f.input(Attention::kValue, "value"), y = f.output(0, "y");
  const std::int64_t queries = query.extent(-2), keys = key.extent(-2);
  f.scratch("scores", DType::f32, keys);
  const std::vector<Text> batch = open_batches(f, y.layout.shape);
  const Text i = f.loop("i", queries);
  const int outside = f.depth();
  f.line("memset(scores, 0, ", keys, " * sizeof *scores);");
  const Text k = f.loop("k", query.extent(-1));
  f.line("const float term = tq_mul(", query.at(with_matrix(batch, i, k)), ", ", literal(attention.scale), ");");
  Text j = f.lanes("j", text(keys));
  const Text score = "scores[" + j + ']';
  f.line(score, " = tq_fma(term, ", key.at(with_matrix(batch, j, k)), ", ", score, ");");
  f.close_to(outside);
  j = f.lanes("j", text(keys));
  f.line(score, " += 0.0f;");
  if (f.has(Attention::kMask)) {
    const Array mask = f.input(Attention::kMask, "mask");
    const Text entry = mask.at(with_matrix(batch, i, j));
    mask.dtype == DType::f32 ? f.line(score, " += ", entry, ';') : f.line("if (!", entry, ") ", score, " = -INFINITY;");
  }
  if (attention.causal) f.line("if (", j, " > ", sum_of({{i}}, keys - queries), ") ", score, " = -INFINITY;");
  f.close_to(outside);
  f.line("tq_softmax(scores, scores, ", keys, ");");
  f.line("float* const sums = &", y.at(with_matrix(batch, i, "0")), ';');
  f.line("memset(sums, 0, ", y.extent(-1), " * sizeof *sums);");
  j = f.loop("j", keys);
  const Text c = f.lanes("c", text(y.extent(-1)));
  f.line("sums[", c, "] = tq_fma(", score, ", ", value.at(with_matrix(batch, j, c)), ", sums[", c, "]);");
  f.close_to(outside);
  f.line("for (ptrdiff_t c = 0; c < ", y.extent(-1), "; ++c) sums[c] += 0.0f;");
}

}  // namespace torshq::detail::c
