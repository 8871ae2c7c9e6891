// Telling how a file quantizes a layer's input.
#pragma once
#include <map>

#include "onnx/import/importer.hpp"

namespace torshq::detail::onnx {

inline bool holds_codes(const GraphValue& operand) {
  return operand.dtype() == DType::i8 || operand.dtype() == DType::u8;
}

// Matches nested calls, as in "Mul(a,Add(b,1))", of nodes with no attributes. Each letter stands for one slot.
class SpelledForm {
 public:
  explicit SpelledForm(const Translation& in) : in_(in) {}

  bool matches(Slot slot, std::string_view form);
  Slot operator[](char letter) { return slots_[letter]; }
  double number(Slot slot) const;  // NaN unless it is a constant with no axes

 private:
  bool take(Slot slot, std::string_view& form);

  const Translation& in_;
  std::map<char, Slot> slots_;
};

// Whether the constant lists the last `count` axes.
bool are_last_axes(const Translation& in, Slot slot, std::int64_t count);

// Where the layer can quantize its input itself, x becomes what the file quantized. The layer's dynamic range would
// cover the last `dynamic_axes` axes.
InputQuantization take_quantized_input(const Translation& in, Slot& x, int dynamic_axes);

}  // namespace torshq::detail::onnx
