// A Map from bytes to bytes, such as a change of grid with an activation in it, runs on the 256 bytes once. Its
// results are then looked up.
#include <numeric>

#include "cpu/core_kernels.hpp"
#include "cpu/map/plan.hpp"
#include "kernels/operand_rules.hpp"

namespace torshq::detail {

bool run_by_byte_tables(const Map& map, const KernelCall& call) {
  constexpr std::int64_t kLeastCount = 4096, kBytes = 256;
  const auto is_bytes = [](const Operand& operand) { return operand.present() && operand.dtype == DType::u8; };
  if (map.count() < kLeastCount || !std::all_of(call.outputs.begin(), call.outputs.end(), is_bytes)) return false;
  const auto varies = [](const Operand& input) { return input.present() && !Walk(input).is_scalar(); };
  const Operand* const source = std::find_if(call.inputs.begin(), call.inputs.end(), varies);
  if (source == call.inputs.end() || !is_bytes(*source) || std::any_of(source + 1, call.inputs.end(), varies) ||
      !is_pointwise(map.program)) {
    return false;
  }

  Scratch& scratch = call.team.scratch();
  const Layout each{{kBytes}, {1}, 0}, same{{kBytes}, {0}, 0};
  auto* const bytes = scratch.take<std::uint8_t>(kBytes);
  std::iota(bytes, bytes + kBytes, std::uint8_t{0});
  Operand inputs[Program::kMaxOperands], tables[Program::kMaxOperands];
  for (std::size_t place = 0; place < call.inputs.size(); ++place) {
    const Operand& input = call.inputs[place];
    inputs[place] = &input == source ? Operand{bytes, &each, DType::u8} : Operand{input.data, &same, input.dtype};
  }
  for (std::size_t place = 0; place < call.outputs.size(); ++place)
    tables[place] = {scratch.take<std::uint8_t>(kBytes), &each, DType::u8};
  MapPlan finished;
  plan_map(map.program, kBytes,
           {{inputs, call.inputs.size()}, {tables, call.outputs.size()}, call.constants, call.team}, finished);

  constexpr std::int64_t kBlock = 4096;
  const Walk walk(*source);
  const MapLoop look_up = lookup_loop();
  share_items(call.team, divide_up(map.count(), kBlock), kBlock,
              [&](std::int64_t first, std::int64_t last, Scratch& own) {
                auto* const staged = own.take<std::uint8_t>(kBlock);
                for (std::int64_t at = first * kBlock; at < last * kBlock; at += kBlock) {
                  const std::int64_t count = std::min(kBlock, map.count() - at);
                  // One of several outputs may be the source's memory.
                  if (call.outputs.size() > 1) walk.read(at, count, staged);
                  const void* const from = call.outputs.size() > 1 ? staged : walk.view(at, count, staged);
                  for (std::size_t place = 0; place < call.outputs.size(); ++place)
                    look_up(call.outputs[place].as<std::uint8_t>() + at, from, tables[place].data, nullptr,
                            static_cast<int>(count), {});
                }
              });
  return true;
}

}  // namespace torshq::detail
