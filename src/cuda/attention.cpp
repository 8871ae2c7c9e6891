// Attention that never holds its scores.
#include <algorithm>

#include "base/error.hpp"
#include "cuda/attention_code.hpp"
#include "cuda/lower.hpp"
#include "cuda/product.hpp"
#include "cuda/product_code.hpp"
#include "cuda/tile_code.hpp"

namespace torshq::detail::gpu {
namespace {

// A warp's instruction, and a warpgroup's.
std::string attention_instructions(DType type, const Target& target) {
  const char* const name = dtype_name(type);
  std::string places, sums;
  for (int place = 0; place < 32; ++place) {
    places += text(place > 0 ? ", %" : "%", place);
    sums += text(place > 0 ? ", " : "", "\"+f\"(d[", place / 4, "][", place % 4, "])");
  }
  return text(half_instructions(type, target),
              "template <bool kTransposed> __forceinline__ void wgmma(f32 (*d)[4], Chunk a, u64 b, int adds) {\n",
              "asm volatile(\"{ .reg .pred add; setp.ne.b32 add, %37, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32.",
              name, '.', name, " {", places, "}, {%32, %33, %34, %35}, %36, add, 1, 1, %38; }\"\n: ", sums,
              R"( : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "l"(b), "r"(adds), "n"(int(kTransposed)))",
              R"( : "memory"); })");
}

class AttentionLowering {
 public:
  AttentionLowering(const RoundedAttention& attention, KernelLowering& lowering)
      : attention_(attention),
        lowering_(lowering),
        query_(operand(RoundedAttention::kQuery)),
        key_(operand(RoundedAttention::kKey)),
        value_(operand(RoundedAttention::kValue)),
        batch_(sub_shape(query_.layout.shape, 0, query_.layout.rank() - 2)) {}

  void forward() {
    Pass pass = start("attention", query_, 256, false);
    add_matrix(pass.draft, "y", output(RoundedAttention::kResult, query_.extent(-2), value_.extent(-1)));
    pass.draft.pointer("statistics", lowering_.outputs[RoundedAttention::kStatistics]);
    finish(pass, kAttentionForwardCode, 2);
  }

  void gradient() {
    const View by_y = operand(RoundedAttention::kYGradient), y = operand(RoundedAttention::kY);
    const View notes = lowering_.temporary(DType::f32, {batch_.numel(), query_.extent(-2), 4});
    Pass queries = start("attention_query_gradient", query_, 128, false);
    add_matrix(queries.draft, "y", y);
    add_matrix(queries.draft, "by_y", by_y);
    add_matrix(queries.draft, "by_query", output(0, query_.extent(-2), query_.extent(-1)));
    queries.draft.pointer("statistics", lowering_.inputs[RoundedAttention::kRowStatistics]);
    queries.draft.pointer("notes", notes, "void");
    finish(queries, kAttentionQueryGradientCode, 3);
    if (!lowering_.outputs[1].present() && !lowering_.outputs[2].present()) return;

    Pass keys = start("attention_key_gradient", key_, 128, true);
    add_matrix(keys.draft, "by_y", by_y);
    add_matrix(keys.draft, "by_key", output(1, key_.extent(-2), key_.extent(-1)));
    add_matrix(keys.draft, "by_value", output(2, key_.extent(-2), value_.extent(-1)));
    keys.draft.pointer("notes", notes, "void");
    finish(keys, kAttentionKeyGradientCode, 2);
  }

 private:
  struct Pass {
    LaunchList draft;
    std::int64_t blocks, shared_bytes;
  };

  bool is_wide() const { return std::max(key_.extent(-1), value_.extent(-1)) > 64; }

  // In the kernel's type, with rows that can be read 16 bytes at a time.
  View operand(RoundedAttention::Input position) const {
    const View& given = lowering_.inputs[position];
    const bool serves = given.dtype == attention_.type && has_runs(given, -1, RoundedAttention::kWidthUnit);
    return serves ? given : copied_as(given, attention_.type, lowering_);
  }

  // As [batch..., rows, width]. One that nobody wants goes to the workspace.
  View output(std::size_t position, std::int64_t rows, std::int64_t width) const {
    View view = lowering_.outputs[position];
    if (!view.present()) return lowering_.temporary(attention_.type, joined(batch_, {rows, width}));
    if (!is_aligned(view, 2)) fail("cuda: attention's results must be aligned to pairs of elements");
    const int outer = batch_.rank() - attention_.inner_axes;
    Shape order;
    for (int axis = 0; axis < batch_.rank(); ++axis) order.push_back(axis < outer ? axis : axis + 1);
    view.layout = view.layout.permuted(joined(order, {outer, batch_.rank() + 1}));
    return view;
  }

  // A block keeps half as many rows of `own` as it has threads.
  Pass start(const char* name, const View& own, int threads, bool noted) const {
    constexpr std::int64_t kCachedBytes = 24 << 20, kPanelBytes = 64 * 128, kNoteBytes = 64 * 16;
    const View& mask = lowering_.inputs[RoundedAttention::kMask];
    const std::int64_t key_width = key_.extent(-1), value_width = value_.extent(-1);
    const std::int64_t tiles = divide_up(own.extent(-2), threads / 2), stages = is_wide() ? 2 : 3;
    const std::int64_t stage_bytes =
        (divide_up(key_width, 64) + divide_up(value_width, 64)) * kPanelBytes + (noted ? kNoteBytes : 0);
    LaunchList draft = lowering_.draft(name, threads);
    draft.types(kFactorCode);
    draft.alias("Half", device_type(attention_.type));
    draft.fixed("kWarpgroups", lowering_.target.has_warpgroups());
    draft.fixed("kKeyWidth", key_width);
    draft.fixed("kValueWidth", value_width);
    draft.fixed("kCausal", attention_.causal);
    draft.fixed("kMasked", mask.present());
    draft.fixed("kBoolean", mask.dtype == DType::boolean);
    draft.fixed("kNoted", noted);
    draft.fixed("kStages", stages);
    draft.fixed("kStageBytes", stage_bytes);
    declare_writer(attention_.coded, draft, lowering_);
    add_matrix(draft, "query", query_);
    add_matrix(draft, "key", key_);
    add_matrix(draft, "value", value_);
    add_matrix(draft, "mask", mask.present() ? mask : query_);
    draft.real("scale", attention_.scale);
    draft.index("layers", batch_.numel());
    draft.index("tiles", tiles);
    const std::int64_t layer_bytes = 2 * (key_width + value_width) * std::max(query_.extent(-2), key_.extent(-2));
    draft.index("layers_at_once", std::clamp<std::int64_t>(kCachedBytes / layer_bytes, 1, batch_.numel()));
    return {std::move(draft), tiles * batch_.numel(), stages * stage_bytes};
  }

  // With several blocks at once, one multiplies while another takes exponentials.
  void finish(Pass& pass, const char* code, int resident) const {
    pass.draft.code(
        text(kSwizzleCode, attention_instructions(attention_.type, lowering_.target), kAttentionTileCode, code));
    lowering_.add(
        pass.draft.finish(pass.blocks, 1, static_cast<std::size_t>(pass.shared_bytes), is_wide() ? 1 : resident));
  }

  const RoundedAttention& attention_;
  KernelLowering& lowering_;
  View query_, key_, value_;
  Shape batch_;
};

}  // namespace

void lower(const RoundedAttention& attention, KernelLowering& lowering) {
  AttentionLowering passes(attention, lowering);
  attention.gradient ? passes.gradient() : passes.forward();
}

}  // namespace torshq::detail::gpu
