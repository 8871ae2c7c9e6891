#include "kernels/kernel.hpp"

#include <iterator>
#include <type_traits>

#include "base/half.hpp"

namespace torshq::detail {
namespace {

class KeyWriter {
 public:
  explicit KeyWriter(std::vector<std::int64_t>& key) : key_(key) {}

  void operator()(const Map& map) {
    words(map.outer, map.reduced, map.inner, map.exact, map.program.code.size(), map.program.stores.size());
    for (const Instruction& step : map.program.code) {
      const auto operand = [&](unsigned place) { return std::uint64_t{step.operands[place]} << (16U * (place + 1)); };
      words(static_cast<std::uint64_t>(step.opcode) | static_cast<std::uint64_t>(step.type) << 8U | operand(0) |
                operand(1) | operand(2),
            step.slot, pair(step.lo, step.hi));
    }
    for (const Store& store : map.program.stores) words(store.source, store.fold);
  }
  void operator()(const Matmul& matmul) {
    words(matmul.precision, matmul.exact);
    part(matmul.epilogue);
  }
  void operator()(const Conv& conv) {
    words(conv.pass, conv.groups, conv.precision, conv.exact);
    part(conv.window);
    part(conv.epilogue);
  }
  void operator()(const Pooling& pooling) {
    words(pooling.kind, pooling.counts_padding, pooling.adaptive);
    part(pooling.window);
  }
  void operator()(const Softmax& softmax) { words(softmax.logarithmic); }
  void operator()(const Normalize& normalize) {
    words(normalize.centered, pair(normalize.epsilon, 0), pair(normalize.coded.lo, normalize.coded.hi));
  }
  void operator()(const Attention& attention) {
    words(attention.causal, attention.exact, pair(attention.scale, 0), pair(attention.coded.lo, attention.coded.hi));
  }
  void operator()(const IntegerAttention& attention) {
    words(attention.causal, attention.key_bits, attention.value_bits, pair(attention.scale, 0),
          pair(attention.coded.lo, attention.coded.hi));
  }
  void operator()(const RoundedAttention& rounded) {
    words(rounded.type, rounded.causal, rounded.gradient, rounded.inner_axes, pair(rounded.scale, 0),
          pair(rounded.coded.lo, rounded.coded.hi));
  }
  void operator()(const Gather& /*no fields*/) {}
  void operator()(const ScatterAdd& /*no fields*/) {}
  void operator()(const Histogram& /*no fields*/) {}
  void operator()(const Paste& paste) {
    words(paste.offset_stride, paste.last_offset, paste.windows.size());
    for (const Layout& window : paste.windows) append_key(window, key_);
  }
  void operator()(const PackWeights& pack) { part(pack.matrix); }
  void operator()(const UnpackWeights& unpack) { part(unpack.matrix); }
  void operator()(const IntegerLayer& layer) {
    words(layer.convolution, layer.precision, layer.finds_codes);
    part(layer.matrix);
    part(layer.window);
    part(layer.epilogue);
  }
  // A plan holds its bodies, so no other takes their addresses while it is cached.
  void operator()(const Repeat& repeat) {
    words(reinterpret_cast<std::uintptr_t>(repeat.body.get()), repeat.turns, repeat.reverse);
  }

 private:
  static std::uint64_t pair(float first, float second) {
    return std::uint64_t{bit_cast<std::uint32_t>(first)} << 32U | bit_cast<std::uint32_t>(second);
  }

  template <class... Fields>
  void words(Fields... fields) {
    key_.insert(key_.end(), {static_cast<std::int64_t>(fields)...});
  }

  void part(const Epilogue& epilogue) {
    words(epilogue.activation, pair(epilogue.clip_lo, epilogue.clip_hi), pair(epilogue.code_lo, epilogue.code_hi));
  }
  void part(const Window& window) {
    for (const int axis : {0, 1}) {
      words(window.size[axis], window.stride[axis], window.padding[axis], window.dilation[axis]);
    }
  }
  void part(const CodeMatrix& matrix) {
    words(matrix.rows, matrix.depth, matrix.bits, matrix.group_size, matrix.taps, matrix.conv_groups);
    words(matrix.level_bits, matrix.level_group, matrix.level_offsets);
  }

  std::vector<std::int64_t>& key_;
};

}  // namespace

const char* opcode_name(Opcode opcode) {
  static constexpr const char* kNames[] = {
      "load",      "constant", "index",      "uniform", "cast",        "neg",      "abs",           "sign",
      "floor",     "ceil",     "round",      "sqrt",    "ceil_pow2",   "clip",     "exp",           "log",
      "log1p",     "expm1",    "sin",        "cos",     "tan",         "asin",     "acos",          "atan",
      "tanh",      "erf",      "sigmoid",    "gelu",    "gelu_tanh",   "silu",     "hardswish",     "add",
      "sub",       "mul",      "div",        "fmod",    "pow",         "min",      "max",           "equal",
      "not_equal", "less",     "less_equal", "select",  "scale_shift", "quantize", "fake_quantize", "in_code_range"};
  static_assert(std::size(kNames) == static_cast<std::size_t>(Opcode::in_code_range) + 1);
  return kNames[static_cast<std::size_t>(opcode)];
}

const char* kernel_name(const Kernel& kernel) {
  static constexpr const char* kNames[] = {"map",
                                           "matmul",
                                           "conv",
                                           "pooling",
                                           "softmax",
                                           "normalize",
                                           "gather",
                                           "scatter_add",
                                           "paste",
                                           "histogram",
                                           "pack_weights",
                                           "unpack_weights",
                                           "integer_layer",
                                           "attention",
                                           "integer_attention",
                                           "rounded_attention",
                                           "repeat"};
  static_assert(std::size(kNames) == std::variant_size_v<Kernel>);
  return kNames[kernel.index()];
}

void append_key(const Kernel& kernel, std::vector<std::int64_t>& key) {
  key.push_back(static_cast<std::int64_t>(kernel.index()));
  std::visit(KeyWriter(key), kernel);
}

void append_key(const Layout& layout, std::vector<std::int64_t>& key) {
  key.push_back(layout.offset * (Shape::kMaxRank + 1) + layout.rank());
  for (int axis = 0; axis < layout.rank(); ++axis) {
    key.push_back(layout.shape[axis]);
    key.push_back(layout.strides[axis]);
  }
}

}  // namespace torshq::detail
