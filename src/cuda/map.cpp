// Turns a pointwise program into device code.
#include <algorithm>
#include <string>

#include "base/error.hpp"
#include "cuda/lower.hpp"
#include "cuda/map_code.hpp"

namespace torshq::detail::gpu {
namespace {

constexpr std::int64_t kMapWidth = 4;

const char* lane_type(DType type) { return in_integer_lane(type) ? "i64" : "f32"; }

std::string cast_expression(DType type, const std::string& value) {
  switch (type) {
    case DType::f32: return text("f32(", value, ")");
    case DType::f16:
    case DType::bf16: return text("rounded_to<", dtype_name(type), ">(", value, ")");
    case DType::boolean: return value + " != 0";
    default: return text(dtype_name(type), "(truncated(", value, "))");
  }
}

// The device function of an opcode that is a plain call.
std::string function_name(Opcode opcode) {
  switch (opcode) {
    case Opcode::abs: return "magnitude";
    case Opcode::round: return "rintf";
    case Opcode::div: return "divide";
    case Opcode::fmod: return "modulo";
    case Opcode::min: return "least";
    case Opcode::max: return "greatest";
    default: break;
  }
  if (opcode == Opcode::pow || (opcode >= Opcode::exp && opcode <= Opcode::hardswish))
    return text("exact::", opcode_name(opcode));
  const bool from_math_library = opcode == Opcode::floor || opcode == Opcode::ceil || opcode == Opcode::sqrt;
  return text(opcode_name(opcode), from_math_library ? "f" : "");
}

// The value of instruction `number` at lane `i` of a pack. Declares the arguments that it needs.
std::string expression(const Instruction& step, std::size_t number, LaunchList& draft) {
  const auto operand = [&](int place) { return text("r", step.operands[place]); };
  const std::string a = operand(0), b = operand(1), c = operand(2), own = text("c", number);
  switch (step.opcode) {
    case Opcode::load: return text("widen(in.x", step.slot, ".at[i])");
    case Opcode::constant: draft.constant(own, step.slot, in_integer_lane(step.type)); return "p." + own;
    case Opcode::index: return "position + i";
    case Opcode::uniform: draft.constant(own, step.slot, true); return text("uniform(p.", own, ", position + i)");
    case Opcode::cast: return cast_expression(step.type, a);
    case Opcode::equal: return text(a, " == ", b);
    case Opcode::not_equal: return text(a, " != ", b);
    case Opcode::less: return text(a, " < ", b);
    case Opcode::less_equal: return text(a, " <= ", b);
    case Opcode::select: return text(a, " != 0 ? ", b, " : ", c);
    case Opcode::scale_shift: return text(a, " * ", b, " + ", c);
    default: break;
  }
  std::string arguments = a;
  for (int place = 1; place < operand_count(step.opcode); ++place) arguments += ", " + operand(place);
  if (step.opcode == Opcode::clip || step.opcode >= Opcode::quantize) {
    draft.real(own + "_lo", step.lo);
    draft.real(own + "_hi", step.hi);
    arguments += text(", p.", own, "_lo, p.", own, "_hi");
  }
  return text(function_name(step.opcode), "(", arguments, ")");
}

// Where a fold starts. Sums and products of floats are kept in f64, so their length costs no precision.
std::string fold_identity(Fold fold, DType type) {
  if (fold == Fold::sum) return "0";
  if (fold == Fold::product) return "1";
  const bool lowest = fold == Fold::max;
  switch (type) {
    case DType::i8: return lowest ? "-128" : "127";
    case DType::u8: return lowest ? "0" : "255";
    case DType::boolean: return lowest ? "0" : "1";
    case DType::i32: return lowest ? "-0x80000000LL" : "0x7FFFFFFF";
    case DType::i64: return lowest ? "-0x7FFFFFFFFFFFFFFF - 1" : "0x7FFFFFFFFFFFFFFF";
    default: return lowest ? "-infinity()" : "infinity()";
  }
}

std::string fold_statement(Fold fold, DType type, const std::string& total, const std::string& value) {
  if (fold == Fold::min || fold == Fold::max) {
    return text(total, fold == Fold::min ? " = least(" : " = greatest(", total, ", ", value, ");\n");
  }
  return text(total, " = ", in_integer_lane(type) ? "u64(" : "(", total, fold == Fold::sum ? ") + " : ") * ", value,
              ";\n");
}

// How the threads of a reduction are arranged. It depends on the three extents alone, and so does the order of sums.
struct FoldGeometry {
  explicit FoldGeometry(const Map& map) : across(map.inner > 1) {
    constexpr std::int64_t kSmall = 1 << 20, kEnoughBlocks = 1024, kTurnsWorthASlice = 8;
    width = (across ? map.inner : map.reduced) % kMapWidth == 0 && (across || !map.exact) ? kMapWidth : 1;
    const std::int64_t columns = across ? map.inner / width : 1;
    const std::int64_t turns = across ? map.reduced : map.reduced / width;
    // The rows of an exact fold are its lanes, and lie within one warp.
    column_bits = std::min(log2_up(columns), map.exact ? 1 : map.count() <= kSmall ? 3 : 5);
    row_bits = map.exact ? log2_up(kSumLanes)
                         : std::min(log2_up(divide_up(turns, map.count() <= kSmall ? 1 : 4)),
                                    log2_up(kBlockThreads) - column_bits);
    // With rows enough to fill the card, a warp for each needs no barrier.
    if (!across && map.outer >= 4 * kEnoughBlocks) row_bits = std::min(row_bits, 5);
    column_tiles = divide_up(columns, 1 << column_bits);
    blocks = divide_up(map.outer * column_tiles, kBlockThreads >> (column_bits + row_bits));
    const std::int64_t turns_per_thread = turns >> row_bits;
    if (!map.exact && turns_per_thread > 2 * kTurnsWorthASlice) {
      slices = std::clamp<std::int64_t>(kEnoughBlocks / blocks, 1, turns_per_thread / kTurnsWorthASlice);
    }
  }

  bool across;
  int column_bits, row_bits;
  std::int64_t width, column_tiles, blocks, slices = 1;
};

class MapWriter {
 public:
  MapWriter(const Map& map, const std::vector<View>& inputs, const std::vector<View>& outputs, KernelLowering& lowering)
      : map_(map), stores_(map.program.stores), inputs_(inputs), outputs_(outputs), lowering_(lowering) {}

  void write() {
    const auto folds =
        std::count_if(stores_.begin(), stores_.end(), [](Store store) { return store.fold != Fold::none; });
    if (folds == 0) return write_pointwise();
    write_reduction(folds);
  }

 private:
  void write_pointwise() {
    constexpr std::int64_t kFillsTheCard = 1 << 21;
    const std::int64_t width = map_.count() % kMapWidth == 0 ? kMapWidth : 1;
    const std::int64_t unroll = map_.count() < kFillsTheCard ? 1 : width == 1 ? 4 : 2;
    LaunchList draft = lowering_.draft("map");
    draft.fixed("kUnroll", unroll);
    draft.index("count", map_.count());
    draft.code("struct Totals;\n");
    write_program(draft, width);
    draft.code(kPointwiseCode);
    lowering_.add(draft.finish_for(divide_up(map_.count(), width * unroll)));
  }

  void write_reduction(std::int64_t folds) {
    const FoldGeometry geometry(map_);
    const std::int64_t results = map_.outer * map_.inner;
    const View partials = lowering_.temporary(DType::i64, {geometry.slices > 1 ? results : 0, geometry.slices, folds});
    LaunchList draft = lowering_.draft("fold");
    draft.fixed("kAcross", geometry.across);
    draft.fixed("kExact", map_.exact);
    draft.fixed("kUnroll", inputs_.size() <= 3 && map_.program.code.size() <= 24 ? 4 : 2);
    draft.index("outer", map_.outer);
    draft.index("reduced", map_.reduced);
    draft.index("inner", map_.inner);
    draft.index("column_bits", geometry.column_bits);
    draft.index("row_bits", geometry.row_bits);
    draft.divisor("column_tiles", geometry.column_tiles);
    write_totals(draft, partials);
    write_program(draft, geometry.width);
    draft.code(kFoldCode);
    lowering_.add(draft.finish(geometry.blocks, geometry.slices));
    if (geometry.slices == 1) return;

    LaunchList merge = lowering_.draft("merge", geometry.slices <= 64 ? 32 : kBlockThreads);
    merge.index("slices", geometry.slices);
    write_totals(merge, partials);
    merge.code(kMergeCode);
    lowering_.add(merge.finish(results));
  }

  // A word for each fold.
  void write_totals(LaunchList& draft, const View& partials) const {
    std::string fields, clear, merge, shuffle, write;
    for (std::size_t place = 0; place < stores_.size(); ++place) {
      const Fold fold = stores_[place].fold;
      if (fold == Fold::none) continue;
      const DType type = outputs_[place].dtype;
      const std::string total = text("t", place);
      const bool in_f64 = type == DType::f32 && (fold == Fold::sum || fold == Fold::product);
      draft.pointer(text("y", place), outputs_[place]);
      fields += text("alignas(8) ", in_f64 ? "f64" : lane_type(type), " ", total, ";\n");
      clear += text(total, " = ", fold_identity(fold, type), ";\n");
      const bool narrows = in_f64 && map_.exact;
      if (narrows) merge += text(total, " = f32(", total, ");\n");
      merge += fold_statement(fold, type, total, text(narrows ? "f32(other." : "(other.", total, ")"));
      shuffle += text("__shfl_xor_sync(kWholeWarp, ", total, ", distance), ");
      write += text("narrow(p.y", place, "[place], ", total, ");\n");
    }
    draft.pointer("partials", partials, "void");
    draft.code(text("struct Totals {\n", fields, "void clear() {\n", clear, "}\nvoid merge(const Totals& other) {\n",
                    merge, "}\nTotals of_lane(u32 distance) const { return {", shuffle,
                    "}; }\nvoid write(const Arguments& p, Index place) const {\n", write, "}\n};\n", kShuffleCode));
  }

  void write_program(LaunchList& draft, std::int64_t width) const {
    draft.fixed("kWidth", width);
    draft.code(kOpcodeCode);
    std::string fields, reads;
    for (std::size_t place = 0; place < inputs_.size(); ++place) {
      draft.pointer(text("x", place), inputs_[place]);
      fields += text("Pack<", device_type(inputs_[place].dtype), ", kWidth> x", place, ";\n");
      reads += text("in.x", place, " = ", read_expression(place, width, draft), ";\n");
    }
    draft.code(text("struct Inputs {\n", fields, "};\n",
                    "__forceinline__ void read(const Arguments& p, Index position, Inputs& in) {\n", reads, "}\n"));
    write_evaluate(draft, width);
  }

  // The earliest input with the same walk lends its own, so that the offset is computed once.
  std::string walk_of(std::size_t place, LaunchList& draft) const {
    const Layout layout = inputs_[place].layout.coalesced();
    std::size_t owner = 0;
    while (!(inputs_[owner].layout.coalesced() == layout)) ++owner;
    if (owner == place) draft.walk(text("walk", place), layout);
    return text("p.walk", owner);
  }

  std::string read_expression(std::size_t place, std::int64_t width, LaunchList& draft) const {
    View view = inputs_[place];
    view.layout = view.layout.coalesced();
    const std::string first = text("p.x", place);
    if (reach(view.layout) <= 1) return text("repeated(*", first, ")");
    if (view.layout.is_dense()) return text("load<kWidth, ", int{is_aligned(view, width)}, ">(", first, " + position)");
    const std::string walk = walk_of(place, draft);
    if (view.extent(-1) % width != 0 || view.stride(-1) > 1) return text("gathered(", first, ", ", walk, ", position)");
    if (view.stride(-1) == 0) return text("repeated(", first, "[", walk, "(position)])");
    return text("load<kWidth, ", int{has_runs(view, -1, width)}, ">(", first, " + ", walk, "(position))");
  }

  void write_evaluate(LaunchList& draft, std::int64_t width) const {
    std::string packs, body, writes;
    for (std::size_t number = 0; number < map_.program.code.size(); ++number) {
      const Instruction& step = map_.program.code[number];
      body += text("const ", lane_type(step.type), " r", number, " = ", expression(step, number, draft), ";\n");
    }
    for (std::size_t place = 0; place < stores_.size(); ++place) {
      const View& output = outputs_[place];
      const std::string value = text("r", stores_[place].source), name = text("y", place);
      if (stores_[place].fold != Fold::none) {
        body += fold_statement(stores_[place].fold, output.dtype, text("totals[kAcross ? i : 0].t", place), value);
        continue;
      }
      draft.pointer(name, output);
      packs += text("Pack<", device_type(output.dtype), ", kWidth> ", name, ";\n");
      body += text("narrow(", name, ".at[i], ", value, ");\n");
      writes += text("store<", int{is_aligned(output, width)}, ">(p.", name, " + position, ", name, ");\n");
    }
    draft.code(
        text("__forceinline__ void evaluate(const Arguments& p, Index position, const Inputs& in, Totals* totals) {\n",
             packs, "#pragma unroll\nfor (int i = 0; i < kWidth; ++i) {\n", body, "}\n", writes, "}\n"));
  }

  const Map& map_;
  const decltype(Program::stores)& stores_;
  const std::vector<View>& inputs_;
  const std::vector<View>& outputs_;
  KernelLowering& lowering_;
};

View dense_copy(const View& view, DType dtype, KernelLowering& lowering) {
  const View dense = lowering.temporary(dtype, view.layout.shape);
  Map copy;
  copy.outer = view.numel();
  copy.program.code.push_back({Opcode::load, {}, view.dtype});
  if (dtype != view.dtype) copy.program.code.push_back({Opcode::cast, {0}, dtype});
  copy.program.stores.push_back({static_cast<Register>(copy.program.code.size() - 1)});
  MapWriter(copy, {view}, {dense}, lowering).write();
  return dense;
}

}  // namespace

void lower(const Map& map, KernelLowering& lowering) {
  MapWriter(map, lowering.inputs, lowering.outputs, lowering).write();
}

View copied_as(const View& view, DType dtype, KernelLowering& lowering, Shape order) {
  View source = view;
  for (int axis = 0; axis < view.layout.rank() - 2; ++axis) {
    if (view.stride(axis) == 0) source.layout.shape[axis] = 1;
  }
  while (order.rank() < view.layout.rank()) order.push_back(order.rank());
  source.layout = source.layout.permuted(order);
  View copy = dense_copy(source, dtype, lowering);
  copy.layout = copy.layout.permuted(inverse_order(order)).broadcast_to(view.layout.shape);
  return copy;
}

View made_dense(const View& view, KernelLowering& lowering) {
  return view.layout.is_dense() ? view : dense_copy(view, view.dtype, lowering);
}

}  // namespace torshq::detail::gpu
