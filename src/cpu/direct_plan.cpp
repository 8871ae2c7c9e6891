#include "cpu/direct_plan.hpp"

#include <algorithm>

#include "base/host.hpp"
#include "cpu/cpu_backend.hpp"
#include "cpu/isa/vector.hpp"
#include "cpu/map/loops.hpp"
#include "kernels/operand_rules.hpp"

namespace torshq::detail {

// One of: a loop of a Map, a routine of direct_plan.inc, or a whole step.
struct DirectCall {
  MapLoop loop = nullptr;
  void (*routine)(const DirectCall&) = nullptr;
  const Step* step = nullptr;
  void* operands[4] = {};  // the result comes first
  int count = 0, depth = 0, stride = 0;
  LoopSettings settings;
};

}  // namespace torshq::detail

#define TORSHQ_KERNEL_TEXT "cpu/direct_plan.inc"
#include "cpu/isa/each.inc"

namespace torshq::detail {

class DirectPlan::Calls {
 public:
  Calls(std::vector<Step> steps, Span<void*> addresses, Span<char> is_weight, Span<Constant> constants)
      : steps_(std::move(steps)), addresses_(addresses), is_weight_(is_weight), constants_(constants) {
    for (const Step& step : steps_) {
      if (!add_map(step) && !add_product(step) && !add_rows(step)) calls_.emplace_back().step = &step;
    }
  }

  void run(const Launch& launch) {
    for (const Moving& moving : moving_)
      calls_[moving.call].operands[moving.operand] = static_cast<std::byte*>(launch.slots[moving.slot]) + moving.offset;
    for (const DirectCall& call : calls_) {
      void* const* operands = call.operands;
      if (call.loop != nullptr) {
        call.loop(operands[0], operands[1], operands[2], operands[3], call.count, call.settings);
      } else if (call.step == nullptr || (call.routine != nullptr && has_valid_rows(call))) {
        call.routine(call);
      } else {
        execute_step(cpu_backend(), *call.step, launch);
      }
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

  // Otherwise the step itself reports the index.
  static bool has_valid_rows(const DirectCall& call) {
    const auto* rows = static_cast<const std::int32_t*>(call.operands[2]);
    return std::all_of(rows, rows + std::max(call.depth, 1), [&](int row) { return row >= 0 && row < call.stride; });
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

  DirectCall& add_call(std::int64_t count, std::initializer_list<Place> places) {
    DirectCall& call = calls_.emplace_back();
    call.count = static_cast<int>(count);
    std::size_t operand = 0;
    for (const Place& place : places) {
      call.operands[operand] = place.memory;
      if (operand > 0) call.settings.moves[operand - 1] = place.is_short ? 0 : 1;
      if (place.use != nullptr) {
        const std::size_t offset = static_cast<std::size_t>(place.use->layout.offset) * dtype_size(place.use->dtype);
        auto* const base = static_cast<std::byte*>(addresses_[number(*place.use)]);
        if (base != nullptr) call.operands[operand] = base + offset;
        if (base == nullptr) moving_.push_back({calls_.size() - 1, operand, number(*place.use), offset});
      }
      ++operand;
    }
    return call;
  }

  void add_instruction(const Instruction& instruction, std::int64_t count, std::initializer_list<Place> places) {
    DirectCall& call = add_call(count, places);
    call.loop = instruction_loop(instruction, DType::f32);
    call.settings.lo = instruction.lo;
    call.settings.hi = instruction.hi;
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
        if (input != nullptr) add_call(map->count(), {place, {input}}).loop = load_loop(input->dtype);
        if (input == nullptr) add_instruction(instruction, map->count(), {place, operand(0), operand(1), operand(2)});
      }
      registers.push_back(place);
    }
    for (std::size_t output = 0; output < step.outputs.size(); ++output) {
      const Place &source = registers[program.stores[output].source], target{&step.outputs[output]};
      if (source.use != target.use) add_call(map->count(), {target, source}).loop = store_loop(target.use->dtype);
    }
    return true;
  }

  // A product with one row, or a convolution with one position.
  bool add_product(const Step& step) {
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
    if (bias.present()) std::copy_n(weight(bias), count, rows + depth * stride);
    DirectCall& call =
        add_call(count, {{&y}, {&x}, {nullptr, rows}, {nullptr, bias.present() ? rows + depth * stride : nullptr}});
    call.routine = TORSHQ_DISPATCH(direct_product);
    call.depth = static_cast<int>(depth);
    call.stride = static_cast<int>(stride);

    if (scale.present()) add_instruction({Opcode::mul}, count, {{&y}, {&y}, {&scale}});
    for (const Epilogue::Input term : {Epilogue::kShift, Epilogue::kResidual}) {
      if (step.inputs[term].present()) add_instruction({Opcode::add}, count, {{&y}, {&y}, {&step.inputs[term]}});
    }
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
    DirectCall& call = add_call(count, {{&to}, {&from}, {&rows}});
    call.routine = TORSHQ_DISPATCH(direct_rows);
    call.step = &step;
    call.depth = paste != nullptr ? 0 : static_cast<int>(to.layout.shape[1]);
    call.stride = static_cast<int>(length);
    return true;
  }

  const std::vector<Step> steps_;
  Span<void*> addresses_;  // these three, only while it is being made
  Span<char> is_weight_;
  Span<Constant> constants_;
  std::vector<DirectCall> calls_;
  std::vector<Moving> moving_;
  std::vector<std::vector<float>> memory_;
};

DirectPlan::DirectPlan(std::vector<Step> steps, Span<void*> addresses, Span<char> is_weight, Span<Constant> constants)
    : calls_(std::make_unique<Calls>(std::move(steps), addresses, is_weight, constants)) {}

DirectPlan::~DirectPlan() = default;

void DirectPlan::run(const Launch& launch) { calls_->run(launch); }

}  // namespace torshq::detail
