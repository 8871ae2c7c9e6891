#include "kernels/backend.hpp"

#include <new>
#include <utility>

#include "kernels/repeat_body.hpp"

namespace torshq::detail {
namespace {

Span<Operand> resolve_slots(const std::vector<SlotUse>& uses, const Launch& launch) {
  auto* operands = launch.team.scratch().take<Operand>(static_cast<std::int64_t>(uses.size()));
  for (std::size_t place = 0; place < uses.size(); ++place) {
    const SlotUse& use = uses[place];
    Operand& operand = *new (operands + place) Operand;
    if (!use.present()) continue;
    auto* base = static_cast<std::byte*>(launch.slots[static_cast<std::size_t>(use.slot)]);
    operand = {base + static_cast<std::size_t>(use.layout.offset) * dtype_size(use.dtype), &use.layout, use.dtype};
    if (!launch.kept.empty()) operand.kept = launch.kept[static_cast<std::size_t>(use.slot)];
  }
  return {operands, uses.size()};
}

class StepByStep final : public Executable {
 public:
  StepByStep(Backend& backend, std::vector<Step> steps) : backend_(backend), steps_(std::move(steps)) {}

  void run(Launch& launch) override {
    for (const Step& step : steps_) {
      ++launch.steps_started;
      execute_step(backend_, step, launch);
    }
  }

 private:
  Backend& backend_;
  std::vector<Step> steps_;
};

}  // namespace

std::size_t bytes_held_by(const Step& step) {
  const auto* map = std::get_if<Map>(&step.kernel);
  const auto* paste = std::get_if<Paste>(&step.kernel);
  const auto* repeat = std::get_if<Repeat>(&step.kernel);
  return sizeof step + (step.inputs.capacity() + step.outputs.capacity()) * sizeof(SlotUse) +
         (map != nullptr ? 2 * map->program.code.size() * sizeof(Instruction) : 0) +
         (paste != nullptr ? paste->windows.size() * sizeof(Layout) : 0) +
         (repeat != nullptr ? bytes_held_by(*repeat->body) : 0);
}

std::size_t bytes_held_by(const RepeatBody& body) {
  std::size_t bytes = sizeof body + body.homes.capacity() * sizeof(RepeatBody::Home);
  for (const Step& step : body.steps) bytes += bytes_held_by(step);
  return bytes;
}

void execute_step(Backend& backend, const Step& step, const Launch& launch) {
  const Scratch::Frame frame(launch.team.scratch());
  backend.execute(step.kernel, {resolve_slots(step.inputs, launch), resolve_slots(step.outputs, launch),
                                launch.constants, launch.team});
}

std::unique_ptr<Executable> Backend::compile(std::vector<Step> steps) {
  return std::make_unique<StepByStep>(*this, std::move(steps));
}

}  // namespace torshq::detail
