#include <algorithm>
#include <cstring>
#include <utility>

#include "base/host.hpp"
#include "cpu/core_kernels.hpp"
#include "cpu/direct_plan.hpp"
#include "kernels/repeat_body.hpp"

namespace torshq::detail {
namespace {

class RepeatedTurns {
 public:
  RepeatedTurns(const RepeatBody& body, const KernelCall& call)
      : body_(body), call_(call), slots_(body.homes.size()), kept_(body.homes.size()) {
    Scratch& scratch = call.team.scratch();
    auto* const arena = scratch.take<std::byte>(static_cast<std::int64_t>(body.arena_bytes));
    for (const std::size_t bytes : body.result_bytes)
      spares_.push_back(scratch.take<std::byte>(static_cast<std::int64_t>(2 * aligned_size(bytes))));
    for (std::size_t slot = 0; slot < slots_.size(); ++slot) {
      const RepeatBody::Home& home = body.homes[slot];
      if (home.kind == Kind::temporary) {
        slots_[slot] = arena + home.shift;
      } else if (home.kind == Kind::fixed) {
        const Operand& operand = call.inputs[home.position];
        slots_[slot] = operand.data;
        kept_[slot] = operand.kept != nullptr ? operand.kept : own_forms_.emplace_back(body.new_forms()).get();
      } else {
        moving_.push_back(slot);
      }
    }
  }

  void run(std::int64_t turns, bool reverse) {
    const std::vector<char> none(std::max(slots_.size(), body_.steps.size()));
    DirectPlan plan(body_.steps, none, slots_, none, body_.constants);
    const Launch launch{slots_, body_.constants, call_.team, 0, kept_};
    std::size_t time = 0;
    for (std::int64_t done = 0; done < turns; ++done) {
      const std::size_t last_time = std::exchange(time, static_cast<std::size_t>(reverse ? turns - 1 - done : done));
      for (const std::size_t slot : moving_) {
        const RepeatBody::Home& home = body_.homes[slot];
        std::byte* place = home.kind == Kind::result ? result(home.position, time) : input(home.position);
        if (home.kind == Kind::row) place += time * body_.row_bytes[home.position];
        if (home.kind == Kind::state && done > 0)
          place = result(body_.next_states[home.position - body_.row_bytes.size()], last_time);
        slots_[slot] = place + home.shift;
      }
      plan.run(launch);
    }
    for (std::size_t state = 0; state < body_.next_states.size(); ++state) {
      const std::size_t number = body_.next_states[state];
      const Operand& last = call_.outputs[1 + state];
      if (last.present()) std::memcpy(last.data, result(number, time), body_.result_bytes[number]);
    }
  }

 private:
  using Kind = RepeatBody::Home::Kind;

  std::byte* input(std::size_t position) const { return call_.inputs[position].as<std::byte>(); }
  // What is not kept for every time takes two places in turn, so that no turn writes over the state that it reads.
  std::byte* result(std::size_t number, std::size_t time) const {
    const std::size_t bytes = body_.result_bytes[number];
    if (number == 0 && call_.outputs[0].present()) return call_.outputs[0].as<std::byte>() + time * bytes;
    return spares_[number] + time % 2 * aligned_size(bytes);
  }

  const RepeatBody& body_;
  const KernelCall& call_;
  std::vector<void*> slots_;  // those that move are null until the first turn
  std::vector<KeptForms*> kept_;
  std::vector<std::shared_ptr<KeptForms>> own_forms_;
  std::vector<std::byte*> spares_;
  std::vector<std::size_t> moving_;
};

}  // namespace

void run_repeat(const Repeat& repeat, const KernelCall& call) {
  RepeatedTurns(*repeat.body, call).run(repeat.turns, repeat.reverse);
}

}  // namespace torshq::detail
