#include "cpu/epilogue.hpp"

#define TORSHQ_KERNEL_TEXT "cpu/epilogue.inc"
#include "cpu/isa/each.inc"

namespace torshq::detail {
namespace {

ByteQuantizer quantizer_of(const Epilogue& epilogue, const KernelCall& call) {
  if (!call.outputs[Epilogue::kCodes].present()) return {0, 0, 0, 0};
  const bool clips = epilogue.activation == Epilogue::Activation::clip;
  return {*call.inputs[Epilogue::kCodeScale].as<float>(),
          *call.inputs[Epilogue::kCodeZero].as<float>(),
          epilogue.code_lo,
          epilogue.code_hi,
          clips ? epilogue.clip_lo : -kInfiniteFloat,
          clips ? epilogue.clip_hi : kInfiniteFloat};
}

}  // namespace

BoundEpilogue::BoundEpilogue(const Epilogue& epilogue, const KernelCall& call)
    : Epilogue(epilogue),
      bias(call.inputs[kBias].as<float>()),
      scale(call.inputs[kScale].as<float>()),
      shift(call.inputs[kShift].as<float>()),
      residual(call.inputs[kResidual].as<float>()),
      values(call.outputs[kValues].as<float>()),
      codes(call.outputs[kCodes].as<std::uint8_t>()),
      quantizer(quantizer_of(epilogue, call)) {}

void finish_products(const BoundEpilogue& stages, const ProductTile& tile) {
  TORSHQ_DISPATCH(finish_tile)(stages, tile);
}

}  // namespace torshq::detail
