// Kernels whose addresses depend on data: gather, scatter, paste and histogram.
#include <algorithm>

#include "base/error.hpp"
#include "base/span.hpp"
#include "cuda/lower.hpp"

namespace torshq::detail::gpu {
namespace {

constexpr char kGatherCode[] = R"cuda(
__forceinline__ void run(const Arguments& p) {
  const Index position = thread_number<Index>();
  if (position >= p.count) return;
  const u64 chosen = i64(p.indices[p.index_walk(position)]);
  p.y[position] = chosen < p.choices ? p.source[p.source_walk(position) + Index(chosen) * p.choice_stride] : Element{};
}
)cuda";

// A thread owns the targets whose number is its own modulo p.shares, and reads all indices in order to find theirs.
constexpr char kScatterCode[] = R"cuda(
__forceinline__ void run(const Arguments& p) {
  Index outer = thread_number<Index>();
  const Index inner = peel(outer, p.inner), share = peel(outer, p.shares), shares = p.shares.value;
  if (outer >= p.outer) return;
  const Index pitch = p.inner.value;
  f32* y = p.y + outer * p.targets * pitch + inner;
  for (Index target = share; target < p.targets; target += shares) y[target * pitch] = 0;
  const auto* __restrict__ indices = p.indices + outer * p.indices_stride0 + inner * p.indices_stride2;
  const f32* __restrict__ source = p.source + outer * p.source_stride0 + inner * p.source_stride2;
  #pragma unroll 8
  for (Index j = 0; j < p.terms; ++j) {
    const u64 target = i64(indices[j * p.indices_stride1]);
    if ((target & (shares - 1)) != share || target >= p.targets) continue;
    y[Index(target) * pitch] += source[j * p.source_stride1];
  }
}
)cuda";

// Each slice of the grid copies one piece.
constexpr char kPasteCode[] = R"cuda(
__forceinline__ void run(const Arguments& p) {
  const Piece& piece = p.pieces[blockIdx.y];
  if (kIsBase && piece.source == p.y) return;
  const u64 offset = p.has_offset ? i64(*p.offset) : 0;
  if (offset > p.last_offset) return;
  Element* y = p.y + piece.first + offset * p.offset_stride;
  for (Index position = thread_number<Index>(); position < piece.count; position += gridDim.x * kThreads) {
    y[piece.to(position)] = piece.source[piece.from(position)];
  }
}
)cuda";

// A block moves one row's earlier counts into the new bins. Integer sums are the same in any order.
constexpr char kRebinCode[] = R"cuda(
__forceinline__ void run(const Arguments& p) {
  const Index row = blockIdx.x;
  u64* counts = p.counts + row * p.bins;
  for (Index bin = threadIdx.x; bin < p.bins; bin += kThreads) counts[bin] = 0;
  if (!p.has_earlier) return;
  __syncthreads();
  const f64 ratio = f64(p.earlier_width[row]) / p.width[row], middle = p.bins / 2;
  for (Index bin = threadIdx.x; bin < p.bins; bin += kThreads) {
    const u64 count = p.earlier[row * p.bins + bin];
    const f64 moved = floor((bin - middle) * ratio) + middle;
    if (count != 0) atomicAdd(counts + Index(fmin(fmax(moved, 0.0), p.bins - 1.0)), count);
  }
}
)cuda";

constexpr char kCountCode[] = R"cuda(
__forceinline__ void run(const Arguments& p) {
  extern __shared__ u32 local[];
  const Index row = blockIdx.x;
  u64* counts = p.counts + row * p.bins;
  for (Index bin = threadIdx.x; kLocal && bin < p.bins; bin += kThreads) local[bin] = 0;
  __syncthreads();
  const f32* __restrict__ x = p.x + row * p.row_stride;
  const f32 inverse = 1.0f / p.width[row];
  const int middle = p.bins / 2;
  const Index step = gridDim.y * kThreads;
  for (Index first = blockIdx.y * kThreads + threadIdx.x; first < p.length; first += kUnroll * step) {
    f32 values[kUnroll];
    for (int u = 0; u < kUnroll; ++u) {
      values[u] = first + u * step < p.length ? x[(first + u * step) * p.stride] : infinity();
    }
    for (const f32 value : values) {
      if (!is_finite(value)) continue;
      // Rounding down keeps a negative value below 0 when its quotient underflows.
      const int bin = min(max(__float2int_rd(__fmul_rd(value, inverse)), -middle), int(p.bins) - 1 - middle) + middle;
      kLocal ? void(atomicAdd(local + bin, 1u)) : void(atomicAdd(counts + bin, 1ull));
    }
  }
  __syncthreads();
  for (Index bin = threadIdx.x; kLocal && bin < p.bins; bin += kThreads) {
    if (local[bin] != 0) atomicAdd(counts + bin, u64(local[bin]));
  }
}
)cuda";

// Copies move bits, so all dtypes of one size share their code.
const char* bits_type(DType dtype) {
  const std::size_t size = dtype_size(dtype);
  return size == 1 ? "u8" : size == 2 ? "u16" : size == 4 ? "u32" : "u64";
}

struct PastedPiece {
  View source;
  Layout window;
};

// In one launch, so the windows must not overlap.
void paste_together(Span<PastedPiece> pieces, const Paste* moving, KernelLowering& lowering) {
  constexpr std::int64_t kElementsPerThread = 4, kMostBlocks = 4096;
  int outer_axes = 0;
  std::int64_t longest = 0;
  for (const PastedPiece& piece : pieces) {
    outer_axes =
        std::max({outer_axes, piece.source.layout.coalesced().rank() - 1, piece.window.coalesced().rank() - 1});
    longest = std::max(longest, piece.window.numel());
  }
  LaunchList draft = lowering.draft("paste");
  draft.fixed("kIsBase", moving == nullptr);
  draft.alias("Element", bits_type(lowering.outputs[0].dtype));
  draft.alias("Piece", text("struct { Element* source; u64 first, count; Walk<", outer_axes, "> from, to; }"));
  draft.pointer("y", lowering.outputs[0], "Element");
  draft.pointer("offset", moving != nullptr ? lowering.inputs[Paste::kOffset] : View{});
  draft.index("offset_stride", moving != nullptr ? moving->offset_stride : 0);
  draft.index("last_offset", moving != nullptr ? moving->last_offset : 0);
  // Room for a power of two of them, so that few counts need code of their own.
  const std::size_t room = std::size_t{1} << log2_up(static_cast<std::int64_t>(pieces.size()));
  draft.member(text("Piece pieces[", room, "]"));
  for (std::size_t place = 0; place < room; ++place) {
    const PastedPiece& piece = pieces[std::min(place, pieces.size() - 1)];
    draft.put_address(piece.source);
    draft.put(piece.window.offset);
    draft.put(piece.window.numel());
    draft.put_walk(piece.source.layout.coalesced(), outer_axes);
    draft.put_walk(piece.window.coalesced(), outer_axes);
  }
  draft.code(kPasteCode);
  lowering.add(draft.finish(std::min(divide_up(longest, kBlockThreads * kElementsPerThread), kMostBlocks),
                            static_cast<std::int64_t>(pieces.size())));
}

}  // namespace

void lower(const Gather& /*gather*/, KernelLowering& lowering) {
  const View& source = lowering.inputs[Gather::kSource];
  const View& indices = lowering.inputs[Gather::kIndices];
  const View& y = lowering.outputs[0];
  LaunchList draft = lowering.draft("gather");
  draft.alias("Element", bits_type(y.dtype));
  draft.index("count", y.numel());
  draft.index("choices", source.extent(1));
  draft.index("choice_stride", source.stride(1));
  draft.walk("source_walk", {indices.layout.shape, {source.stride(0), 0, source.stride(2)}});
  draft.walk("index_walk", indices.layout);
  draft.pointer("source", source, "Element");
  draft.pointer("indices", indices);
  draft.pointer("y", y, "Element");
  draft.code(kGatherCode);
  lowering.add(draft.finish_for(y.numel()));
}

void lower(const ScatterAdd& /*scatter*/, KernelLowering& lowering) {
  constexpr std::int64_t kEnoughThreads = 1 << 17;
  const View& y = lowering.outputs[0];
  const std::int64_t columns = y.extent(0) * y.extent(2);
  const std::int64_t shares = std::int64_t{1} << log2_up(std::min(y.extent(1), divide_up(kEnoughThreads, columns)));
  LaunchList draft = lowering.draft("scatter_add");
  draft.index("outer", y.extent(0));
  draft.index("targets", y.extent(1));
  draft.index("terms", lowering.inputs[ScatterAdd::kSource].extent(1));
  draft.divisor("inner", y.extent(2));
  draft.divisor("shares", shares);
  for (const ScatterAdd::Input input : {ScatterAdd::kSource, ScatterAdd::kIndices}) {
    const char* name = input == ScatterAdd::kSource ? "source" : "indices";
    draft.pointer(name, lowering.inputs[input]);
    for (const int axis : {0, 1, 2}) draft.index(text(name, "_stride", axis), lowering.inputs[input].stride(axis));
  }
  draft.pointer("y", y);
  draft.code(kScatterCode);
  lowering.add(draft.finish_for(columns * shares));
}

void lower(const Paste& paste, KernelLowering& lowering) {
  constexpr std::size_t kPiecesPerLaunch = 32;
  const View& base = lowering.inputs[Paste::kBase];
  const std::int64_t count = lowering.outputs[0].numel();
  if (base.present()) paste_together({{base, Layout::dense({count})}}, nullptr, lowering);

  std::vector<PastedPiece> pieces;
  std::int64_t pasted = 0;
  for (std::size_t place = 0; place < paste.windows.size(); ++place) {
    pasted += paste.windows[place].numel();
    if (paste.windows[place].numel() > 0)
      pieces.push_back({lowering.inputs[Paste::kPieces + place], paste.windows[place]});
  }
  // Windows that cover the output with nothing to spare cannot overlap.
  const std::size_t at_once = !base.present() && pasted == count ? kPiecesPerLaunch : 1;
  for (std::size_t first = 0; first < pieces.size(); first += at_once) {
    paste_together({pieces.data() + first, std::min(at_once, pieces.size() - first)}, &paste, lowering);
  }
}

void lower(const Histogram& /*histogram*/, KernelLowering& lowering) {
  constexpr std::int64_t kMostLocalBins = 8192, kUnroll = 8, kEnoughBlocks = 1024;
  const View& x = lowering.inputs[Histogram::kX];
  const View& counts = lowering.outputs[0];
  const std::int64_t rows = counts.extent(0), bins = counts.extent(1), length = x.extent(1);
  const auto start = [&](const char* name, const char* code) {
    LaunchList draft = lowering.draft(name);
    draft.index("bins", bins);
    draft.pointer("counts", counts, "u64");
    draft.pointer("width", lowering.inputs[Histogram::kWidth]);
    draft.code(code);
    return draft;
  };

  LaunchList rebin = start("rebin", kRebinCode);
  rebin.pointer("earlier", lowering.inputs[Histogram::kEarlierCounts], "u64");
  rebin.pointer("earlier_width", lowering.inputs[Histogram::kEarlierWidth]);
  lowering.add(rebin.finish(rows));
  if (length == 0) return;

  // A block's own counts have 32 bits.
  const std::int64_t slices =
      std::max(std::min(divide_up(length, 4 * kUnroll * kBlockThreads), divide_up(kEnoughBlocks, rows)),
               divide_up(length, std::int64_t{1} << 31));
  const bool local = bins <= kMostLocalBins;
  LaunchList count = start("histogram", kCountCode);
  count.fixed("kLocal", local);
  count.fixed("kUnroll", kUnroll);
  count.index("length", length);
  count.index("row_stride", x.stride(0));
  count.index("stride", x.stride(1));
  count.pointer("x", x);
  lowering.add(count.finish(rows, slices, local ? static_cast<std::size_t>(bins) * sizeof(std::uint32_t) : 0));
}

}  // namespace torshq::detail::gpu
