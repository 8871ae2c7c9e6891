// Writes the source of one device kernel, and its arguments beside it.
//
// What belongs to a model (windows, channels, programs) is compiled in, and what belongs to a batch is an argument, so
// a new batch size or sequence length seldom needs new code.
#pragma once
#include <cstdint>
#include <string>

#include "cuda/routine.hpp"

namespace torshq::detail::gpu {

inline constexpr int kBlockThreads = 256;

// The exponent of the least power of two that is at least `value`.
constexpr int log2_up(std::int64_t value) {
  int exponent = 0;
  while ((std::int64_t{1} << exponent) < value) ++exponent;
  return exponent;
}

// All axes but the last two, coalesced.
Layout batch_axes(const Layout& layout);

// One past the furthest element from the first.
std::int64_t reach(const Layout& layout);

// Whether `run` neighbours along `axis`, from any multiple of `run`, can be read in one aligned access.
bool has_runs(const View& view, int axis, std::int64_t run);
// The same for the elements of a dense operand.
bool is_aligned(const View& view, std::int64_t run);

const char* device_type(DType dtype);
std::string axis_type(const Window& window, int axis);

// Device code defines `void run(const Arguments& p)`. It sees the prelude, `Index` (32 bits unless the extents need
// more), `kThreads`, and whatever is declared here.
class LaunchList {
 public:
  LaunchList(const char* name, bool wide_index, int threads = kBlockThreads);

  void fixed(const std::string& name, std::int64_t value);
  void alias(const std::string& name, const std::string& type);
  // Before Arguments, and after it.
  void types(const std::string& code) { definitions_ += code; }
  void code(const std::string& code) { code_ += code; }
  // The next launch may then start even before the one before this has ended. That pays only after a brief kernel.
  void admit_next_at_once() { admits_next_ = true; }

  // Members of Arguments.
  void index(const std::string& name, std::int64_t value);
  void real(const std::string& name, float value);
  void divisor(const std::string& name, std::int64_t value);
  // Turns a position in the layout's row-major order into an offset.
  void walk(const std::string& name, const Layout& layout);
  // With a constant `has_<name>`, false when the view is absent.
  void pointer(const std::string& name, const View& view, const char* type = nullptr);
  // A TensorMap of the matrix that starts at the view.
  void tiled(const std::string& name, const View& view, TiledMatrix matrix);
  void constant(const std::string& name, std::uint32_t slot, bool integer);

  // A member of any other type, and then its words.
  void member(const std::string& declaration);
  void put(std::int64_t word) { task_.words.push_back(static_cast<std::uint64_t>(word)); }
  void put_address(const View& view) { task_.bind(view); }
  void put_divisor(std::int64_t value);
  void put_walk(const Layout& coalesced, int outer_axes);

  // `resident` blocks are to fit on a multiprocessor at once, which limits their registers. With 0, the compiler
  // chooses, and spares registers.
  Task finish(std::int64_t blocks, std::int64_t slices = 1, std::size_t shared_bytes = 0, int resident = 0);
  // With a thread for each item.
  Task finish_for(std::int64_t items) { return finish(divide_up(items, task_.threads)); }

 private:
  void align_words();

  Task task_;
  std::string definitions_, members_, code_;
  bool admits_next_ = false;
};

// The lowering of one kernel.
class KernelLowering {
 public:
  KernelLowering(const Signature& signature, const Target& card);

  const std::vector<View>& inputs;
  const std::vector<View>& outputs;
  const Target& target;

  LaunchList draft(const char* name, int threads = kBlockThreads) const { return {name, wide_index_, threads}; }
  // Dense, and valid until the routine's end.
  View temporary(DType dtype, const Shape& shape);
  void add(Task task) { routine_.tasks.push_back(std::move(task)); }
  Routine finish() { return std::move(routine_); }

 private:
  Routine routine_;
  bool wide_index_ = false;
};

}  // namespace torshq::detail::gpu
