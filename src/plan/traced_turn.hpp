// One turn of a loop over time, issued on values that stand for those of every turn, and then run as one Repeat.
#pragma once
#include <cstdint>
#include <vector>

#include "plan/value.hpp"

namespace torshq::detail {

class TracedTurn : Pinned {
 public:
  // All are dense, have elements, and lie on a device that has repeats(). The sequences are equally long.
  TracedTurn(const std::vector<Value>& sequences, const std::vector<Value>& states);

  // A row of each sequence, and then each state.
  const std::vector<Value>& stand_ins() const { return stand_ins_; }
  // Takes the turn's output and its next states, which are shaped as the first, and gives the outputs of all the turns
  // and the last states. Whatever the turn computed without a stand-in is computed once.
  std::vector<Value> repeat(std::vector<Value> results, bool reverse) const;

 private:
  std::vector<Value> inputs_, stand_ins_;
  std::size_t sequences_;
  std::uint64_t first_node_;
};

}  // namespace torshq::detail
