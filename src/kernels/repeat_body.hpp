// One turn of a Repeat, and where its slots lie in each.
//
// The kernel's inputs are the sequences, the first states, and then whatever every turn reads, as bytes. Its outputs
// are the first result of each turn as a sequence, and the last states. All are dense, with time as the first axis of
// a sequence. A body depends on neither the number of turns nor their order.
#pragma once
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "kernels/backend.hpp"

namespace torshq::detail {

struct RepeatBody {
  struct Home {
    enum class Kind : std::uint8_t {
      temporary,  // in the arena
      row,        // of the sequence that is this input
      state,      // which starts as this input
      fixed,      // this input
      result,     // of this number
    };
    Kind kind = Kind::temporary;
    std::size_t position = 0, shift = 0;  // the shift is in bytes
  };

  std::vector<Step> steps;
  std::vector<Constant> constants;
  std::vector<Home> homes;  // by slot
  std::size_t arena_bytes = 0;
  std::vector<std::size_t> row_bytes, result_bytes;
  std::vector<std::size_t> next_states;  // the result that each state is in the next turn
  // For an operand that has none, so that a weight is packed once for all the turns.
  std::shared_ptr<KeptForms> (*new_forms)() = nullptr;
};

std::size_t bytes_held_by(const RepeatBody& body);

}  // namespace torshq::detail
