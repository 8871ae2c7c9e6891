#include "cuda/launch_list.hpp"

#include <algorithm>
#include <limits>

#include "base/error.hpp"
#include "base/half.hpp"

namespace torshq::detail::gpu {
namespace {

// Division by multiplication holds below 2^31, and a block may count a little past the end.
constexpr std::int64_t kNarrowLimit = (std::int64_t{1} << 31) - (1 << 22);
constexpr std::int64_t kWorkspaceAlignment = 256;

}  // namespace

Layout batch_axes(const Layout& layout) {
  return Layout{sub_shape(layout.shape, 0, layout.rank() - 2), sub_shape(layout.strides, 0, layout.rank() - 2)}
      .coalesced();
}

std::int64_t reach(const Layout& layout) {
  if (layout.numel() == 0) return 0;
  std::int64_t last = 0;
  for (int axis = 0; axis < layout.rank(); ++axis) last += (layout.shape[axis] - 1) * layout.strides[axis];
  return last + 1;
}

bool is_aligned(const View& view, std::int64_t run) {
  return !view.present() ||
         view.alignment >= std::min(kVectorBytes, static_cast<std::size_t>(run) * dtype_size(view.dtype));
}

bool has_runs(const View& view, int axis, std::int64_t run) {
  if (axis < 0) axis += view.layout.rank();
  if (view.stride(axis) != 1 || view.extent(axis) % run != 0) return false;
  for (int other = 0; other < view.layout.rank(); ++other) {
    if (other != axis && view.extent(other) > 1 && view.stride(other) % run != 0) return false;
  }
  return is_aligned(view, run);
}

const char* device_type(DType dtype) { return dtype == DType::boolean ? "u8" : dtype_name(dtype); }

std::string axis_type(const Window& window, int axis) {
  return text("Axis<", window.size[axis], ", ", window.stride[axis], ", ", window.padding[axis], ", ",
              window.dilation[axis], ">");
}

LaunchList::LaunchList(const char* name, bool wide_index, int threads) {
  task_.name = name;
  task_.threads = static_cast<unsigned>(threads);
  alias("Index", wide_index ? "u64" : "u32");
  fixed("kThreads", threads);
}

void LaunchList::fixed(const std::string& name, std::int64_t value) {
  definitions_ += text("constexpr auto ", name, " = ", value, ";\n");
}

void LaunchList::alias(const std::string& name, const std::string& type) {
  definitions_ += text("using ", name, " = ", type, ";\n");
}

void LaunchList::member(const std::string& declaration) { members_ += text("  alignas(8) ", declaration, ";\n"); }

void LaunchList::index(const std::string& name, std::int64_t value) {
  member("Index " + name);
  put(value);
}

void LaunchList::real(const std::string& name, float value) {
  member("f32 " + name);
  put(bit_cast<std::uint32_t>(value));
}

void LaunchList::divisor(const std::string& name, std::int64_t value) {
  member("Divisor " + name);
  put_divisor(value);
}

// Granlund and Montgomery's multiplier, which 32-bit indices use.
void LaunchList::put_divisor(std::int64_t value) {
  const auto divisor = static_cast<std::uint64_t>(std::max<std::int64_t>(value, 1));
  const auto shift = static_cast<unsigned>(log2_up(value));
  const std::uint64_t multiplier = (((std::uint64_t{1} << shift) - divisor) << 32U) / divisor + 1;
  task_.words.push_back(std::uint64_t{shift} << 32U | static_cast<std::uint32_t>(multiplier));
  task_.words.push_back(divisor);
}

void LaunchList::walk(const std::string& name, const Layout& layout) {
  const Layout coalesced = layout.coalesced();
  const int outer_axes = std::max(coalesced.rank() - 1, 0);
  member(text("Walk<", outer_axes, "> ", name));
  put_walk(coalesced, outer_axes);
}

// Each outer axis corrects the offset that the axes inside it would reach by running on, so no remainder is needed.
void LaunchList::put_walk(const Layout& coalesced, int outer_axes) {
  put(coalesced.rank() == 0 ? 0 : coalesced.strides[-1]);
  std::int64_t span = 1;
  for (int inner = coalesced.rank() - 1; outer_axes > 0; --inner, --outer_axes) {
    if (inner > 0) span *= coalesced.shape[inner];
    put_divisor(span);
    put(inner > 0 ? coalesced.strides[inner - 1] - coalesced.shape[inner] * coalesced.strides[inner] : 0);
  }
}

void LaunchList::pointer(const std::string& name, const View& view, const char* type) {
  members_ += text("  static constexpr bool has_", name, " = ", view.present() ? "true" : "false", ";\n");
  member(text(type != nullptr ? type : device_type(view.dtype), "* ", name));
  if (view.present()) {
    put_address(view);
  } else {
    put(0);
  }
}

void LaunchList::align_words() {
  while (!task_.matrices.empty() && task_.words.size() % TiledMatrix::kAlignedWords != 0) put(0);
}

void LaunchList::tiled(const std::string& name, const View& view, TiledMatrix matrix) {
  task_.matrices.push_back(matrix);
  align_words();
  task_.matrices.back().word = task_.words.size();
  task_.words.resize(task_.words.size() + TiledMatrix::kWords);
  members_ += text("  TensorMap ", name, ";\n");
  pointer(name + "_first", view);
}

void LaunchList::constant(const std::string& name, std::uint32_t slot, bool integer) {
  member((integer ? "i64 " : "f32 ") + name);
  task_.bindings.push_back(
      {integer ? AddressSlot::Kind::integer : AddressSlot::Kind::real, task_.words.size(), slot, 0});
  put(0);
}

Task LaunchList::finish(std::int64_t blocks, std::int64_t slices, std::size_t shared_bytes, int resident) {
  if (blocks > std::numeric_limits<std::int32_t>::max()) {
    fail("cuda: ", task_.name, " needs ", blocks, " blocks, more than one launch can have");
  }
  task_.blocks[0] = static_cast<unsigned>(std::max<std::int64_t>(blocks, 1));
  task_.blocks[1] = static_cast<unsigned>(slices);
  task_.shared_bytes = shared_bytes;
  align_words();
  task_.source =
      text(definitions_, "struct Arguments {\n", members_,
           "};\nstatic_assert(sizeof(Arguments) == ", task_.words.size() * sizeof(std::uint64_t), ");\n", code_,
           "\nextern \"C\" __global__ void __launch_bounds__(kThreads", resident > 0 ? text(", ", resident) : "",
           ") torshq_", task_.name, "(const __grid_constant__ Arguments p) {\n", admits_next_ ? "admit_next();\n" : "",
           "await_previous();\nrun(p);\n}\n");
  return std::move(task_);
}

KernelLowering::KernelLowering(const Signature& signature, const Target& card)
    : inputs(signature.inputs), outputs(signature.outputs), target(card) {
  for (const std::vector<View>* views : {&inputs, &outputs}) {
    for (const View& view : *views) {
      wide_index_ |= view.present() && std::max(view.numel(), reach(view.layout)) > kNarrowLimit;
    }
  }
  if (const Map* map = std::get_if<Map>(signature.kernel)) wide_index_ |= map->count() > kNarrowLimit;
}

View KernelLowering::temporary(DType dtype, const Shape& shape) {
  View view;
  view.place = static_cast<std::int32_t>(inputs.size() + outputs.size());
  view.offset = routine_.workspace_bytes;
  view.dtype = dtype;
  view.layout = Layout::dense(shape);
  const std::int64_t bytes = shape.numel() * static_cast<std::int64_t>(dtype_size(dtype));
  routine_.workspace_bytes += static_cast<std::size_t>(round_up(bytes, kWorkspaceAlignment));
  return view;
}

}  // namespace torshq::detail::gpu
