#include "codegen/c_function.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/half.hpp"
#include "io/decimal.hpp"
#include "kernels/operand_rules.hpp"

namespace torshq::detail::c {
namespace {

constexpr std::size_t kLineLength = 116;
constexpr std::int64_t kMostUnrolledEarly = 16;                             // by GCC, before it makes vectors
constexpr std::int64_t kMostInlinedSteps = 128, kMostInlinedResults = 256;  // which bound the compiler's time

template <class T>
T element_at(const char* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof value);
  return value;
}

Text element_text(DType dtype, const char* bytes) {
  switch (dtype) {
    case DType::f32: return literal(element_at<float>(bytes));
    case DType::i64: return literal(element_at<std::int64_t>(bytes));
    case DType::i32: return literal(std::int64_t{element_at<std::int32_t>(bytes)});
    case DType::i8: return std::to_string(element_at<std::int8_t>(bytes));
    default:
      return std::to_string(dtype_size(dtype) == 2 ? element_at<std::uint16_t>(bytes)
                                                   : element_at<std::uint8_t>(bytes));
  }
}

}  // namespace

const char* type_name(DType dtype) {
  constexpr const char* kNames[] = {"float",   "uint16_t", "uint16_t", "int8_t",
                                    "uint8_t", "int32_t",  "int64_t",  "uint8_t"};
  return kNames[static_cast<int>(dtype)];
}

Text literal(float value) {
  if (std::isnan(value)) return "NAN";
  if (std::isinf(value)) return value > 0 ? "INFINITY" : "-INFINITY";
  if (value == 0) return std::signbit(value) ? "-0.0f" : "0.0f";
  // The shortest digits are made for reading through a double. Where that is halfway between two floats, a compiler,
  // which rounds once, may take the other one.
  Text digits = shortest_decimal(value);
  const auto last_bits = bit_cast<std::uint64_t>(decimal_to_double(digits)) & 0x1FFFFFFFU;
  if (last_bits == 0x10000000U || !std::isnormal(value)) digits = shortest_decimal(double{value});
  return digits + (digits.find_first_of(".e") == Text::npos ? ".0f" : "f");
}

Text literal(std::int64_t value) { return value == INT64_MIN ? "INT64_MIN" : std::to_string(value); }

Text inert(const std::string& words) {
  Text safe;
  for (const char letter : words) {
    const auto code = static_cast<unsigned char>(letter);
    const bool is_plain = code >= ' ' && code < 127 && std::strchr("*\\?\"", letter) == nullptr;
    safe += is_plain ? Text{letter} : Text{'\\', 'x', "0123456789abcdef"[code / 16], "0123456789abcdef"[code % 16]};
  }
  return safe;
}

Text sum_of(const std::vector<Term>& terms, std::int64_t offset) {
  Text sum;
  for (const Term& term : terms) {
    if (term.variable == "0" || term.factor == 0) continue;
    const bool is_sum = term.variable.find_first_of("+-") != Text::npos;
    sum += sum.empty() ? "" : " + ";
    sum +=
        term.factor == 1 ? term.variable : text(is_sum ? "(" : "", term.variable, is_sum ? ") * " : " * ", term.factor);
  }
  if (sum.empty()) return text(offset);
  return offset == 0 ? sum : text(sum, offset < 0 ? " - " : " + ", std::abs(offset));
}

Text Tables::name_of(DType dtype, std::string bytes) {
  if (bytes.empty()) bytes.resize(dtype_size(dtype));  // C has no empty arrays
  return text("weights_", numbers_.emplace(std::pair(dtype, std::move(bytes)), numbers_.size()).first->second);
}

std::size_t Tables::bytes() const {
  std::size_t total = 0;
  for (const auto& entry : numbers_) total += entry.first.second.size();
  return total;
}

Text Tables::definitions() const {
  std::vector<Text> ordered(numbers_.size());
  for (const auto& [table, number] : numbers_) {
    const auto& [dtype, bytes] = table;
    const std::size_t size = dtype_size(dtype);
    Text& code = ordered[number] =
        text("static const ", type_name(dtype), " weights_", number, '[', bytes.size() / size, "] TQ_ALIGNED = {");
    for (std::size_t at = 0, line_end = 0; at < bytes.size(); at += size) {
      const Text element = element_text(dtype, &bytes[at]);
      if (code.size() + element.size() > line_end) line_end = (code += "\n  ").size() + kLineLength;
      (code += element) += ',';
    }
    code += "\n};\n";
  }
  Text all;
  for (const Text& code : ordered) all += code;
  return all;
}

Text Array::at(const std::vector<Text>& indices) const {
  std::vector<Term> terms;
  for (const Text& index : indices) terms.push_back({index, layout.strides[static_cast<int>(terms.size())]});
  return element(sum_of(terms));
}

Array Function::input(std::size_t position, const Text& name, const Shape& order) {
  const SlotUse& use = step.inputs[position];
  const std::size_t size = dtype_size(use.dtype);
  Array array{name, use.layout, use.dtype};
  const auto offset = static_cast<std::size_t>(std::exchange(array.layout.offset, 0));
  const std::byte* const data = known(position);
  if (data == nullptr) {
    add_parameter(name, {use.dtype, false, {}, use.slot, offset * size});
    return array;
  }
  Layout walk = order.empty() ? array.layout : array.layout.permuted(order);
  for (int axis = 0; axis < walk.rank(); ++axis) {
    if (walk.strides[axis] == 0) walk.shape[axis] = std::min<std::int64_t>(walk.shape[axis], 1);
  }
  std::string bytes;
  for (std::int64_t at = 0, count = walk.numel(); at < count; ++at)
    bytes.append(reinterpret_cast<const char*>(data) + static_cast<std::size_t>(element_offset(walk, at)) * size, size);
  const Layout stored = Layout::dense(walk.shape);
  for (int axis = 0; axis < walk.rank(); ++axis)
    array.layout.strides[order.empty() ? axis : static_cast<int>(order[axis])] =
        walk.strides[axis] == 0 ? 0 : stored.strides[axis];
  add_table(name, use.dtype, std::move(bytes));
  return array;
}

Array Function::output(std::size_t position, const Text& name) {
  const SlotUse& use = step.outputs[position];
  add_parameter(name, {use.dtype, true, {}, use.slot});
  return {name, use.layout, use.dtype};
}

Text Function::scratch(const Text& name, DType dtype, std::int64_t count) {
  add_parameter(name, {dtype, true, {}, SlotUse::kAbsent, 0, static_cast<std::size_t>(count) * dtype_size(dtype)});
  return name;
}

bool Function::is_literal(std::size_t position) const {
  const Layout& layout = step.inputs[position].layout;
  return known(position) != nullptr && step.inputs[position].dtype == DType::f32 && layout.numel() > 0 &&
         element_offset(layout, layout.numel() - 1) == layout.offset;
}

Text Function::number(std::size_t position, const Text& name, const Text& index) {
  if (is_literal(position)) return element_text(DType::f32, reinterpret_cast<const char*>(known(position)));
  return input(position, name).element(step.inputs[position].layout.numel() == 1 ? "0" : index);
}

Text Function::add_table(const Text& name, DType dtype, std::string bytes) {
  add_parameter(name, {dtype, false, tables_.name_of(dtype, std::move(bytes))});
  return name;
}

void Function::add_parameter(const Text& name, Argument argument) {
  parameters_.push_back(text(argument.is_written ? "" : "const ", type_name(argument.dtype), "* restrict ", name));
  arguments.push_back(std::move(argument));
}

void Function::add_line(std::initializer_list<Piece> pieces) {
  body_ += Text(2 * static_cast<std::size_t>(depth_), ' ') + join_pieces(pieces) + '\n';
}

Text Function::loop(const Text& name, std::int64_t count) { return loop(name, text(count)); }

Text Function::loop(const Text& name, const Text& count) {
  if (count == "1") return "0";
  open("for (ptrdiff_t ", name, " = 0; ", name, " < ", count, "; ++", name, ')');
  return name;
}

Text Function::lanes(const Text& name, const Text& count) {
  const bool is_number = count.find_first_not_of("0123456789") == Text::npos;
  const bool is_unrolled_as_vectors = is_number && std::stoll(count) > kMostUnrolledEarly && is_inlined();
  if (count != "1" && !is_unrolled_as_vectors) line("TQ_LANES");
  return loop(name, count);
}

Block Function::blocks(const Text& name, std::int64_t count, std::int64_t most, bool fixed) {
  if (count <= most) return {"0", text(count), count};
  std::int64_t size = most;
  while (!fixed && size > 0 && count % size != 0) size -= 16;
  if (size <= 0) size = most;
  open("for (ptrdiff_t ", name, " = 0; ", name, " < ", count, "; ", name, " += ", size, ')');
  if (count % size == 0) return {name, text(size), size};
  return {name, let(name + "_width", text(name, " + ", size, " <= ", count, " ? ", size, " : ", count % size)), size};
}

Text Function::let(const Text& name, const Text& value) {
  if (value.find(' ') == Text::npos) return value;
  line("const ptrdiff_t ", name, " = ", value, ';');
  return name;
}

void Function::close_to(int depth) {
  while (depth_ > depth) --depth_, line('}');
}

bool Function::is_inlined() const {
  // Temporaries share their memory. Within one function, C lets a compiler reorder its uses as different types.
  const auto holds_other_type = [&](const SlotUse& use) {
    return use.present() && use.dtype != DType::f32 && frozen_.home(use).kind != SlotHome::Kind::state;
  };
  if (frozen_.state.empty() || frozen_.draft.step_count() > kMostInlinedSteps ||
      std::holds_alternative<IntegerLayer>(step.kernel) ||
      std::any_of(step.inputs.begin(), step.inputs.end(), holds_other_type) ||
      std::any_of(step.outputs.begin(), step.outputs.end(), holds_other_type)) {
    return false;
  }
  const bool writes_ring = std::holds_alternative<Paste>(step.kernel) && has(Paste::kOffset) && !has(Paste::kBase);
  return (writes_ring ? step.inputs[Paste::kPieces].layout.shape : step.result_shape()).numel() <= kMostInlinedResults;
}

void Function::return_if(const Text& failure) {
  can_fail_ = true;
  line("if (", failure, ") return 1;");
}

Text Function::finish() {
  close_to(1);
  if (can_fail_) line("return 0;");
  Text head = "(";
  std::size_t line_end = kLineLength - 40;
  for (const Text& parameter : parameters_) {
    if (head.size() > 1) head += ',';
    if (head.size() + parameter.size() > line_end) line_end = (head += "\n   ").size() + kLineLength - 4;
    head += (head.size() > 1 ? " " : "") + parameter;
  }
  return head + ") {\n" + body_ + "}\n";
}

}  // namespace torshq::detail::c
