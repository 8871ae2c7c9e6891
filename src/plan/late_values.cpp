// Keeps bytes as bytes for as long as can be. A pointwise function of them, such as their values, moves into its
// readers instead of being stored in f32.
#include <algorithm>
#include <map>

#include "kernels/operand_rules.hpp"
#include "plan/draft.hpp"

namespace torshq::detail {
namespace {

SlotUse repeated_number(SlotUse use, std::int64_t count) {
  use.layout = {{count}, {0}, use.layout.offset};
  return use;
}

// For a Map whose f32 result depends only on the byte at the same place of one dense input, that input's position.
std::optional<std::size_t> bytes_behind(const DraftStep& step) {
  const auto* map = step.removed ? nullptr : std::get_if<Map>(&step.kernel);
  if (map == nullptr || step.outputs.size() != 1 || step.outputs[0].dtype != DType::f32) return std::nullopt;
  const auto varies = [](const SlotUse& use) { return !is_one_number(use); };
  const auto bytes = std::find_if(step.inputs.begin(), step.inputs.end(), varies);
  if (bytes == step.inputs.end() || bytes->dtype != DType::u8 || !bytes->layout.is_dense() ||
      std::any_of(bytes + 1, step.inputs.end(), varies) || !is_pointwise(map->program)) {
    return std::nullopt;
  }
  return static_cast<std::size_t>(bytes - step.inputs.begin());
}

// One of those, and a way to apply it elsewhere.
struct ByteFunction {
  // The bytes behind a view of the function's result.
  SlotUse bytes_for(const SlotUse& view) const {
    SlotUse bytes{step.inputs[position].slot, DType::u8, view.layout};
    bytes.layout.offset += step.inputs[position].layout.offset;
    return bytes;
  }

  // Appends it to a Map, in which `bytes` is a u8 register.
  Register append_to(DraftStep& target, Register bytes) const {
    Map& map = *std::get_if<Map>(&target.kernel);
    const Program& own = std::get_if<Map>(&step.kernel)->program;
    std::vector<Register> renamed;
    for (Instruction instruction : own.code) {
      if (instruction.opcode == Opcode::load && instruction.slot == position) {
        renamed.push_back(bytes);
        continue;
      }
      if (instruction.opcode == Opcode::load) {
        target.inputs.push_back(repeated_number(step.inputs[instruction.slot], map.count()));
        instruction.slot = static_cast<std::uint32_t>(target.inputs.size() - 1);
      }
      for (int place = 0; place < operand_count(instruction.opcode); ++place)
        instruction.operands[place] = renamed[instruction.operands[place]];
      renamed.push_back(static_cast<Register>(map.program.code.size()));
      map.program.code.push_back(instruction);
    }
    for (const char* op : step.ops) target.add_op(op);
    return renamed[own.stores[0].source];
  }

  // As a step of its own, on other dense bytes.
  DraftStep applied(const SlotUse& bytes, const SlotUse& result) const {
    DraftStep moved = step;
    Map& map = *std::get_if<Map>(&moved.kernel);
    map = {result.layout.numel(), 1, 1, map.program};
    for (SlotUse& input : moved.inputs) input = repeated_number(input, map.count());
    moved.inputs[position] = {bytes.slot, DType::u8, Layout::dense({map.count()})};
    moved.outputs = {result};
    return moved;
  }

  DraftStep step;
  std::size_t position;
};

class LateWidener {
 public:
  explicit LateWidener(Draft& draft) : draft_(draft) {}

  // True if it added steps, which may move on in turn.
  bool run() {
    for (std::int32_t index = 0; index < draft_.step_count(); ++index) {
      const std::optional<std::size_t> position = bytes_behind(draft_.step(index));
      if (!position) continue;
      const ByteFunction function{draft_.step(index), *position};
      const std::vector<std::int32_t> readers = draft_.slot(function.step.outputs[0]).readers;
      for (const std::int32_t reader : readers) {
        DraftStep step = draft_.take(reader);
        if (std::holds_alternative<Map>(step.kernel)) move_into_map(function, step);
        if (std::holds_alternative<IntegerLayer>(step.kernel)) pass_codes(function, step, Epilogue::kResidual);
        if (averages_images(step)) pass_codes(function, step, 0);
        if (std::holds_alternative<Gather>(step.kernel)) move_past_gather(function, step, reader);
        draft_.put(reader, std::move(step));
      }
    }
    if (added_.empty()) return false;
    draft_.insert(std::move(added_));
    return true;
  }

 private:
  static bool reads(const ByteFunction& function, const SlotUse& use) {
    return use.slot == function.step.outputs[0].slot;
  }

  static void move_into_map(const ByteFunction& function, DraftStep& reader) {
    DraftStep joined = reader;
    Program& program = std::get_if<Map>(&joined.kernel)->program;
    const auto code = std::exchange(program.code, {});
    std::vector<Register> renamed;
    for (Instruction instruction : code) {
      const bool is_widened = instruction.opcode == Opcode::load && reads(function, reader.inputs[instruction.slot]);
      if (is_widened && instruction.type != DType::f32) return;
      if (is_widened) {
        joined.inputs[instruction.slot] = function.bytes_for(reader.inputs[instruction.slot]);
        instruction.type = DType::u8;
      }
      for (int place = 0; place < operand_count(instruction.opcode); ++place)
        instruction.operands[place] = renamed[instruction.operands[place]];
      const auto own = static_cast<Register>(program.code.size());
      program.code.push_back(instruction);
      renamed.push_back(is_widened ? function.append_to(joined, own) : own);
    }
    for (Store& store : program.stores) store.source = renamed[store.source];
    if (program.code.size() <= Program::kMaxInstructions &&
        joined.inputs.size() + joined.outputs.size() <= Program::kMaxOperands) {
      reader = std::move(joined);
    }
  }

  // For a kernel that takes codes at this position, and their grid after all its other inputs.
  static void pass_codes(const ByteFunction& function, DraftStep& reader, std::size_t position) {
    const std::optional<Dequantizing> grid = dequantizing(function.step);
    if (!grid || !reads(function, reader.inputs[position])) return;
    reader.inputs[position] = function.bytes_for(reader.inputs[position]);
    reader.inputs.insert(reader.inputs.end(), {repeated_number(grid->scale, 1), repeated_number(grid->zero, 1)});
  }

  static bool averages_images(const Step& step) {
    const auto* pooling = std::get_if<Pooling>(&step.kernel);
    return pooling != nullptr && pooling->kind == Pooling::Kind::average && pooling->adaptive &&
           step.outputs[0].layout.shape[1] * step.outputs[0].layout.shape[2] == 1;
  }

  void move_past_gather(const ByteFunction& function, DraftStep& gather, std::int32_t place) {
    const SlotUse values = gather.outputs[0];
    if (!reads(function, gather.inputs[Gather::kSource]) || draft_.slot(values).role != SlotRole::temporary ||
        draft_.slot(values).readers.empty() || values.layout.numel() < 2) {
      return;
    }
    const std::int64_t count = values.layout.numel();
    gather.inputs[Gather::kSource] = function.bytes_for(gather.inputs[Gather::kSource]);
    gather.outputs[0] = {draft_.add_temporary(static_cast<std::size_t>(count)), DType::u8, values.layout};
    added_.emplace(place + 1, function.applied(gather.outputs[0], values));
  }

  Draft& draft_;
  std::multimap<std::int32_t, DraftStep> added_;
};

}  // namespace

std::optional<Dequantizing> dequantizing(const DraftStep& step) {
  if (!bytes_behind(step)) return std::nullopt;
  const Program& program = std::get_if<Map>(&step.kernel)->program;
  const auto operand = [&](const Instruction& of, int place) -> const Instruction& {
    return program.code[of.operands[place]];
  };
  const auto is_number = [](const Instruction& at) { return at.opcode == Opcode::load && at.type == DType::f32; };
  const Instruction& product = program.code[program.stores[0].source];
  if (product.opcode != Opcode::mul || !is_number(operand(product, 1))) return std::nullopt;
  const Instruction& centred = operand(product, 0);
  if (centred.opcode != Opcode::sub || !is_number(operand(centred, 1))) return std::nullopt;
  const Instruction& widened = operand(centred, 0);
  const Instruction& load =
      widened.opcode == Opcode::cast && widened.type == DType::f32 ? operand(widened, 0) : widened;
  if (load.opcode != Opcode::load || load.type != DType::u8 || is_one_number(step.inputs[load.slot]))
    return std::nullopt;
  return Dequantizing{step.inputs[operand(product, 1).slot], step.inputs[operand(centred, 1).slot]};
}

void widen_bytes_late(Draft& draft) {
  while (LateWidener(draft).run()) {
  }
}

}  // namespace torshq::detail
