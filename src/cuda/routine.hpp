// What a kernel descriptor becomes on a GPU: a few launches, with gaps for the addresses and constants of each call.
#pragma once
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "kernels/kernel.hpp"

namespace torshq::detail::gpu {

class CompiledCode;

// The card that code is generated for.
struct Target {
  int architecture = 0;  // 90 for compute capability 9.0
  bool native = true;    // false: PTX, which the driver finishes for a newer card
  int multiprocessors = 0;

  bool has_tensor_cores() const { return architecture >= 80; }
  bool overlaps_launches() const { return architecture >= 90; }
  bool has_warpgroups() const { return architecture == 90 && native; }
};

// The widest access that a kernel makes, in bytes.
inline constexpr std::size_t kVectorBytes = 16;

// The largest power of two, up to kVectorBytes, that divides an address or an offset.
constexpr std::size_t alignment_of(std::uint64_t bytes) {
  const std::uint64_t bits = bytes | kVectorBytes;
  return static_cast<std::size_t>(bits & (~bits + 1));
}

// An operand, or a part of the workspace, before it has an address.
struct View {
  static constexpr std::int32_t kAbsent = -1;
  std::int32_t place = kAbsent;  // among a call's addresses: its inputs, its outputs, then the workspace
  std::size_t offset = 0;        // in bytes from that address
  std::size_t alignment = kVectorBytes;
  DType dtype = DType::f32;
  Layout layout;

  bool present() const { return place != kAbsent; }
  std::int64_t extent(int axis) const { return layout.shape[axis]; }
  std::int64_t stride(int axis) const { return layout.strides[axis]; }
  std::int64_t numel() const { return layout.numel(); }

  View narrowed(int axis, std::int64_t start, std::int64_t count, std::int64_t step) const {
    const Layout part = layout.narrowed(axis, start, count, step);
    const std::size_t skipped = static_cast<std::size_t>(part.offset) * dtype_size(dtype);
    return {place, offset + skipped, alignment_of(alignment | skipped), dtype, {part.shape, part.strides}};
  }
};

// A word of a launch's arguments that each call fills in.
struct AddressSlot {
  enum class Kind : std::uint8_t { address, real, integer };
  Kind kind;
  std::size_t word;
  std::size_t index;   // of the address, or of the constant
  std::size_t offset;  // added to an address
};

// A matrix of bytes, which the copy engine reads in swizzled tiles that are 128 bytes deep. Its description takes
// kWords of a launch's arguments, and the word after them is its address.
struct TiledMatrix {
  static constexpr std::size_t kWords = 16, kAlignedWords = 8;
  std::int64_t rows, depth, pitch;
  int tile_rows;
  std::size_t word = 0;
};

// c [batch, m, n] = a [batch, m, k] times b [batch, k, n], as cuBLASLt can express it.
struct BlasShape {
  struct Matrix {
    bool by_rows = true;  // the elements of a row are neighbours
    std::int64_t pitch = 0, batch_stride = 0;
    std::size_t alignment = kVectorBytes;
  };
  std::int64_t batch = 1, m = 0, n = 0, k = 0;
  Matrix a, b, c;
  DType dtype = DType::f32, result_dtype = DType::f32;
  MatmulPrecision precision = MatmulPrecision::f32;
  std::size_t workspace_bytes = 0;
  bool adds_bias = false;  // f32 [n]
  bool may_slice = true;   // the depth, whose sum then depends on the algorithm
};
class BlasProduct;

// One launch: of generated code, or of a cuBLASLt product whose words are a, b, c, its workspace and any bias.
struct Task {
  const char* name = "";
  std::string source;  // until it is compiled
  unsigned blocks[2] = {1, 1};
  unsigned threads = 0;
  std::size_t shared_bytes = 0;
  std::shared_ptr<const CompiledCode> module;

  std::shared_ptr<const BlasShape> blas_shape;
  std::shared_ptr<const BlasProduct> blas;

  std::vector<std::uint64_t> words;
  std::vector<AddressSlot> bindings;
  std::vector<TiledMatrix> matrices;

  // Appends a word for the view's address.
  void bind(const View& view) {
    bindings.push_back({AddressSlot::Kind::address, words.size(), static_cast<std::size_t>(view.place), view.offset});
    words.push_back(0);
  }
};

struct Routine {
  std::vector<Task> tasks;  // in order
  std::size_t workspace_bytes = 0;
};

// All that a routine depends on.
struct Signature {
  const Kernel* kernel = nullptr;
  std::vector<View> inputs, outputs;
};

// Needs no GPU. The tasks come back uncompiled.
Routine lower(const Signature& signature, const Target& target);

std::size_t packed_size(const CodeMatrix& matrix);

}  // namespace torshq::detail::gpu
