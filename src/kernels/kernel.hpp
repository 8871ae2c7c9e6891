// Everything that a back end is asked to compute: one descriptor for each kind of kernel.
//
// Extents come from the operands' layouts, and the graph has checked them. Outputs are dense and row-major, and at
// least one has elements. Inputs are dense where a comment says so, and otherwise have any strides. Operands sit at the
// positions that a descriptor's enums name, and all positions are passed; an optional one may be absent. An output
// overlaps an input only where a comment allows it. No result depends on the number of threads, on which optional
// outputs are present, or on the host's flush-to-zero mode.
//
// A result has the bits that docs/arithmetic.md defines, on every back end. The exceptions are gradients of pooling,
// and float sums in the kernels that have an `exact` field, while that is false.
#pragma once
#include <cstdint>
#include <memory>
#include <variant>
#include <vector>

#include "kernels/layout.hpp"
#include "kernels/precision.hpp"
#include "kernels/program.hpp"

namespace torshq::detail {

inline constexpr int kSumLanes = 16;

// Runs a program at each of outer * reduced * inner positions: all pointwise work, copies, fills and reductions.
// Every input has that many elements and is walked in its own row-major order, whatever its shape. A plain output has
// an element for each position; a folded one has [outer, inner], summed in an order that depends on these three
// extents alone. A plain output may be the very memory of a dense input with the same element size, so a position's
// inputs are all read before any of its outputs is written.
struct Map {
  std::int64_t outer = 1, reduced = 1, inner = 1;
  Program program;
  // Element r of a fold goes to lane r % kSumLanes, in order, and then the upper half of the lanes joins the lower
  // until one is left. The lanes of a float sum or product are f64, and are rounded to f32 before they join. So zeros
  // before or after a sum change nothing.
  bool exact = false;

  std::int64_t count() const { return outer * reduced * inner; }
};

// What follows a product, whose last axis is the channel. Each stage is optional and rounds to f32, with no FMA, to
// exactly what the same stage gives as a Map:
//   v = product;  v += bias[c];  v = v * scale[c] + shift[c];  v += residual;  v = activation(v);  code = quantize(v)
// Its inputs, all dense f32, come first among the kernel's. At least one of its two outputs is present. On the CPU, an
// integer layer's values may be the very memory of its residual.
struct Epilogue {
  enum Input { kBias, kScale, kShift, kResidual, kCodeScale, kCodeZero, kInputs };  // kCode*: one element each
  enum Output { kValues, kCodes, kOutputs };                                        // f32 and u8
  enum class Activation : std::uint8_t { none, clip, gelu, gelu_tanh, silu, hardswish };

  Activation activation = Activation::none;
  float clip_lo = 0, clip_hi = 0;
  float code_lo = 0, code_hi = 0;
};

// a [batch..., m, k] times b [batch..., k, n]; both have the output's batch shape, through zero strides if need be.
// All are f32, or, where the back end has half_matmul(), all f16 or all bf16, summed in f32 and with no epilogue.
// Where it has half_weights(), b alone may be f16 or bf16 if it is one matrix; the result is as if b were widened
// first. A plan may also give it operands that are rounded already: see Backend::rounded_type().
struct Matmul {
  enum Input { kA = Epilogue::kInputs, kB, kInputs };
  MatmulPrecision precision = MatmulPrecision::f32;
  Epilogue epilogue;
  // For f32 alone, and void on a device that `precision` lets round: an element is one chain of fused multiply-adds
  // from 0, in order of k, and a zero result is +0. So a zero term changes nothing, wherever it stands.
  bool exact = false;
};

// A window sliding over height and width. The output's extents imply the padding at the far ends.
struct Window {
  std::int32_t size[2] = {1, 1}, stride[2] = {1, 1}, padding[2] = {0, 0}, dilation[2] = {1, 1};
};

// f32 convolution. Images x [n, h, w, c] and y [n, oh, ow, o] are dense; the weight is [o, c / groups, kh, kw].
// Where the back end has half_weights(), a weight that is an input may be f16 or bf16, as a Matmul's b may.
struct Conv {
  enum class Pass : std::uint8_t {
    forward,          // first x, second weight -> y
    input_gradient,   // first dy, second weight -> dx; no epilogue
    weight_gradient,  // first dy, second x -> dweight; no epilogue
  };
  enum Input { kFirst = Epilogue::kInputs, kSecond, kInputs };
  Pass pass = Pass::forward;
  Window window;
  std::int32_t groups = 1;
  MatmulPrecision precision = MatmulPrecision::f32;
  Epilogue epilogue;
  bool exact = false;  // as a Matmul's, in the order [kh, kw, channel]; not for the weight's gradient
};

// Pooling of dense [n, h, w, c] images. Every window covers at least one real element. Where the back end has
// byte_values(), an adaptive average to one pixel may get u8 codes, followed by their scale and their zero point.
struct Pooling {
  enum class Kind : std::uint8_t {
    max,               // x (f32 or u8) -> y, and optionally the winner's row-major place in the window: u8 for
                       // windows of up to 256, else i32. The first NaN wins, else the first of the largest
    max_gradient,      // dy, places -> dx
    average,           // x -> y: an f32 sum from 0 in the window's row-major order, then one division
    average_gradient,  // dy -> dx
  };
  Kind kind = Kind::max;
  Window window;
  bool counts_padding = true;  // average: the divisor includes up to window.padding at both ends
  bool adaptive = false;       // average: output i covers [floor(i * h / oh), ceil((i + 1) * h / oh)); no window
};

// Along the last axis of a dense f32 input. A row of -infinity gives zeros, or -infinity when logarithmic. The
// weights exp(x - peak) are rounded to multiples of 2^-44 for their total, which is then exact in any order.
struct Softmax {
  bool logarithmic = false;
};

// For a back end that has coded_results(): where a kernel's first output is u8, it holds the codes of the result, as
// Opcode::quantize gives them. Two more inputs then follow all the others: the scale and the zero point, one f32 each.
struct CodedResult {
  float lo = 0, hi = 0;
};

// Layer or RMS normalization along the last axis; all dense f32. The variance is taken about the mean. Where the back
// end has codes_beside_norms(), y may stay f32 while its codes go to one more output, which follows all the others.
struct Normalize {
  static constexpr int kStretch = 16 * kSumLanes;  // so many terms are summed in f32 lanes, and those sums in f64
  enum Input { kX, kWeight, kBias, kInputs };      // weight and bias are optional
  enum Output { kY, kMean, kInverseDeviation, kOutputs };  // the last two are optional, one element a row
  bool centered = true;                                    // false: RMS, with a mean of 0
  float epsilon = 0;
  CodedResult coded = {};
};

// softmax(query * scale @ key^T + mask) @ value in f32, without ever holding all the scores; only where the back end
// has fused_attention(). Query [batch..., m, width], key [batch..., n, width], value [batch..., n, out] and the
// optional mask [batch..., m, n] have the output's batch shape, and n and the width are not 0. The mask is f32, or
// boolean and false for -infinity. With `causal`, query i sees the keys up to i + n - m. One that sees none gives
// zeros.
//
// A back end that has coded_results() may get two more inputs after the mask, each optional and one f32, which multiply
// the query and the key before all else. And it writes the output's rows wherever its strides put them.
struct Attention {
  enum Input { kQuery, kKey, kValue, kMask, kInputs };
  float scale = 1;
  bool causal = false;
  bool exact = false;  // of its two products
  CodedResult coded = {};
};

// Attention with one product or both on integers, as docs/arithmetic.md defines it; only where the back end has
// integer_attention(). The operands are an Attention's, in f32, and the kernel finds their codes. Neither n nor the
// width is above kMostTerms. Without a value, the output is the softmax's, [batch..., m, n].
struct IntegerAttention {
  static constexpr std::int64_t kMostTerms = 32768;
  float scale = 1;
  bool causal = false;
  std::int32_t key_bits = 8, value_bits = 8;  // 2 to 8; or 0, and that product is an exact Matmul
  CodedResult coded = {};
};

// Attention on tensor cores, and its gradient, where the back end has rounded_attention(). Operands are as
// Attention's, in f32 or `type`. They are rounded to `type`, as the weights are; sums are f32 in any order.
struct RoundedAttention {
  static constexpr std::int64_t kWidthUnit = 8, kWidest = 128;                          // for both widths
  enum Input { kQuery, kKey, kValue, kMask, kY, kRowStatistics, kYGradient, kInputs };  // the last three: `gradient`
  enum Output { kResult, kStatistics, kOutputs = 3 };  // with `gradient`: one for the query, the key and the value
  DType type = DType::bf16;
  float scale = 1;
  bool causal = false, gradient = false;
  // So many of the last batch axes come after the rows in an output, as heads do in [batch, time, heads, width]. The
  // statistics are dense f32 [batch..., m, 2]: a query's largest score, and the base-2 logarithm of its weights' total.
  std::int32_t inner_axes = 0;
  CodedResult coded = {};
};

// y[o, j, i] = source[o, indices[o, j, i], i], for any dtype. Indices are i32 or i64; zero strides make it an
// embedding. An index outside the source is never followed: the CPU fails, and a device writes 0.
struct Gather {
  enum Input { kSource, kIndices, kInputs };
};

// Gather's derivative, in f32: y starts as zeros, and y[o, indices[o, j, i], i] += source[o, j, i] in order of j.
struct ScatterAdd {
  enum Input { kSource, kIndices, kInputs };
};

// Copies each piece into its window of the output, in order, over an optional dense base; without one the windows
// cover the output. The output may be the base's own memory. With an offset (one i32 or i64), every window moves by
// offset * offset_stride elements; one outside [0, last_offset] is never followed, as in Gather.
struct Paste {
  enum Input { kBase, kOffset, kPieces };
  std::vector<Layout> windows;
  std::int64_t offset_stride = 0, last_offset = 0;
};

// Counts the finite values of each row of x [rows, n] into i64 [rows, bins], on top of earlier counts. Widths are f32
// [rows], powers of two, and never shrink. Value v falls in bin clamp(floor(v / width) + bins / 2, 0, bins - 1), and
// earlier bin i in floor((i - bins / 2) * earlier_width / width) + bins / 2. All but x are dense.
struct Histogram {
  enum Input { kX, kWidth, kEarlierCounts, kEarlierWidth, kInputs };
};

// A matrix of weight codes, a row for each output channel. A convolution's row runs over [kh, kw, c / groups]. Codes
// are signed: two's complement in `bits`, or -1 and +1 at one bit.
struct CodeMatrix {
  std::int64_t rows = 0, depth = 0;
  std::int32_t bits = 8;
  std::int32_t group_size = 0;  // codes of a row that share a scale, the last group perhaps short; 0: the whole row
  std::int32_t taps = 1;        // kh * kw
  std::int32_t conv_groups = 1;
  // Unless they are 0: each byte is one of the uneven levels of 2 to 6 bits times the multiple of its run of
  // `level_group` (levels.hpp), which divides the depth and is a multiple of kLevelRun. A back end may keep them so.
  std::int32_t level_bits = 0, level_group = 0;
  bool level_offsets = false;  // each such run adds its offset

  std::int64_t scales_per_row() const { return group_size == 0 ? 1 : divide_up(depth, group_size); }
};

// Dense i8 codes [rows, depth] and f32 scales [rows, scales_per_row] -> u8 [Backend::packed_bytes(matrix)], in a form
// that only this back end reads. Zero points are optional, f32 [rows] in [-128, 127], and never come with groups.
// With level_bits it also takes the dense i8 multiples [rows, depth / level_group], and with level_offsets those.
struct PackWeights {
  enum Input { kCodes, kScales, kZeros, kMultiples, kOffsets, kInputs };
  CodeMatrix matrix;
};

// Reads packed weights back: all rows, or those that the dense indices name (checked as in Gather). Each output is
// optional: i8 codes and f32 (code - zero) * scale, both [n, depth]; scales [n, scales_per_row]; zero points [n].
struct UnpackWeights {
  enum Input { kPacked, kRows, kInputs };
  enum Output { kCodes, kValues, kScales, kZeros, kOutputs };
  CodeMatrix matrix;
};

// A linear layer on dense x [m, depth], or a convolution on dense x [n, h, w, c], with packed weights.
//
// x is u8 codes, whose f32 scale and zero point have one element, or one for each of x's first axis. Then
//   acc = sum((x - x_zero) * (code - zero)), exactly, at any depth, with padding equal to x_zero
//   product = f32(acc) * (x_scale * scale[c])
// and with groups, from t = 0 in order of g and with no FMA,
//   t += f32(acc_g) * scale[c, g];  product = t * x_scale
// A linear layer also takes f32 x, with no scale or zero point (weight-only quantization). Each group, or the row, is
// cut into pieces of kPiece codes. From t = 0 and in order, for each piece, and from s = 0 and in order within it,
//   s = fma(x, code - zero, s);  t = fma(s, scale, t)
// where the codes of one bit count as halves, at twice the scale.
//
// Where the back end has byte_values(), the residual may be u8 codes. Their scale and zero point, one f32 each, then
// follow all other inputs, and the residual is (code - zero) * scale. The layer's own codes may take that memory.
struct IntegerLayer {
  static constexpr int kPiece = 128;
  enum Input { kX = Epilogue::kInputs, kXScale, kXZero, kPacked, kInputs };
  enum ExtraInput { kResidualScale = kInputs, kResidualZero };
  CodeMatrix matrix;
  bool convolution = false;
  Window window;
  Epilogue epilogue;
  MatmulPrecision precision = MatmulPrecision::f32;  // with f32 x, it lets a device round x and the scaled weights
  // Only for a linear layer, where the back end has dynamic_inputs(): x is f32, with no scale or zero point, and the
  // kernel first gives each row the codes of its own affine 8-bit grid.
  bool finds_codes = false;
};

struct RepeatBody;

// Runs a small plan once for each time of a sequence, and hands a state from each turn to the next; only where the back
// end has repeats(). The body (repeat_body.hpp) says what the operands are. Each output is optional.
struct Repeat {
  std::shared_ptr<const RepeatBody> body;
  std::int64_t turns = 1;
  bool reverse = false;  // from the last time to the first
};

using Kernel =
    std::variant<Map, Matmul, Conv, Pooling, Softmax, Normalize, Gather, ScatterAdd, Paste, Histogram, PackWeights,
                 UnpackWeights, IntegerLayer, Attention, IntegerAttention, RoundedAttention, Repeat>;

const char* kernel_name(const Kernel& kernel);

// Appends words that differ whenever two descriptors do. A field added above is added there.
void append_key(const Kernel& kernel, std::vector<std::int64_t>& key);
void append_key(const Layout& layout, std::vector<std::int64_t>& key);

}  // namespace torshq::detail
