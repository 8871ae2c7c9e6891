#include "cpu/float/routines.hpp"

#include <utility>

#include "cpu/epilogue.hpp"
#include "cpu/float/output.hpp"

#define TORSHQ_KERNEL_TEXT "cpu/float/routines.inc"
#include "cpu/isa/each.inc"

namespace torshq::detail::f32 {

const Routines& routines() { return *TORSHQ_DISPATCH(kFloatRoutinesAddress); }

Output::Output(const BoundEpilogue& stages) : stages_(stages), identity_(stages.is_identity()) {}

void Output::add_to_lookahead(const Region& region, Lookahead& ahead) const {
  for (const float* data : {stages_.residual, static_cast<const float*>(stages_.values)}) {
    if (data != nullptr) ahead.add_rows(data + region.offset, region.stride, region.rows, region.columns);
  }
}

Rows Output::sums(const Region& region, Scratch& scratch) const {
  if (stages_.values != nullptr) return {stages_.values + region.offset, region.stride};
  const Index stride = round_up(region.columns, kLineFloats);
  return {scratch.take<float>(region.rows * stride), stride};
}

TileStages Output::tile_stages(Rows sums, const Region& region) const {
  const bool clips = stages_.activation == Epilogue::Activation::clip && stages_.clip_lo <= stages_.clip_hi;
  const bool is_hardswish = stages_.activation == Epilogue::Activation::hardswish;
  const bool suits = (clips || is_hardswish || stages_.activation == Epilogue::Activation::none) &&
                     stages_.bias != nullptr && stages_.scale == nullptr && stages_.shift == nullptr &&
                     stages_.residual == nullptr && stages_.codes == nullptr &&
                     sums.data == stages_.values + region.offset;
  if (!suits) return {};
  return {stages_.bias + region.channel, clips ? stages_.clip_lo : -kInfiniteFloat,
          clips ? stages_.clip_hi : kInfiniteFloat, is_hardswish};
}

void Output::finish(Rows sums, const Region& region) const {
  if (!identity_) {
    finish_products(
        stages_, {sums.data, sums.stride, region.rows, region.columns, region.channel, region.offset, region.stride});
  } else if (float* const values = stages_.values + region.offset; values != sums.data) {
    routines().copy(sums.data, sums.stride, {values, region.stride}, region.rows, region.columns);
  }
}

void with_output(const Epilogue& epilogue, const KernelCall& call, FunctionRef<void(const Output&)> body) {
  const BoundEpilogue stages(epilogue, call);
  body(Output(stages));
}

}  // namespace torshq::detail::f32
