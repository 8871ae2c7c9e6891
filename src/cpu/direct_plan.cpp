#include "cpu/direct_plan.hpp"

#include <algorithm>

#include "base/half.hpp"
#include "base/host.hpp"
#include "cpu/cpu_backend.hpp"
#include "cpu/isa/vector.hpp"
#include "cpu/map/loops.hpp"
#include "kernels/operand_rules.hpp"

namespace torshq::detail {

// The calls that a cell can make. A cell is one kernel for consecutive calls of the same few vectors, such as a
// recurrent cell's gates. It holds each result in registers for the next call.
enum class CellWork : std::uint8_t { none, copy, add, sub, mul, clip, tanh, sigmoid, product, write_row };

struct DirectCall;
// Gives the first call that it has not made. That is `call` itself if one of its cursors is out of range.
using DirectRoutine = const DirectCall* (*)(const DirectCall* call);

// One of: a loop of a Map, a routine of direct_plan.inc, or a whole step.
struct DirectCall {
  MapLoop loop = nullptr;
  DirectRoutine routine = nullptr;
  const Step* step = nullptr;
  // The result comes first. A product then has its row or ring, cursors if any, weights, and a term to add if any.
  void* operands[5] = {};
  int count = 0;                // of the result, or of a row that is copied
  int depth = 0, stride = 0;    // of a row that is multiplied, and between rows of weights
  int cursors = 0, length = 0;  // how many rows are used, and how many the ring has
  LoopSettings settings;
  CellWork work = CellWork::none;
  bool ends_cell = true;
  bool is_held = false;  // the first operand is the last result of its cell
};

}  // namespace torshq::detail

#define TORSHQ_KERNEL_TEXT "cpu/direct_plan.inc"
#include "cpu/isa/each.inc"

namespace torshq::detail {

class DirectPlan::Calls {
 public:
  Calls(std::vector<Step> steps, Span<char> gathers_taps, Span<void*> addresses, Span<char> is_weight,
        Span<Constant> constants)
      : steps_(std::move(steps)), addresses_(addresses), is_weight_(is_weight), constants_(constants) {
    for (std::size_t index = 0; index < steps_.size(); ++index) {
      const Step& step = steps_[index];
      if (gathers_taps[index] != 0 && add_product(steps_[index + 1], &step)) {
        ++index;
      } else if (!add_map(step) && !add_product(step, nullptr) && !add_rows(step)) {
        calls_.emplace_back().step = &step;
      }
    }
  }

  void run(const Launch& launch) {
    for (const Moving& moving : moving_)
      calls_[moving.call].operands[moving.operand] = static_cast<std::byte*>(launch.slots[moving.slot]) + moving.offset;
    for (const DirectCall *call = calls_.data(), *const end = call + calls_.size(); call != end;) {
      const DirectCall* next = call->routine != nullptr ? call->routine(call) : call;
      if (next == call) {
        void* const* operands = call->operands;
        if (call->loop != nullptr) {
          call->loop(operands[0], operands[1], operands[2], operands[3], call->count, call->settings);
        } else {
          execute_step(cpu_backend(), *call->step, launch);  // which also reports a bad index
        }
        ++next;
      }
      call = next;
    }
  }

 private:
  static constexpr std::int64_t kMostCount = 512, kMostWeights = 65536;

  // A use of a slot, or else memory of this object's. A short one is the same at every position.
  struct Place {
    const SlotUse* use = nullptr;
    void* memory = nullptr;
    bool is_short = false;
  };
  struct Moving {
    std::size_t call, operand, slot, offset;
  };

  static bool is_same(const Place& a, const Place& b) {
    if (a.use == nullptr || b.use == nullptr) return a.use == b.use && a.memory == b.memory;
    return a.use->slot == b.use->slot && a.use->layout.offset == b.use->layout.offset;
  }

  static CellWork cell_work_of(Opcode opcode) {
    switch (opcode) {
      case Opcode::add: return CellWork::add;
      case Opcode::sub: return CellWork::sub;
      case Opcode::mul: return CellWork::mul;
      case Opcode::clip: return CellWork::clip;
      case Opcode::tanh: return CellWork::tanh;
      case Opcode::sigmoid: return CellWork::sigmoid;
      default: return CellWork::none;
    }
  }

  static std::size_t number(const SlotUse& use) { return static_cast<std::size_t>(use.slot); }
  static bool is_dense_f32(const SlotUse& use) { return use.dtype == DType::f32 && use.layout.is_dense(); }
  const float* weight(const SlotUse& use) const {
    const bool known = use.present() && use.dtype == DType::f32 && is_weight_[number(use)] != 0;
    return known ? static_cast<const float*>(addresses_[number(use)]) + use.layout.offset : nullptr;
  }

  // Zeros.
  float* take_floats(std::int64_t count) {
    std::vector<float>& block = memory_.emplace_back(static_cast<std::size_t>(count) + kAlignment / sizeof(float));
    return block.data() + (0 - reinterpret_cast<std::uintptr_t>(block.data())) % kAlignment / sizeof(float);
  }

  Place short_register(float value) {
    float* const copies = take_floats(kScalarCopies);
    std::fill_n(copies, kScalarCopies, value);
    return {nullptr, copies, true};
  }

  // Work that fits a cell gets its routine here, and joins the cell before it if it can.
  DirectCall& add_call(std::int64_t count, std::vector<Place> places, CellWork work) {
    const DirectRoutine cell =
        work == CellWork::none ? nullptr : TORSHQ_DISPATCH(find_direct_cell)(static_cast<int>(count));
    const bool joins =
        cell != nullptr && !calls_.empty() && calls_.back().routine == cell && calls_.back().count == count;
    if (joins) calls_.back().ends_cell = false;
    if (!joins) held_ = {};
    const bool commutes = work == CellWork::add || work == CellWork::mul;
    if (commutes && is_same(places[2], held_)) std::swap(places[1], places[2]);

    DirectCall& call = calls_.emplace_back();
    call.count = static_cast<int>(count);
    call.routine = cell;
    call.work = work;
    call.is_held = is_same(places[1], held_);
    held_ = places[work == CellWork::write_row ? 1 : 0];
    for (std::size_t operand = 0; operand < places.size(); ++operand) {
      const Place& place = places[operand];
      call.operands[operand] = place.memory;
      if (place.is_short) call.settings.moves[operand - 1] = 0;
      if (place.use == nullptr) continue;
      const std::size_t offset = static_cast<std::size_t>(place.use->layout.offset) * dtype_size(place.use->dtype);
      auto* const base = static_cast<std::byte*>(addresses_[number(*place.use)]);
      if (base != nullptr) call.operands[operand] = base + offset;
      if (base == nullptr) moving_.push_back({calls_.size() - 1, operand, number(*place.use), offset});
    }
    return call;
  }

  void add_instruction(const Instruction& instruction, std::int64_t count, std::vector<Place> places) {
    DirectCall& call = add_call(count, std::move(places), cell_work_of(instruction.opcode));
    call.loop = instruction_loop(instruction, DType::f32);
    call.settings.lo = instruction.lo;
    call.settings.hi = instruction.hi;
  }

  // One side is floats, and the other has the type.
  void add_copy(std::int64_t count, const Place& to, const Place& from, DType type, MapLoop (*loop_for)(DType)) {
    add_call(count, {to, from}, type == DType::f32 ? CellWork::copy : CellWork::none).loop = loop_for(type);
  }

  bool add_map(const Step& step) {
    const auto* map = std::get_if<Map>(&step.kernel);
    if (map == nullptr || map->count() > kMostCount || map->count() == 0) return false;
    const Program& program = map->program;
    const auto is_scalar = [&](const SlotUse& use) {
      const Layout walk = use.layout.coalesced();
      return weight(use) != nullptr && walk.rank() == 1 && walk.strides[0] == 0;
    };
    for (const Instruction& instruction : program.code) {
      if (in_integer_lane(instruction.type) || instruction.opcode == Opcode::uniform) return false;
    }
    for (const SlotUse& input : step.inputs) {
      if (!input.layout.is_dense() && !is_scalar(input)) return false;
    }
    for (const Store& store : program.stores) {
      if (store.fold != Fold::none) return false;
    }

    // An output may be an input's very memory. Then all are stored last, and from copies.
    bool overwrites = false;
    for (const SlotUse& output : step.outputs) {
      for (const SlotUse& input : step.inputs)
        overwrites |= addresses_[number(output)] != nullptr && addresses_[number(output)] == addresses_[number(input)];
    }
    std::vector<Place> registers;
    for (const Instruction& instruction : program.code) {
      const SlotUse* input = instruction.opcode == Opcode::load ? &step.inputs[instruction.slot] : nullptr;
      Place place;
      bool is_stored = false;
      for (std::size_t output = 0; output < step.outputs.size(); ++output) {
        if (program.stores[output].source != registers.size()) continue;
        is_stored = true;
        const bool is_free = !overwrites || (step.outputs.size() == 1 && &instruction + 1 == program.code.end());
        if (is_free && instruction.type == DType::f32) place.use = &step.outputs[output];
      }
      if (instruction.opcode == Opcode::constant) {
        place = short_register(constants_[instruction.slot].real);
      } else if (input != nullptr && is_scalar(*input)) {
        place = short_register(*weight(*input));
      } else if (input != nullptr && input->dtype == DType::f32 && !(is_stored && overwrites)) {
        place = {input};
      } else {
        if (place.use == nullptr) place.memory = take_floats(map->count());
        const auto operand = [&](int at) {
          return registers[instruction.operands[at < operand_count(instruction.opcode) ? at : 0]];
        };
        if (input != nullptr) add_copy(map->count(), place, {input}, input->dtype, load_loop);
        if (input == nullptr) add_instruction(instruction, map->count(), {place, operand(0), operand(1), operand(2)});
      }
      registers.push_back(place);
    }
    for (std::size_t output = 0; output < step.outputs.size(); ++output) {
      const Place &source = registers[program.stores[output].source], target{&step.outputs[output]};
      if (source.use != target.use) add_copy(map->count(), target, source, target.use->dtype, store_loop);
    }
    return true;
  }

  // A product with one row, or a convolution with one position. With `gather`, it reads the rows that it would copy.
  bool add_product(const Step& step, const Step* gather) {
    const auto* matmul = std::get_if<Matmul>(&step.kernel);
    const auto* conv = std::get_if<Conv>(&step.kernel);
    if (!(matmul != nullptr && matmul->exact) && !(conv != nullptr && conv->exact)) return false;
    const SlotUse &x = step.inputs[Matmul::kA], &w = step.inputs[Matmul::kB], &y = step.outputs[Epilogue::kValues];
    const SlotUse &bias = step.inputs[Epilogue::kBias], &scale = step.inputs[Epilogue::kScale];
    if (!is_dense_f32(x) || w.dtype != DType::f32 || weight(w) == nullptr || step.outputs[Epilogue::kCodes].present() ||
        (bias.present() && weight(bias) == nullptr) || y.layout.numel() != y.layout.shape[-1]) {
      return false;
    }
    const std::int64_t depth = x.layout.numel(), count = y.layout.numel(), stride = round_up(count, kMostLanes);
    if (depth == 0 || w.layout.numel() != depth * count || depth * stride > kMostWeights) return false;
    for (int axis = 0; conv != nullptr && axis < 2; ++axis) {
      if (conv->pass != Conv::Pass::forward || conv->window.padding[axis] != 0 ||
          conv->window.size[axis] != x.layout.shape[axis + 1] || conv->window.dilation[axis] != 1) {
        return false;
      }
    }
    float* const rows = take_floats((depth + 1) * stride);  // the last is the bias
    const Layout matrix = conv != nullptr ? w.layout.permuted({2, 3, 1, 0}) : w.layout;
    for (std::int64_t at = 0; at < depth * count; ++at)
      rows[at / count * stride + at % count] = weight(w)[element_offset(matrix, at) - matrix.offset];
    // A sum of -0 must become +0, which adding any bias but -0 sees to. Comparing floats would follow the host's mode.
    for (std::int64_t at = 0; bias.present() && at < count; ++at) {
      if (bit_cast<std::uint32_t>(weight(bias)[at]) != 0x80000000U) rows[depth * stride + at] = weight(bias)[at];
    }
    std::vector<Place> terms;
    for (const Epilogue::Input term : {Epilogue::kShift, Epilogue::kResidual}) {
      if (step.inputs[term].present()) terms.push_back({&step.inputs[term]});
    }
    const bool adds_term = !scale.present() && !terms.empty();
    std::vector<Place> places = {{&y}, {&x}, {}, {nullptr, rows}, adds_term ? terms[0] : Place{}};
    if (gather != nullptr)
      places[1] = {&gather->inputs[Gather::kSource]}, places[2] = {&gather->inputs[Gather::kIndices]};
    DirectCall& call = add_call(count, std::move(places), CellWork::product);
    if (call.routine == nullptr) call.routine = TORSHQ_DISPATCH(direct_product);
    call.step = gather;
    call.depth = static_cast<int>(gather != nullptr ? gather->outputs[0].layout.shape[2] : depth);
    call.stride = static_cast<int>(stride);
    call.cursors = static_cast<int>(depth) / call.depth;
    call.length = gather != nullptr ? static_cast<int>(gather->inputs[Gather::kSource].layout.shape[1]) : 0;

    if (scale.present()) add_instruction({Opcode::mul}, count, {{&y}, {&y}, {&scale}});
    for (std::size_t term = adds_term ? 1 : 0; term < terms.size(); ++term)
      add_instruction({Opcode::add}, count, {{&y}, {&y}, terms[term]});
    const Epilogue& epilogue = conv != nullptr ? conv->epilogue : matmul->epilogue;
    if (epilogue.activation != Epilogue::Activation::none)
      add_instruction(activation_of(epilogue), count, {{&y}, {&y}});
    return true;
  }

  // The reading and the writing of a ring.
  bool add_rows(const Step& step) {
    const auto* paste = std::get_if<Paste>(&step.kernel);
    if (paste == nullptr ? !std::holds_alternative<Gather>(step.kernel) : paste->windows.size() != 1) return false;
    const SlotUse& from = step.inputs[paste != nullptr ? std::size_t{Paste::kPieces} : std::size_t{Gather::kSource}];
    const SlotUse &rows = step.inputs[Gather::kIndices], &to = step.outputs[0];
    if (!is_dense_f32(from) || !rows.present() || rows.dtype != DType::i32) return false;
    const std::int64_t count = paste != nullptr ? from.layout.numel() : to.layout.shape[2];
    const std::int64_t length = paste != nullptr ? paste->last_offset + 1 : from.layout.shape[1];
    const bool fits = paste != nullptr ? !step.inputs[Paste::kBase].present() && paste->windows[0].is_dense() &&
                                             paste->windows[0].offset == 0 && paste->offset_stride == count
                                       : to.layout.shape[0] == 1 && rows.layout.strides[1] == 1 &&
                                             rows.layout.strides[2] == 0 && to.layout.numel() <= kMostWeights;
    if (!fits || count > kMostCount || length > INT32_MAX) return false;
    DirectCall& call =
        add_call(count, {{&to}, {&from}, {&rows}}, paste != nullptr ? CellWork::write_row : CellWork::none);
    if (call.routine == nullptr) call.routine = TORSHQ_DISPATCH(direct_rows);
    call.step = &step;
    call.cursors = paste != nullptr ? 1 : static_cast<int>(to.layout.shape[1]);
    call.length = static_cast<int>(length);
    return true;
  }

  const std::vector<Step> steps_;
  Span<void*> addresses_;  // these four, only while it is being made
  Place held_;
  Span<char> is_weight_;
  Span<Constant> constants_;
  std::vector<DirectCall> calls_;
  std::vector<Moving> moving_;
  std::vector<std::vector<float>> memory_;
};

DirectPlan::DirectPlan(std::vector<Step> steps, Span<char> gathers_taps, Span<void*> addresses, Span<char> is_weight,
                       Span<Constant> constants)
    : calls_(std::make_unique<Calls>(std::move(steps), gathers_taps, addresses, is_weight, constants)) {}

DirectPlan::~DirectPlan() = default;

void DirectPlan::run(const Launch& launch) { calls_->run(launch); }

}  // namespace torshq::detail
