#include <algorithm>

#include "cpu/core_kernels.hpp"
#include "cpu/isa/vector.hpp"
#include "cpu/map/plan.hpp"

namespace torshq::detail {
namespace {

constexpr std::int64_t kLinesPerPrefetch = 8;

// The commonest eager op, one f32 instruction on dense inputs, takes less time to run than to plan.
bool run_lone_instruction(const Program& program, const KernelCall& call, int count) {
  const Instruction& last = program.code.back();
  const auto operands = static_cast<std::size_t>(operand_count(last.opcode));
  if (last.opcode <= Opcode::cast || program.code.size() != operands + 1 || last.type != DType::f32 ||
      program.stores.size() != 1 || program.stores[0].source != operands || program.stores[0].fold != Fold::none ||
      !call.outputs[0].present()) {
    return false;
  }
  const void* in[3] = {};
  for (std::size_t place = 0; place < operands; ++place) {
    const Instruction& load = program.code[last.operands[place]];
    if (load.opcode != Opcode::load || load.type != DType::f32 || !call.inputs[load.slot].layout->is_dense())
      return false;
    in[place] = call.inputs[load.slot].data;
  }
  instruction_loop(last, DType::f32)(call.outputs[0].data, in[0], in[1], in[2], count, {{1, 1, 1}, last.lo, last.hi});
  return true;
}

}  // namespace

MapMachine::MapMachine(const MapPlan& plan, Scratch& scratch, std::int64_t pace)
    : plan_(plan),
      addresses_(scratch.take<const void*>(plan.slots.size())),
      staged_(scratch.take<Staged>(plan.strided.size())) {
  for (int slot = 0; slot < plan.slots.size(); ++slot) {
    const MapPlan::Slot& source = plan.slots[slot];
    addresses_[slot] = source.private_bytes > 0 ? scratch.take<std::byte>(source.private_bytes) : source.fixed;
  }
  addresses_[MapPlan::kPositionSlot] = &position_;
  for (int input = 0; input < plan.strided.size(); ++input) {
    constexpr std::int64_t kLargestBand = 1 << 18;
    const Walk& walk = plan.strided[input].walk;
    const std::int64_t band = pace <= kMapBlock && walk.band() <= kLargestBand ? walk.band() : 0;
    const std::int64_t capacity = band > 0 ? band * divide_up(16 * kMapBlock, band) : kMapBlock;
    staged_[input] = {scratch.take<std::byte>(capacity * walk.element_size()), capacity, 0, 0};
  }
  plan_prefetches(scratch, pace);
}

// Each step touches only some of the streams, or none, and the processor's own prefetcher stops whenever a stream does.
// So the memory of a later block is asked for in equal shares between the steps.
void MapMachine::plan_prefetches(Scratch& scratch, std::int64_t pace) {
  constexpr std::int64_t kBlocksAhead = 3, kCachedPositions = 1 << 18;
  const int stages = plan_.steps.size() + plan_.folds.size();
  if (stages < 2 || plan_.count * plan_.streams.size() < kCachedPositions) return;
  prefetches_.reserve(scratch, static_cast<std::size_t>(plan_.streams.size()) * kMapBlock * sizeof(std::int64_t) /
                                   (kLinesPerPrefetch * kCacheLine));
  for (const MapPlan::Stream& stream : plan_.streams) {
    const auto same_memory = [&](const MapPlan::Stream& other) { return other.data == stream.data; };
    if (std::any_of(plan_.streams.begin(), plan_.streams.begin() + (&stream - plan_.streams.begin()), same_memory))
      continue;
    for (std::int64_t bytes = 0; bytes < kMapBlock * stream.element_size; bytes += kLinesPerPrefetch * kCacheLine) {
      prefetches_.push({stream.slot, kBlocksAhead * pace * stream.element_size + bytes});
    }
  }
  prefetches_per_step_ =
      static_cast<int>(divide_up(prefetches_.size(), plan_.steps.size() + (plan_.folds.size() > 0 ? 1 : 0)));
}

inline const MapMachine::Prefetch* MapMachine::prefetch_share(const Prefetch* next) const {
  for (int taken = 0; taken < prefetches_per_step_ && next != prefetches_.end(); ++taken, ++next) {
    TORSHQ_UNROLL
    for (std::int64_t line = 0; line < kLinesPerPrefetch; ++line)
      prefetch_ahead(addresses_[next->slot], next->bytes_ahead + line * kCacheLine);
  }
  return next;
}

// A transposed input is staged a band of rows at a time, and any other a block at a time.
const void* MapMachine::fetch(const Walk& walk, Staged& staged, int count) const {
  if (staged.capacity == kMapBlock) return walk.view(position_, count, staged.data);
  if (position_ < staged.first || position_ + count > staged.last) {
    staged.first = position_ - position_ % walk.row_length();
    staged.last = std::min(plan_.count, staged.first + staged.capacity);
    walk.read(staged.first, staged.last - staged.first, staged.data);
  }
  return staged.data + (position_ - staged.first) * walk.element_size();
}

void MapMachine::run(std::int64_t first, int count) {
  position_ = first;
  const void** const addresses = addresses_;
  for (const MapPlan::Stream& stream : plan_.streams)
    addresses[stream.slot] = stream.data + first * stream.element_size;
  if (plan_.tables.size() > 0) {
    const std::int64_t phase = first % plan_.period;
    for (const MapPlan::Stream& table : plan_.tables) addresses[table.slot] = table.data + phase * table.element_size;
  }
  for (int input = 0; input < plan_.strided.size(); ++input) {
    addresses[plan_.strided[input].slot] = fetch(plan_.strided[input].walk, staged_[input], count);
  }
  const Prefetch* next = prefetch_share(prefetches_.begin());
  for (const MapPlan::Step& step : plan_.steps) {
    step.loop(const_cast<void*>(addresses[step.out]), addresses[step.in[0]], addresses[step.in[1]],
              addresses[step.in[2]], count, step.settings);
    next = prefetch_share(next);
  }
}

void run_map(const Map& map, const KernelCall& call) {
  const Program& program = map.program;
  const std::int64_t count = map.count();
  if (count == 0) return fill_empty_folds(map, call);
  if (program.code.size() == 1 && program.code[0].opcode == Opcode::load && program.stores.size() == 1 &&
      program.stores[0].fold == Fold::none && count > kMapBlock) {
    return read_all(call.team, Walk(call.inputs[program.code[0].slot]), count, call.outputs[0].data);
  }
  if (count <= kMapBlock && run_lone_instruction(program, call, static_cast<int>(count))) return;
  MapPlan plan;
  if (run_by_byte_tables(map, call) || !plan_map(program, count, call, plan)) return;
  if (plan.folds.size() > 0) return (map.exact ? run_exact_folds : run_folding_map)(map, plan, call.team);
  share_items(call.team, divide_up(count, kMapBlock), kMapBlock * plan.cost_per_position(),
              [&](std::int64_t first, std::int64_t last, Scratch& scratch) {
                MapMachine machine(plan, scratch, kMapBlock);
                for (std::int64_t position = first * kMapBlock; position < last * kMapBlock; position += kMapBlock) {
                  machine.run(position, static_cast<int>(std::min<std::int64_t>(kMapBlock, count - position)));
                }
              });
}

}  // namespace torshq::detail
