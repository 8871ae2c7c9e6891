// The C of the kernels that go element by element.
#include <algorithm>
#include <cstring>
#include <set>

#include "codegen/c_steps.hpp"
#include "kernels/operand_rules.hpp"

namespace torshq::detail::c {
namespace {

// Nested loops over positions, cut wherever an operand's walk has a seam, so that its offset is a sum of strides.
class LoopNest {
 public:
  // `seams` must be among the cuts. Each divides the next.
  LoopNest(std::int64_t count, const std::vector<Layout>& layouts, std::set<std::int64_t> seams = {}) {
    seams.insert({1, count});
    for (const Layout& layout : layouts) {
      for (const std::int64_t seam : seams_of(layout)) {
        const auto fits = [&](std::int64_t other) { return other % seam == 0 || seam % other == 0; };
        if (std::all_of(seams.begin(), seams.end(), fits)) seams.insert(seam);
      }
    }
    for (auto seam = seams.rbegin(); *seam != 1; ++seam)
      axes_.push_back({text('i', axes_.size()), *seam / *std::next(seam), *std::next(seam)});
    seams_ = std::move(seams);
  }

  // Those whose step, in positions, lies inside [least, end), or outside.
  void open(Function& f, std::int64_t least, std::int64_t end, bool inside) const {
    for (const Axis& axis : axes_) {
      if ((axis.unit >= least && axis.unit < end) != inside) continue;
      axis.unit == 1 ? f.lanes(axis.name, text(axis.extent)) : f.loop(axis.name, axis.extent);
    }
  }

  Text offset(const Layout& given) const {
    const Layout layout = given.coalesced();
    const std::set<std::int64_t> own = seams_of(layout);
    std::vector<Term> terms;
    if (std::includes(seams_.begin(), seams_.end(), own.begin(), own.end())) {
      for (const Axis& axis : axes_) terms.push_back({axis.name, element_offset(layout, axis.unit) - layout.offset});
      return sum_of(terms, layout.offset);
    }
    std::int64_t unit = layout.numel();
    for (int axis = 0; axis < layout.rank(); ++axis) {
      unit /= layout.shape[axis];
      terms.push_back({text('(', offset(Layout::dense({layout.numel()})), ") / ", unit, " % ", layout.shape[axis]),
                       layout.strides[axis]});
    }
    return sum_of(terms, layout.offset);
  }

 private:
  struct Axis {
    Text name;
    std::int64_t extent, unit;
  };

  static std::set<std::int64_t> seams_of(const Layout& given) {
    const Layout layout = given.coalesced();
    std::set<std::int64_t> seams;
    std::int64_t unit = 1;
    for (int axis = layout.rank() - 1; axis >= 0; --axis) seams.insert(unit *= layout.shape[axis]);
    return seams;
  }

  std::vector<Axis> axes_;
  std::set<std::int64_t> seams_;
};

// In these patterns A, B and C stand for the operands, and L and H for the bounds.
const char* cast_pattern(DType from, DType to) {
  const bool whole = in_integer_lane(from);
  switch (to) {
    case DType::f32: return whole ? "(float)A" : "A";
    case DType::f16: return "tq_from_f16(tq_to_f16((float)A))";
    case DType::bf16: return whole ? "tq_integer_as_bf16(A)" : "tq_from_bf16(tq_to_bf16(A))";
    case DType::i8: return whole ? "(float)(int8_t)A" : "(float)(int8_t)tq_truncate(A)";
    case DType::u8: return whole ? "(float)(uint8_t)A" : "(float)(uint8_t)tq_truncate(A)";
    case DType::i32: return whole ? "(int32_t)A" : "(int32_t)tq_truncate(A)";
    case DType::i64: return whole ? "A" : "tq_truncate(A)";
    default: return "A != 0 ? 1.0f : 0.0f";
  }
}

Text pattern_of(const Instruction& instruction, DType source) {
  const bool whole = in_integer_lane(source);
  switch (instruction.opcode) {
    case Opcode::cast: return cast_pattern(source, instruction.type);
    case Opcode::neg: return whole ? "(int64_t)(0 - (uint64_t)A)" : "-A";
    case Opcode::abs: return whole ? "A < 0 ? (int64_t)(0 - (uint64_t)A) : A" : "tq_abs(A)";
    case Opcode::sign: return whole ? "(A > 0) - (A < 0)" : "A < 0 ? -1.0f : A > 0 ? 1.0f : 0.0f";
    case Opcode::sqrt: return "sqrtf(A)";
    case Opcode::clip: return "tq_clip(A, L, H)";
    case Opcode::add: return whole ? "(int64_t)((uint64_t)A + (uint64_t)B)" : "A + B";
    case Opcode::sub: return whole ? "(int64_t)((uint64_t)A - (uint64_t)B)" : "A - B";
    case Opcode::mul: return whole ? "(int64_t)((uint64_t)A * (uint64_t)B)" : "tq_mul(A, B)";
    case Opcode::div: return whole ? "tq_quotient(A, B)" : "tq_div(A, B)";
    case Opcode::fmod: return whole ? "tq_remainder(A, B)" : "fmodf(A, B)";
    case Opcode::pow: return "tq_pow(A, B)";
    case Opcode::min: return whole ? "tq_least(A, B)" : "tq_min(A, B)";
    case Opcode::max: return whole ? "tq_most(A, B)" : "tq_max(A, B)";
    case Opcode::equal: return "A == B ? 1.0f : 0.0f";
    case Opcode::not_equal: return "A != B ? 1.0f : 0.0f";
    case Opcode::less: return "A < B ? 1.0f : 0.0f";
    case Opcode::less_equal: return "A <= B ? 1.0f : 0.0f";
    case Opcode::select: return "A != 0 ? B : C";
    case Opcode::scale_shift: return "tq_mul(A, B) + C";
    case Opcode::quantize:
    case Opcode::fake_quantize:
    case Opcode::in_code_range: return text("tq_", opcode_name(instruction.opcode), "(A, B, C, L, H)");
    default: return text("tq_", opcode_name(instruction.opcode), "(A)");
  }
}

Text loaded(DType dtype, const Text& element) {
  if (dtype == DType::f16 || dtype == DType::bf16) return text("tq_from_", dtype, '(', element, ')');
  return dtype == DType::boolean ? element + " != 0 ? 1.0f : 0.0f" : element;
}

Text stored(DType dtype, const Text& value) {
  if (dtype == DType::f16 || dtype == DType::bf16) return text("tq_to_", dtype, '(', value, ')');
  return dtype == DType::f32 || dtype == DType::i64 ? value : text('(', type_name(dtype), ')', value);
}

const char* register_type(DType type) { return in_integer_lane(type) ? "int64_t" : "float"; }

Instruction combining(Fold fold) {
  return {fold == Fold::sum       ? Opcode::add
          : fold == Fold::product ? Opcode::mul
          : fold == Fold::min     ? Opcode::min
                                  : Opcode::max};
}

const char* neutral_of(Fold fold, DType type) {
  if (fold == Fold::sum || fold == Fold::product) return fold == Fold::sum ? "0" : "1";
  if (in_integer_lane(type)) return fold == Fold::min ? "INT64_MAX" : "INT64_MIN";
  return fold == Fold::min ? "INFINITY" : "-INFINITY";
}

}  // namespace

Text checked_index(Function& f, const Text& element, std::int64_t extent) {
  f.line("const int64_t index = ", element, ';');
  f.return_if(text("index < 0 || index >= ", extent));
  return "(ptrdiff_t)index";
}

Text expression_of(const Instruction& instruction, DType source, const std::vector<Text>& operands) {
  Text expression;
  for (const char letter : pattern_of(instruction, source)) {
    if (letter >= 'A' && letter <= 'C') {
      expression += operands[static_cast<std::size_t>(letter - 'A')];
    } else {
      expression += letter == 'L' ? literal(instruction.lo) : letter == 'H' ? literal(instruction.hi) : Text{letter};
    }
  }
  return expression;
}

void write_map(Function& f, const Map& map) {
  if (map.count() == 0) return f.refuse("it reduces an axis with no elements");
  const Program& program = map.program;
  const bool folds = std::any_of(program.stores.begin(), program.stores.end(),
                                 [](const Store& store) { return store.fold != Fold::none; });
  const std::int64_t inner = folds ? map.inner : 1, row = folds ? map.reduced * map.inner : 1;
  std::vector<Array> inputs, outputs;
  std::vector<Layout> layouts;
  for (std::size_t place = 0; place < f.step.inputs.size(); ++place) {
    inputs.push_back(f.is_literal(place) ? Array() : f.input(place, text('x', place)));
    layouts.push_back(inputs.back().layout);
  }
  for (std::size_t place = 0; place < f.step.outputs.size(); ++place)
    outputs.push_back(f.output(place, text('y', place)));
  const LoopNest nest(map.count(), layouts, {inner, row});
  const Shape parts = {map.count() / row, row / inner, inner};
  const Text position = nest.offset(Layout::dense(parts));
  const auto has_lanes = [&](std::size_t place) {
    const Fold fold = program.stores[place].fold;
    return !in_integer_lane(outputs[place].dtype) && (fold == Fold::sum || fold == Fold::product);
  };

  nest.open(f, inner, row, false);
  const int outside_folds = f.depth();
  for (std::size_t place = 0; place < outputs.size(); ++place) {
    const Fold fold = program.stores[place].fold;
    if (has_lanes(place)) {
      f.line("double fold", place, "[16] = ", fold == Fold::sum ? "{0};" : "{1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1};");
    } else if (fold != Fold::none) {
      f.line(register_type(outputs[place].dtype), " fold", place, " = ", neutral_of(fold, outputs[place].dtype), ';');
    }
  }
  nest.open(f, inner, row, true);
  for (std::size_t place = 0; place < program.code.size(); ++place) {
    const Instruction& instruction = program.code[place];
    std::vector<Text> operands;
    DType source = DType::f32;
    for (int operand = 0; operand < operand_count(instruction.opcode); ++operand) {
      operands.push_back(text('v', instruction.operands[operand]));
      source = program.code[instruction.operands[operand]].type;
    }
    Text value;
    if (instruction.opcode == Opcode::uniform) return f.refuse("it draws random numbers");
    if (instruction.opcode == Opcode::load) {
      const Array& input = inputs[instruction.slot];
      value = input.name.empty() ? f.number(instruction.slot, {})
                                 : loaded(input.dtype, input.element(nest.offset(input.layout)));
    } else if (instruction.opcode == Opcode::constant) {
      const Constant constant = f.constant(instruction.slot);
      value = in_integer_lane(instruction.type) ? literal(constant.integer) : literal(constant.real);
    } else if (operands.size() == 2 && operands[0] == operands[1] && instruction.opcode >= Opcode::equal) {
      f.line("const ", register_type(source), " same", place, " = ", operands[0], ';');  // or a compiler would warn
      value = expression_of(instruction, source, {operands[0], text("same", place)});
    } else {
      value = instruction.opcode == Opcode::index ? position : expression_of(instruction, source, operands);
    }
    f.line("const ", register_type(instruction.type), " v", place, " = ", value, ';');
  }
  for (std::size_t place = 0; place < outputs.size(); ++place) {
    const Store& store = program.stores[place];
    const Array& output = outputs[place];
    const Text value = text('v', store.source), fold = text("fold", place);
    if (has_lanes(place)) {
      f.line(fold, "[(", nest.offset({parts, {0, 1, 0}}), ") & 15] ", store.fold == Fold::sum ? '+' : '*', "= (double)",
             value, ';');
    } else if (store.fold != Fold::none) {
      f.line(fold, " = ", expression_of(combining(store.fold), output.dtype, {fold, value}), ';');
    } else {
      f.line(output.element(position), " = ", stored(output.dtype, value), ';');
    }
  }
  f.close_to(outside_folds);
  for (std::size_t place = 0; place < outputs.size(); ++place) {
    const Fold fold = program.stores[place].fold;
    if (fold == Fold::none) continue;
    const Text total = has_lanes(place) ? text("tq_join_lanes(fold", place, ", ", fold == Fold::product ? 1 : 0, ')')
                                        : text("fold", place);
    f.line(outputs[place].element(nest.offset({parts, {inner, 0, 1}})), " = ", stored(outputs[place].dtype, total),
           ';');
  }
}

void write_paste(Function& f, const Paste& paste) {
  const Array y = f.output(0, "y");
  Text moved = "0";
  if (f.has(Paste::kOffset))
    moved = checked_index(f, f.input(Paste::kOffset, "offset").element("0"), paste.last_offset + 1);
  if (f.has(Paste::kBase))
    f.line("memcpy(y, ", f.input(Paste::kBase, "base").name, ", ", y.layout.numel(), " * sizeof *y);");
  for (std::size_t place = 0; place < paste.windows.size(); ++place) {
    const Layout& window = paste.windows[place];
    if (window.numel() == 0) continue;
    const Array piece = f.input(Paste::kPieces + place, text("piece", place));
    const LoopNest nest(window.numel(), {window, piece.layout});
    nest.open(f, 0, 0, false);
    f.line(y.element(sum_of({{moved, paste.offset_stride}, {nest.offset(window)}})), " = ",
           piece.element(nest.offset(piece.layout)), ';');
    f.close_to(1);
  }
}

void write_gather(Function& f) {
  const Array source = f.input(Gather::kSource, "source"), indices = f.input(Gather::kIndices, "indices");
  const Array y = f.output(0, "y");
  const bool whole_rows = indices.layout.strides[2] == 0;
  const Text o = f.loop("o", y.extent(0)), j = f.loop("j", y.extent(1));
  Text i = whole_rows ? "0" : f.loop("i", y.extent(2));
  const Text index = checked_index(f, indices.at({o, j, i}), source.extent(1));
  if (whole_rows) i = f.lanes("i", text(y.extent(2)));
  f.line(y.at({o, j, i}), " = ", source.at({o, index, i}), ';');
}

void write_scatter_add(Function& f) {
  const Array source = f.input(ScatterAdd::kSource, "source"), indices = f.input(ScatterAdd::kIndices, "indices");
  const Array y = f.output(0, "y");
  f.line("memset(y, 0, ", y.layout.numel(), " * sizeof *y);");
  const Text o = f.loop("o", y.extent(0)), j = f.loop("j", source.extent(1)), i = f.loop("i", y.extent(2));
  const Text index = checked_index(f, indices.at({o, j, i}), y.extent(1));
  f.line(y.at({o, index, i}), " += ", source.at({o, j, i}), ';');
}

}  // namespace torshq::detail::c
