// Gather, ScatterAdd and Paste: kernels whose addresses come from data.
#include <cstring>

#include "base/error.hpp"
#include "cpu/core_kernels.hpp"
#include "cpu/map/loops.hpp"
#include "cpu/walk.hpp"

namespace torshq::detail {
namespace {

std::int64_t index_element(const Operand& indices, std::int64_t offset) {
  return indices.dtype == DType::i32 ? indices.as<std::int32_t>()[offset] : indices.as<std::int64_t>()[offset];
}

// An operand of three axes.
struct IndexedAxes {
  explicit IndexedAxes(const Operand& given)
      : operand(given), outer(given.stride(0)), middle(given.stride(1)), inner(given.stride(2)) {}

  std::int64_t offset(std::int64_t o, std::int64_t j, std::int64_t i) const {
    return o * outer + j * middle + i * inner;
  }

  std::int64_t checked_index(const char* op, std::int64_t offset, std::int64_t extent) const {
    const std::int64_t index = index_element(operand, offset);
    if (index < 0 || index >= extent) fail(op, ": index ", index, " is out of range for an axis of extent ", extent);
    return index;
  }

  Operand operand;
  std::int64_t outer, middle, inner;
};

template <std::int64_t kSize>
void gather_elements(const KernelCall& call) {
  const IndexedAxes source(call.inputs[Gather::kSource]), indices(call.inputs[Gather::kIndices]);
  const Operand& output = call.outputs[0];
  const std::int64_t extent = source.operand.extent(1), picks = output.extent(1), width = output.extent(2);
  const bool whole_rows = width > 1 && indices.inner == 0 && source.inner == 1;
  const std::byte* from = source.operand.as<std::byte>();
  share_items(
      call.team, output.extent(0) * picks, width * (whole_rows ? 2 : 16) + 64,
      [&](std::int64_t first, std::int64_t last, Scratch& /*unused*/) {
        for (std::int64_t row = first, o = first / picks, j = first % picks; row < last; ++row, ++j) {
          if (j == picks) j = 0, ++o;
          std::byte* to = output.as<std::byte>() + row * width * kSize;
          const auto picked = [&](std::int64_t i) {
            return from + source.offset(o, indices.checked_index("gather", indices.offset(o, j, i), extent), i) * kSize;
          };
          if (whole_rows) {
            std::memcpy(to, picked(0), static_cast<std::size_t>(width * kSize));
          } else {
            for (std::int64_t i = 0; i < width; ++i) std::memcpy(to + i * kSize, picked(i), kSize);
          }
        }
      });
}

void paste_piece(const Team& team, const Walk& piece, const Walk& window, std::int64_t count) {
  if (window.is_dense()) return read_all(team, piece, count, window.data());
  constexpr std::int64_t kChunk = 8192;
  share_items(team, divide_up(count, kChunk), 2 * kChunk, [&](std::int64_t first, std::int64_t last, Scratch& scratch) {
    void* buffer = scratch.take<std::byte>(kChunk * piece.element_size());
    for (std::int64_t position = first * kChunk; position < last * kChunk; position += kChunk) {
      const std::int64_t length = std::min(kChunk, count - position);
      window.write(position, length, piece.view(position, length, buffer));
    }
  });
}

}  // namespace

void run_gather(const KernelCall& call) {
  switch (dtype_size(call.outputs[0].dtype)) {
    case 1: return gather_elements<1>(call);
    case 2: return gather_elements<2>(call);
    case 4: return gather_elements<4>(call);
    default: return gather_elements<8>(call);
  }
}

// A thread owns a range of the output's rows, and passes over the indices that belong to other threads.
void run_scatter_add(const KernelCall& call) {
  const IndexedAxes source(call.inputs[ScatterAdd::kSource]), indices(call.inputs[ScatterAdd::kIndices]);
  const Operand& output = call.outputs[0];
  const std::int64_t extent = output.extent(1), picks = source.operand.extent(1), width = output.extent(2);
  const bool whole_rows = indices.inner == 0 && source.inner == 1;
  const std::int64_t grain = whole_rows && width >= 16 ? 1 : extent;
  const MapLoop add = combining_loop(Fold::sum, DType::f32);
  share_items(call.team, output.extent(0) * extent / grain, grain * width * (1 + 8 * picks / extent),
              [&](std::int64_t first, std::int64_t last, Scratch& /*unused*/) {
                const std::int64_t first_row = first * grain, last_row = last * grain;
                std::fill(output.as<float>() + first_row * width, output.as<float>() + last_row * width, 0.0F);
                const std::int64_t run = whole_rows ? 1 << 20 : 1;
                for (std::int64_t o = first_row / extent; o * extent < last_row; ++o) {
                  for (std::int64_t j = 0; j < picks; ++j) {
                    for (std::int64_t i = 0; i < width; i += run) {
                      const std::int64_t row =
                          o * extent + indices.checked_index("scatter_add", indices.offset(o, j, i), extent);
                      if (row < first_row || row >= last_row) continue;
                      float* to = output.as<float>() + row * width + i;
                      const float* from = source.operand.as<float>() + source.offset(o, j, i);
                      if (whole_rows) {
                        add(to, to, from, nullptr, static_cast<int>(std::min(run, width - i)), {});
                      } else {
                        *to += *from;
                      }
                    }
                  }
                }
              });
}

void run_paste(const Paste& paste, const KernelCall& call) {
  const Operand &base = call.inputs[Paste::kBase], &output = call.outputs[0];
  const std::int64_t offset = call.inputs[Paste::kOffset].present() ? index_element(call.inputs[Paste::kOffset], 0) : 0;
  if (offset < 0 || offset > paste.last_offset)
    fail("paste: offset ", offset, " is outside the range from 0 to ", paste.last_offset);
  if (base.present() && base.data != output.data) read_all(call.team, Walk(base), output.numel(), output.data);
  for (std::size_t place = 0; place < paste.windows.size(); ++place) {
    const Layout& window = paste.windows[place];
    if (window.numel() == 0) continue;
    std::byte* start = output.as<std::byte>() + static_cast<std::size_t>(window.offset + offset * paste.offset_stride) *
                                                    dtype_size(output.dtype);
    paste_piece(call.team, Walk(call.inputs[Paste::kPieces + place]), Walk(start, window, output.dtype),
                window.numel());
  }
}

}  // namespace torshq::detail
