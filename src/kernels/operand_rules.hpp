// Readings of the descriptors, for whatever sets a kernel up ahead of time.
#pragma once
#include <algorithm>

#include "kernels/kernel.hpp"

namespace torshq::detail {

// Where the element lies that has this place in row-major order, with the layout's offset.
inline std::int64_t element_offset(const Layout& layout, std::int64_t position) {
  std::int64_t offset = layout.offset;
  for (int axis = layout.rank() - 1; axis >= 0; position /= layout.shape[axis--])
    offset += position % layout.shape[axis] * layout.strides[axis];
  return offset;
}

// Whether each result depends on nothing but the constants and the inputs at its own position.
inline bool is_pointwise(const Program& program) {
  const auto is_placed = [](const Instruction& at) {
    return at.opcode == Opcode::index || at.opcode == Opcode::uniform;
  };
  const auto folds = [](const Store& store) { return store.fold != Fold::none; };
  return std::none_of(program.code.begin(), program.code.end(), is_placed) &&
         std::none_of(program.stores.begin(), program.stores.end(), folds);
}

// As a Map would have it. There is one.
inline Instruction activation_of(const Epilogue& epilogue) {
  Instruction instruction{Opcode::clip, {}, DType::f32, 0, epilogue.clip_lo, epilogue.clip_hi};
  switch (epilogue.activation) {
    case Epilogue::Activation::gelu: instruction.opcode = Opcode::gelu; break;
    case Epilogue::Activation::gelu_tanh: instruction.opcode = Opcode::gelu_tanh; break;
    case Epilogue::Activation::silu: instruction.opcode = Opcode::silu; break;
    case Epilogue::Activation::hardswish: instruction.opcode = Opcode::hardswish; break;
    case Epilogue::Activation::clip:
    case Epilogue::Activation::none: break;
  }
  return instruction;
}

}  // namespace torshq::detail
