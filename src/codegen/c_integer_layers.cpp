// The C of the layers whose weights are codes.
#include <algorithm>
#include <set>

#include "codegen/c_steps.hpp"
#include "cpu/cpu_backend.hpp"
#include "formats/bit_packing.hpp"

namespace torshq::detail::c {
namespace {

// tq_dot() takes a tile of up to this many pixels and channels, and four codes of a row at a time.
constexpr std::int64_t kTilePixels = 8, kTileChannels = 16, kQuad = 4;
constexpr std::int64_t kDeepestSum = INT32_MAX / (255 * 255);

struct HostWeights {
  HostWeights(const CodeMatrix& described, const SlotUse& use, const std::byte* packed)
      : matrix(described),
        codes(static_cast<std::size_t>(matrix.rows * matrix.depth)),
        scales(static_cast<std::size_t>(matrix.rows * matrix.scales_per_row())),
        zeros(static_cast<std::size_t>(matrix.rows)) {
    const Layout of_codes = Layout::dense({matrix.rows, matrix.depth}), of_zeros = Layout::dense({matrix.rows});
    const Layout of_scales = Layout::dense({matrix.rows, matrix.scales_per_row()});
    Operand inputs[UnpackWeights::kInputs], outputs[UnpackWeights::kOutputs];
    inputs[UnpackWeights::kPacked] = {const_cast<std::byte*>(packed), &use.layout, use.dtype};
    outputs[UnpackWeights::kCodes] = {codes.data(), &of_codes, DType::i8};
    outputs[UnpackWeights::kScales] = {scales.data(), &of_scales, DType::f32};
    outputs[UnpackWeights::kZeros] = {zeros.data(), &of_zeros, DType::f32};
    cpu_backend().execute(UnpackWeights{matrix},
                          {{inputs, UnpackWeights::kInputs}, {outputs, UnpackWeights::kOutputs}, {}, Team()});
    if (matrix.bits == 8 && parts() > 1) find_levels();
  }

  // A format with uneven levels arrives as bytes. Their numbers take fewer bits.
  void find_levels() {
    std::set<std::int8_t> seen(codes.begin(), codes.end());
    if (part_size() % kQuad != 0 || last_part_size() % kQuad != 0) seen.insert(0);  // for padding
    if (seen.size() > 128) return;
    levels.assign(seen.begin(), seen.end());
    for (matrix.bits = 2; std::size_t{1} << matrix.bits < levels.size();) ++matrix.bits;
  }

  std::int8_t code(std::int64_t row, std::int64_t k) const {
    return codes[static_cast<std::size_t>(row * matrix.depth + k)];
  }
  bool has_zeros() const {
    return std::any_of(zeros.begin(), zeros.end(), [](float zero) { return zero != 0; });
  }
  // A part is a stretch of a row with one scale.
  std::int64_t parts() const { return matrix.scales_per_row(); }
  std::int64_t part_size() const { return parts() == 1 ? matrix.depth : matrix.group_size; }
  std::int64_t last_part_size() const { return matrix.depth - (parts() - 1) * part_size(); }

  // "scales", as [parts, rows], and "zeros" if any is not 0.
  void add_grids(Function& f, float factor = 1) const {
    std::vector<float> by_part;
    for (std::int64_t part = 0; part < parts(); ++part) {
      for (std::int64_t row = 0; row < matrix.rows; ++row)
        by_part.push_back(scales[static_cast<std::size_t>(row * parts() + part)] * factor);
    }
    f.table("scales", DType::f32, by_part);
    if (has_zeros()) f.table("zeros", DType::i8, std::vector<std::int8_t>(zeros.begin(), zeros.end()));
  }

  // The codes of each tile's channels, with `run` of one row's codes side by side. Parts are padded to whole runs.
  std::vector<std::int8_t> panels(std::int64_t run) const {
    std::vector<std::int8_t> ordered;
    const std::int64_t group_rows = matrix.rows / matrix.conv_groups;
    for (std::int64_t first = 0, width = 0; first < matrix.rows; first += width) {
      width = std::min(kTileChannels, group_rows - first % group_rows);
      for (std::int64_t start = 0; start < matrix.depth; start += part_size()) {
        const std::int64_t end = std::min(start + part_size(), matrix.depth);
        for (std::int64_t at = 0; at < round_up(end - start, run) * width; ++at) {
          const std::int64_t k = start + at / (run * width) * run + at % run;
          ordered.push_back(k < end ? code(first + at / run % width, k) : std::int8_t{0});
        }
      }
    }
    return ordered;
  }

  // Declares `w`, which points at `count` codes from `first` on. Narrow ones are widened into scratch memory.
  void write_codes(Function& f, std::vector<std::int8_t> ordered, const Text& first, const Text& count,
                   std::int64_t most) const {
    if (matrix.bits == 8)
      return f.line("const int8_t* const w = ", sum_of({{f.table("weights", DType::i8, ordered)}, {first}}), ';');
    const int half = 1 << (matrix.bits - 1);
    for (std::size_t at = 0; !levels.empty() && at < ordered.size(); ++at)
      ordered[at] =
          static_cast<std::int8_t>(std::lower_bound(levels.begin(), levels.end(), ordered[at]) - levels.begin() - half);
    const std::int64_t size = packed_code_bytes(static_cast<std::int64_t>(ordered.size()), matrix.bits);
    std::vector<std::uint8_t> bytes(static_cast<std::size_t>(size) + 1);  // codes are read two bytes at a time
    pack_code_bits(ordered.data(), ordered.size(), matrix.bits, bytes.data());
    f.scratch("w", DType::i8, most);
    f.line("tq_unpack(w, ", f.table("weights", DType::u8, bytes), ", ", first, ", ", count, ", ", matrix.bits, ");");
    if (levels.empty()) return;
    f.line("for (ptrdiff_t i = 0; i < ", count, "; ++i) w[i] = ", f.table("levels", DType::i8, levels), "[w[i] + ",
           half, "];");
  }

  CodeMatrix matrix;
  std::vector<std::int8_t> codes, levels;
  std::vector<float> scales, zeros;
};

// A linear layer is a convolution over images of one pixel.
Shape as_images(const Shape& shape) { return shape.rank() == 4 ? shape : Shape{shape[0], 1, 1, shape[1]}; }

class IntegerLayerWriter {
 public:
  IntegerLayerWriter(Function& function, const IntegerLayer& layer)
      : f(function),
        layer_(layer),
        matrix_(layer.matrix),
        weights_(matrix_, f.step.inputs[IntegerLayer::kPacked], f.known(IntegerLayer::kPacked)),
        x_(f.input(IntegerLayer::kX, "input")),
        image_(as_images(x_.layout.shape)),
        result_(as_images(f.step.result_shape())) {
    x_.layout = Layout::dense(image_);
  }

  void write() {
    if (x_.dtype == DType::f32) return write_weight_only();
    if (weights_.part_size() > kDeepestSum)
      return f.refuse(text("it sums ", weights_.part_size(), " products, and 32 bits hold ", kDeepestSum));
    scale_ = f.number(IntegerLayer::kXScale, "input_scale", "@");
    zero_ = f.number(IntegerLayer::kXZero, "input_zero", "@");
    weights_.add_grids(f);
    const bool depthwise =
        matrix_.conv_groups == matrix_.rows && matrix_.depth == matrix_.taps && weights_.parts() == 1;
    depthwise ? write_depthwise() : write_tiles();
  }

 private:
  static Text of_sample(Text number, const Text& sample) {
    const std::size_t mark = number.find('@');
    return mark == Text::npos ? number : number.replace(mark, 1, sample);
  }
  Text zero_of(const Text& sample) const { return "(int32_t)" + of_sample(zero_, sample); }
  Text scaled(const Text& sum, const Text& sample, const Text& channel) const {
    return text("tq_mul((float)(", sum, "), tq_mul(", of_sample(scale_, sample), ", scales[", channel, "]))");
  }

  void write_depthwise() {
    std::vector<std::int8_t> by_tap;
    for (std::int64_t at = 0; at < matrix_.rows * matrix_.taps; ++at)
      by_tap.push_back(weights_.code(at % matrix_.rows, at / matrix_.rows));
    weights_.write_codes(f, by_tap, "0", text(by_tap.size()), static_cast<std::int64_t>(by_tap.size()));
    const Text n = f.loop("n", result_[0]), y = f.loop("y", result_[1]), x = f.loop("x", result_[2]);
    const Block block = f.blocks("first", matrix_.rows, 96);
    const int outside = f.depth();
    f.line("int32_t sums[", block.most, "] = {0};");
    const Tap tap = open_taps(f, layer_.window, image_, result_, y, x);
    if (!tap.inside.empty()) f.open("if (", tap.inside, ')');
    const Text c = block.most > 16 ? f.loop("c", block.width) : f.lanes("c", block.width);
    const Text channel = sum_of({{block.first}, {c}});
    const Text pixel = text('(', x_.at({n, tap.iy, tap.ix, channel}), " - ", zero_of(n), ')');
    const Text code =
        "w[" + sum_of({{tap.ky, layer_.window.size[1] * matrix_.rows}, {tap.kx, matrix_.rows}, {channel}}) + ']';
    if (weights_.has_zeros()) f.line("sums[", c, "] += ", pixel, " * (", code, " - zeros[", channel, "]);");
    if (!weights_.has_zeros()) f.line("sums[", c, "] += (int16_t)(", pixel, " * ", code, ");");
    f.close_to(outside);
    const Layout out = Layout::dense(result_);
    write_epilogue(f, layer_.epilogue, block, block.first,
                   sum_of({{n, out.strides[0]}, {y, out.strides[1]}, {x, out.strides[2]}}), [&](const Text& lane) {
                     return scaled("sums[" + lane + ']', n, sum_of({{block.first}, {lane}}));
                   });
  }

  // Declares `rows`: each of the tile's pixels as a row of codes. Gives the distance from one to the next.
  std::int64_t write_patches(const Block& tile, const Text& group) {
    const Window& window = layer_.window;
    const std::int64_t channels = matrix_.depth / matrix_.taps;
    const std::int64_t length = matrix_.depth - weights_.last_part_size() + round_up(weights_.last_part_size(), kQuad);
    const std::int64_t stride = std::max(length, weights_.part_size() % kQuad == 0 ? 0 : matrix_.depth + kQuad);
    if (matrix_.taps == 1 && stride == matrix_.depth && sub_shape(image_, 0, 3) == sub_shape(result_, 0, 3) &&
        window.padding[0] + window.padding[1] == 0 && window.stride[0] * window.stride[1] == 1) {
      f.line("const uint8_t* const rows = ", sum_of({{"input"}, {tile.first, image_[3]}, {group, channels}}), ';');
      return image_[3];
    }
    f.scratch("rows", DType::u8, tile.most * stride);
    const int outside = f.depth();
    const Text r = f.loop("r", tile.width), pixel = '(' + sum_of({{tile.first}, {r}}) + ')';
    const Text n = result_[0] == 1 ? "0" : f.let("n", text(pixel, " / ", result_[1] * result_[2]));
    const Text y = result_[1] == 1 ? "0" : f.let("y", text(pixel, " / ", result_[2], " % ", result_[1]));
    const Text x = result_[2] == 1 ? "0" : f.let("x", text(pixel, " % ", result_[2]));
    if (stride > matrix_.depth)
      f.line("memset(", sum_of({{"rows"}, {r, stride}}, matrix_.depth), ", 0, ", stride - matrix_.depth, ");");
    const Tap tap = open_taps(f, window, image_, result_, y, x);
    const Text to = sum_of({{"rows"}, {r, stride}, {tap.ky, window.size[1] * channels}, {tap.kx, channels}});
    f.line(tap.inside.empty() ? "" : "if (" + tap.inside + ") ", "memcpy(", to, ", &",
           x_.at({n, tap.iy, tap.ix, sum_of({{group, channels}})}), ", ", channels, ");");
    if (!tap.inside.empty()) f.line("else memset(", to, ", ", zero_of(n), ", ", channels, ");");
    f.close_to(outside);
    return stride;
  }

  // "totals": the sum of each part of each row, less its zero point, as [parts, rows].
  void add_totals() {
    std::vector<std::int32_t> totals(static_cast<std::size_t>(weights_.parts() * matrix_.rows));
    for (std::int64_t row = 0; row < matrix_.rows; ++row) {
      const auto zero = static_cast<std::int32_t>(weights_.zeros[static_cast<std::size_t>(row)]);
      for (std::int64_t k = 0; k < matrix_.depth; ++k)
        totals[static_cast<std::size_t>(k / weights_.part_size() * matrix_.rows + row)] += weights_.code(row, k) - zero;
    }
    f.table("totals", DType::i32, totals);
  }

  Text size_of_part(const Text& part, std::int64_t run) {
    const std::int64_t size = round_up(weights_.part_size(), run), last = round_up(weights_.last_part_size(), run);
    return size == last ? text(size) : f.let("size", text(part, " < ", weights_.parts() - 1, " ? ", size, " : ", last));
  }

  void write_tiles() {
    const std::int64_t pixels = result_.numel() / matrix_.rows, group_rows = matrix_.rows / matrix_.conv_groups;
    const std::int64_t part_codes = round_up(weights_.part_size(), kQuad);
    const std::int64_t row_codes = (weights_.parts() - 1) * part_codes + round_up(weights_.last_part_size(), kQuad);
    const Text group = f.loop("group", matrix_.conv_groups);
    Block block, tile;
    std::int64_t stride = 0;
    const auto open_channels = [&] {
      block = f.blocks("first", group_rows, kTileChannels, true);
      weights_.write_codes(f, weights_.panels(kQuad),
                           sum_of({{group, group_rows * row_codes}, {block.first, row_codes}}),
                           sum_of({{block.width, row_codes}}), block.most * row_codes);
    };
    if (weights_.matrix.bits < 8) open_channels();  // so that they are widened once
    tile = f.blocks("pixel", pixels, kTilePixels, true);
    stride = write_patches(tile, group);
    if (weights_.matrix.bits == 8) open_channels();
    add_totals();

    const int within_tile = f.depth();
    const Text channel = sum_of({{group, group_rows}, {block.first}});
    const auto sample_of = [&](const Text& r) {
      return text('(', sum_of({{tile.first}, {r}}), ") / ", pixels / result_[0]);
    };
    const bool has_parts = weights_.parts() > 1;
    f.line("int32_t sums[", tile.most, "][16];");
    if (has_parts) f.line("float products[", tile.most, "][16] = {{0}};");
    const Text part = f.loop("part", weights_.parts()), size = size_of_part(part, kQuad);
    f.line("tq_dot(sums, ", sum_of({{"rows"}, {part, weights_.part_size()}}), ", ", stride, ", ", tile.width, ", ",
           has_parts ? text("w + part * ", part_codes, " * ", block.width) : "w", ", ", block.width, ", ", size, ");");
    Text r = f.loop("r", tile.width);
    if (weights_.has_zeros())
      f.line("const int32_t row_total = tq_total(", sum_of({{"rows"}, {r, stride}}), ", ", matrix_.depth, ");");
    const auto sum_at = [&](const Text& c) {
      return text("sums[", r, "][", c, "] - ",
                  weights_.has_zeros() ? "row_total * zeros[" + sum_of({{channel}, {c}}) + "] - " : "",
                  zero_of(sample_of(r)), " * totals[", sum_of({{part, matrix_.rows}, {channel}, {c}}), ']');
    };
    if (has_parts) {
      const Text c = f.lanes("c", block.width);
      f.line("products[", r, "][", c, "] += tq_mul((float)(", sum_at(c), "), scales[",
             sum_of({{part, matrix_.rows}, {channel}, {c}}), "]);");
      f.close_to(within_tile);
      r = f.loop("r", tile.width);
    }
    write_epilogue(
        f, layer_.epilogue, block, channel, sum_of({{sum_of({{tile.first}, {r}}), matrix_.rows}}), [&](const Text& c) {
          return has_parts ? text("tq_mul(products[", r, "][", c, "], ", of_sample(scale_, sample_of(r)), ')')
                           : scaled(sum_at(c), sample_of(r), sum_of({{channel}, {c}}));
        });
  }

  void write_weight_only() {
    const bool binary = matrix_.bits == 1;
    weights_.add_grids(f, binary ? 2 : 1);
    const Block block = f.blocks("first", matrix_.rows, kTileChannels, true);
    weights_.write_codes(f, weights_.panels(1), sum_of({{block.first, matrix_.depth}}),
                         sum_of({{block.width, matrix_.depth}}), block.most * matrix_.depth);
    const Text row = f.loop("row", result_[0]);
    const int outside = f.depth();
    f.line("float products[", block.most, "] = {0};");
    const Text part = f.loop("part", weights_.parts()), size = size_of_part(part, 1);
    f.open("for (ptrdiff_t piece = 0; piece < ", size, "; piece += ", IntegerLayer::kPiece, ')');
    const int within_piece = f.depth();
    f.line("float sums[", block.most, "] = {0};");
    f.open("for (ptrdiff_t i = piece; i < ", size, " && i < piece + ", IntegerLayer::kPiece, "; ++i)");
    const Text k = f.let("k", sum_of({{part, weights_.part_size()}, {"i"}})), c = f.lanes("c", block.width);
    const Text channel = sum_of({{block.first}, {c}});
    f.line("sums[", c, "] = tq_fma(", x_.at({row, "0", "0", k}), ", (float)(w[", k, " * ", block.width, " + ", c, ']',
           weights_.has_zeros() ? " - zeros[" + channel + "])" : ")", binary ? " / 2" : "", ", sums[", c, "]);");
    f.close_to(within_piece);
    f.lanes("c", block.width);
    f.line("products[", c, "] = tq_fma(sums[", c, "], scales[", sum_of({{part, matrix_.rows}, {channel}}),
           "], products[", c, "]);");
    f.close_to(outside);
    write_epilogue(f, layer_.epilogue, block, block.first, sum_of({{row, matrix_.rows}}),
                   [](const Text& lane) { return "products[" + lane + ']'; });
  }

  Function& f;
  const IntegerLayer& layer_;
  const CodeMatrix& matrix_;
  const HostWeights weights_;
  Array x_;
  Shape image_, result_;
  Text scale_, zero_;  // of the input; an @ stands for the sample
};

}  // namespace

void write_integer_layer(Function& f, const IntegerLayer& layer) {
  if (f.known(IntegerLayer::kPacked) == nullptr) return f.refuse("its weights depend on the inputs");
  IntegerLayerWriter(f, layer).write();
}

void write_unpacking(Function& f, const UnpackWeights& unpack) {
  if (f.known(UnpackWeights::kPacked) == nullptr) return f.refuse("its weights depend on the inputs");
  if (f.gives(UnpackWeights::kCodes) || f.gives(UnpackWeights::kScales) || f.gives(UnpackWeights::kZeros))
    return f.refuse("it reads a layer's codes");
  const CodeMatrix& matrix = unpack.matrix;
  const HostWeights weights(matrix, f.step.inputs[UnpackWeights::kPacked], f.known(UnpackWeights::kPacked));
  weights.add_grids(f);
  const Array values = f.output(UnpackWeights::kValues, "values");
  const Text n = f.loop("n", values.extent(0));
  Text row = n;
  if (f.has(UnpackWeights::kRows)) {
    f.line("const int64_t index = ", f.input(UnpackWeights::kRows, "indices").element(n), ';');
    f.return_if(text("index < 0 || index >= ", matrix.rows));
    row = "(ptrdiff_t)index";
  }
  weights.write_codes(f, weights.codes, sum_of({{row, matrix.depth}}), text(matrix.depth), matrix.depth);
  const Text k = f.lanes("k", text(matrix.depth));
  const Text part = weights.parts() == 1 ? "0" : text(k, " / ", weights.part_size());
  f.line(values.at({n, k}), " = tq_mul((float)(w[", k, ']', weights.has_zeros() ? " - zeros[" + row + ']' : "",
         "), scales[", sum_of({{part, matrix.rows}, {row}}), "]);");
}

}  // namespace torshq::detail::c
