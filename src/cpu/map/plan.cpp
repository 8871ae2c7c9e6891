#include "cpu/map/plan.hpp"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/error.hpp"

namespace torshq::detail {
namespace {

// The register already holds what the cast would give.
bool cast_changes_nothing(DType from, DType to) {
  if (in_integer_lane(from) != in_integer_lane(to)) return false;
  return from == to || is_lane_type(to) || from == DType::boolean;
}

class MapPlanner {
 public:
  MapPlanner(const Program& program, std::int64_t count, const KernelCall& call, MapPlan& plan)
      : code_(program.code.data()),
        length_(static_cast<int>(program.code.size())),
        stores_(program.stores),
        call_(call),
        scratch_(call.team.scratch()),
        plan_(plan) {
    if (program.code.size() > Program::kMaxInstructions)
      fail("map: a program of ", length_, " instructions is too long");
    plan_.count = count;
  }

  bool plan() {
    choose_period();
    for (int at = 0; at < length_; ++at) hoist(at);
    if (one_block() &&
        std::none_of(stores_.begin(), stores_.end(), [](const Store& store) { return store.fold != Fold::none; })) {
      store_tables();
      return false;
    }
    reserve_lists();
    write_formulas();
    find_last_uses();
    for (int at = 0; at < length_; ++at) {
      if (values_[at].last_use >= 0) schedule(at);
    }
    for (std::size_t place = 0; place < stores_.size(); ++place) schedule_store(place);
    return true;
  }

 private:
  enum class Level : std::uint8_t { scalar, table, varying };

  struct Value {
    const void* data;  // unless varying
    Level level;
    bool temporary;  // its slot is a buffer that can be used again
    int origin;      // the earlier register that it is another name for, or itself
    int last_use, slot;
  };

  // How a varying value is computed.
  struct Formula {
    MapLoop paired;  // null for its own instruction alone
    int operands[3], operand_count;
    float lo;
    int readers;
  };

  bool one_block() const { return plan_.count <= kMapBlock; }
  int origin_of(const Instruction& instruction, int place) const { return values_[instruction.operands[place]].origin; }
  int source_of(std::size_t output) const { return values_[stores_[output].source].origin; }

  // The type that decides an instruction's lane.
  DType operand_type(const Instruction& instruction) const {
    const int operands = operand_count(instruction.opcode);
    return operands == 0 ? DType::f32 : code_[instruction.operands[operands - 1]].type;
  }

  LoopSettings settings_for(const Instruction& instruction) const {
    LoopSettings settings{{1, 1, 1}, instruction.lo, instruction.hi};
    for (int place = 0; place < operand_count(instruction.opcode); ++place) {
      if (values_[instruction.operands[place]].level == Level::scalar) settings.moves[place] = 0;
    }
    return settings;
  }

  LoopSettings store_settings(int source) const {
    LoopSettings settings;
    if (values_[source].level == Level::scalar) settings.moves[0] = 0;
    return settings;
  }

  // ---- What is computed once ----

  // A table runs a block past its period, so that a block may start anywhere in it.
  void choose_period() {
    constexpr std::int64_t kLongestPeriod = 1024;
    table_length_ = static_cast<int>(std::min<std::int64_t>(plan_.count, kMapBlock));
    plan_.period = one_block() ? plan_.count : 0;
    if (one_block()) return;
    for (const Operand& input : call_.inputs) {
      const std::int64_t period = input.present() ? Walk(input).period() : 0;
      if (period > 1 && period <= kLongestPeriod && 2 * (period + kMapBlock) <= plan_.count)
        plan_.period = std::max(plan_.period, period);
    }
    table_length_ += static_cast<int>(plan_.period);
  }

  void* take_register(Level level, DType type) {
    return scratch_.take<std::byte>(level == Level::scalar ? kScalarCopies * 4 : table_length_ * lane_size(type));
  }

  // A float scalar is repeated for as many lanes as a loop may read.
  void finish_scalar(void* data, DType type) const {
    if (in_integer_lane(type) || plan_.count == 1) return;
    auto* lanes = static_cast<float*>(data);
    std::fill_n(lanes, kScalarCopies, float{lanes[0]});
  }

  void hoist(int at) {
    const Instruction& instruction = code_[at];
    Value& value = values_[at] = {nullptr, Level::scalar, false, at, -1, -1};
    if (instruction.opcode == Opcode::load) return hoist_load(instruction, value);
    if (instruction.opcode == Opcode::cast && cast_changes_nothing(operand_type(instruction), instruction.type)) {
      value = values_[instruction.operands[0]];
      return;
    }
    const std::int64_t first_position = 0;
    const void* in[3] = {&first_position, nullptr, nullptr};
    if (instruction.opcode == Opcode::index || instruction.opcode == Opcode::uniform)
      value.level = one_block() ? Level::table : Level::varying;
    if (instruction.opcode == Opcode::uniform) in[1] = &call_.constants[instruction.slot];
    for (int place = 0; place < operand_count(instruction.opcode); ++place) {
      value.level = std::max(value.level, values_[instruction.operands[place]].level);
      in[place] = values_[instruction.operands[place]].data;
    }
    if (value.level == Level::varying) return;
    void* data = take_register(value.level, instruction.type);
    value.data = data;
    if (instruction.opcode == Opcode::constant) {
      std::memcpy(data, &call_.constants[instruction.slot], sizeof(Constant));
    } else {
      instruction_loop(instruction, operand_type(instruction))(
          data, in[0], in[1], in[2], value.level == Level::scalar ? 1 : table_length_, settings_for(instruction));
    }
    if (value.level == Level::scalar) finish_scalar(data, instruction.type);
  }

  void hoist_load(const Instruction& instruction, Value& value) {
    const Walk walk(call_.inputs[instruction.slot]);
    const void* elements = walk.data();
    if (!walk.is_scalar()) {
      const bool repeats = one_block() || (plan_.period > 0 && walk.period() > 0 && plan_.period % walk.period() == 0);
      value.level = repeats ? Level::table : Level::varying;
      if (!repeats) return;
      if (!walk.is_dense()) elements = walk.view(0, table_length_, take_register(Level::table, instruction.type));
      value.data = elements;
      if (is_lane_type(instruction.type)) return;
    }
    void* data = take_register(value.level, instruction.type);
    value.data = data;
    load_loop(instruction.type)(data, elements, nullptr, nullptr, walk.is_scalar() ? 1 : table_length_, {});
    if (walk.is_scalar()) finish_scalar(data, instruction.type);
  }

  // An input that is stored as it is may be overwritten by an earlier output.
  bool needs_own_copy(int at) const {
    if (stores_.size() == 1 || code_[at].opcode != Opcode::load || values_[at].level == Level::scalar) return false;
    return std::any_of(stores_.begin(), stores_.end(),
                       [&](const Store& store) { return values_[store.source].origin == at; });
  }

  void copy_stored_inputs() {
    for (std::size_t place = 0; place < stores_.size(); ++place) {
      const int source = source_of(place);
      if (values_[source].level != Level::table || !needs_own_copy(source)) continue;
      void* copy = take_register(Level::table, code_[source].type);
      values_[source].data = std::memcpy(copy, values_[source].data,
                                         static_cast<std::size_t>(table_length_ * lane_size(code_[source].type)));
    }
  }

  void store_tables() {
    if (stores_.size() > 1) copy_stored_inputs();
    for (std::size_t place = 0; place < stores_.size(); ++place) {
      const Operand& output = call_.outputs[place];
      const int source = source_of(place);
      if (output.present())
        store_loop(output.dtype)(output.data, values_[source].data, nullptr, nullptr, table_length_,
                                 store_settings(source));
    }
  }

  // ---- What is computed for each block ----

  void reserve_lists() {
    const std::size_t most = 2 * (static_cast<std::size_t>(length_) + stores_.size()) + 1;
    plan_.slots.reserve(scratch_, most);
    plan_.streams.reserve(scratch_, most);
    plan_.tables.reserve(scratch_, most);
    plan_.strided.reserve(scratch_, static_cast<std::size_t>(length_));
    plan_.steps.reserve(scratch_, most);
    plan_.folds.reserve(scratch_, stores_.size());
    for (auto& list : spare_) list.reserve(scratch_, most);
    add_slot({});  // the position
    copy_stored_inputs();
  }

  void write_formulas() {
    for (int at = 0; at < length_; ++at) {
      Formula& formula = formulas_[at] = {
          nullptr, {}, values_[at].origin == at ? operand_count(code_[at].opcode) : 0, code_[at].lo, 0};
      for (int place = 0; place < formula.operand_count; ++place)
        ++formulas_[formula.operands[place] = origin_of(code_[at], place)].readers;
    }
    for (std::size_t place = 0; place < stores_.size(); ++place) ++formulas_[source_of(place)].readers;
    for (int at = 0; at < length_; ++at) {
      if (values_[at].level != Level::varying || formulas_[at].operand_count < 2 || in_integer_lane(code_[at].type))
        continue;
      const int* operands = formulas_[at].operands;
      if (code_[at].opcode != Opcode::select) {
        if (!pair_up(at, operands[0], operands[1], false)) pair_up(at, operands[1], operands[0], true);
        continue;
      }
      const bool swapped = values_[operands[2]].level != Level::scalar;
      const Value& fixed = values_[operands[swapped ? 1 : 2]];
      if (fixed.level == Level::scalar && pair_up(at, operands[0], operands[swapped ? 2 : 1], swapped))
        formulas_[at].lo = *static_cast<const float*>(fixed.data);
    }
  }

  // Lets an instruction compute an operand that nothing else reads, and so saves a pass over the block.
  bool pair_up(int at, int first, int other, bool swapped) {
    const Formula& absorbed = formulas_[first];
    if (values_[first].level != Level::varying || absorbed.readers != 1 || absorbed.paired != nullptr ||
        in_integer_lane(operand_type(code_[first])))
      return false;
    const MapLoop loop = paired_loop(code_[first].opcode, code_[at].opcode, swapped);
    if (loop != nullptr)
      formulas_[at] = {loop, {absorbed.operands[0], absorbed.operands[1], other}, 3, 0, formulas_[at].readers};
    return loop != nullptr;
  }

  // Stores come after the last instruction. What nothing reads keeps a last use of -1.
  void find_last_uses() {
    for (std::size_t place = 0; place < stores_.size(); ++place) {
      if (call_.outputs[place].present()) values_[source_of(place)].last_use = length_;
    }
    for (int at = length_ - 1; at >= 0; --at) {
      if (values_[at].last_use < 0 || values_[at].level != Level::varying) continue;
      for (int place = 0; place < formulas_[at].operand_count; ++place) {
        Value& operand = values_[formulas_[at].operands[place]];
        operand.last_use = std::max(operand.last_use, at);
      }
    }
  }

  int add_slot(const MapPlan::Slot& slot) {
    plan_.slots.push(slot);
    return plan_.slots.size() - 1;
  }

  int add_stream(ScratchList<MapPlan::Stream>& list, const void* data, std::int64_t element_size) {
    return list.push({add_slot({}), static_cast<const std::byte*>(data), element_size}).slot;
  }

  int add_output_stream(const Operand& output) {
    return add_stream(plan_.streams, output.data, static_cast<std::int64_t>(dtype_size(output.dtype)));
  }

  ScratchList<int>& spare_slots(DType type) { return spare_[in_integer_lane(type) ? 1 : 0]; }

  int take_temporary(DType type) {
    return spare_slots(type).size() > 0 ? spare_slots(type).pop() : add_slot({nullptr, kMapBlock * lane_size(type)});
  }

  // No instruction after `at` reads the input that lies in this output's memory.
  bool may_overwrite(const Operand& output, int at) const {
    for (int load = 0; load < length_; ++load) {
      if (code_[load].opcode != Opcode::load || call_.inputs[code_[load].slot].data != output.data) continue;
      if (values_[load].last_use > at) return false;
    }
    return true;
  }

  // An instruction writes straight into its output where it can.
  int result_slot(int at) {
    for (std::size_t place = 0; place < stores_.size(); ++place) {
      const Operand& output = call_.outputs[place];
      if (source_of(place) != at || stores_[place].fold != Fold::none || !output.present()) continue;
      if (!is_lane_type(output.dtype) || !may_overwrite(output, at)) continue;
      written_outputs_ |= std::uint64_t{1} << place;
      return add_output_stream(output);
    }
    values_[at].temporary = true;
    return take_temporary(code_[at].type);
  }

  void schedule(int at) {
    const Instruction& instruction = code_[at];
    Value& value = values_[at];
    if (value.level == Level::scalar) {
      value.slot = add_slot({value.data, 0});
    } else if (value.level == Level::table) {
      value.slot = add_stream(plan_.tables, value.data, lane_size(instruction.type));
    } else if (instruction.opcode == Opcode::load) {
      schedule_load(at);
    } else {
      schedule_step(at);
    }
  }

  // The output that alone takes this instruction's codes, if it quantizes on one grid. Else stores_.size().
  std::size_t byte_output_of(int at) const {
    const Formula& formula = formulas_[at];
    const bool suits = code_[at].opcode == Opcode::quantize && code_[at].type == DType::u8 && formula.readers == 1 &&
                       values_[formula.operands[1]].level == Level::scalar &&
                       values_[formula.operands[2]].level == Level::scalar;
    for (std::size_t place = 0; suits && place < stores_.size(); ++place) {
      const Operand& output = call_.outputs[place];
      if (source_of(place) == at && stores_[place].fold == Fold::none && output.present() && may_overwrite(output, at))
        return place;
    }
    return stores_.size();
  }

  void schedule_step(int at) {
    const Instruction& instruction = code_[at];
    const Formula& formula = formulas_[at];
    MapPlan::Step step{formula.paired, 0, {}, {{1, 1, 1}, formula.lo, instruction.hi}};
    if (step.loop == nullptr) step.loop = instruction_loop(instruction, operand_type(instruction));
    if (instruction.opcode == Opcode::uniform) step.in[1] = add_slot({&call_.constants[instruction.slot], 0});
    for (int place = 0; place < formula.operand_count; ++place) {
      Value& operand = values_[formula.operands[place]];
      step.in[place] = operand.slot;
      if (operand.level == Level::scalar) step.settings.moves[place] = 0;
      if (operand.last_use == at && std::exchange(operand.temporary, false))
        spare_slots(code_[operand.origin].type).push(operand.slot);
    }
    if (const std::size_t place = byte_output_of(at); place < stores_.size()) {
      written_outputs_ |= std::uint64_t{1} << place;
      step.loop = byte_quantizing_loop();
      step.out = add_output_stream(call_.outputs[place]);
    } else {
      values_[at].slot = step.out = result_slot(at);
    }
    plan_.steps.push(step);
  }

  void schedule_load(int at) {
    const Walk walk(call_.inputs[code_[at].slot]);
    const int elements = walk.is_dense() ? add_stream(plan_.streams, walk.data(), walk.element_size())
                                         : plan_.strided.push({add_slot({}), walk}).slot;
    values_[at].slot = elements;
    if (is_lane_type(code_[at].type) && !needs_own_copy(at)) return;
    values_[at].slot = result_slot(at);
    plan_.steps.push({load_loop(code_[at].type), values_[at].slot, {elements}, {}});
  }

  void schedule_store(std::size_t place) {
    const Operand& output = call_.outputs[place];
    if (!output.present() || (written_outputs_ >> place & 1U) != 0) return;
    const int source = source_of(place);
    int slot = values_[source].slot;
    if (stores_[place].fold == Fold::none) {
      plan_.steps.push({store_loop(output.dtype), add_output_stream(output), {slot}, store_settings(source)});
      return;
    }
    if (values_[source].level == Level::scalar) {  // a fold reads whole blocks
      const DType lane = in_integer_lane(output.dtype) ? DType::i64 : DType::f32;
      slot = plan_.steps.push({load_loop(lane), take_temporary(lane), {slot}, store_settings(source)}).out;
    }
    plan_.folds.push({slot, stores_[place].fold, &output});
  }

  const Instruction* code_;
  int length_;
  Span<Store> stores_;
  const KernelCall& call_;
  Scratch& scratch_;
  MapPlan& plan_;
  int table_length_ = 0;
  std::uint64_t written_outputs_ = 0;
  ScratchList<int> spare_[2];
  Value values_[Program::kMaxInstructions];
  Formula formulas_[Program::kMaxInstructions];
};

}  // namespace

bool plan_map(const Program& program, std::int64_t count, const KernelCall& call, MapPlan& plan) {
  return MapPlanner(program, count, call, plan).plan();
}

}  // namespace torshq::detail
