#include "quant/call_counts.hpp"

#include "base/out_of_memory.hpp"
#include "runtime/state_loader.hpp"

namespace torshq::detail {

void CallCounts::add(const Tensors& inputs, const LayerScope& finished) {
  if (!has_counts_) example_ = types_of(inputs);
  note(finished);
}

void CallCounts::note(const LayerScope& finished) {
  counts_.resize(index_.size());
  for (std::size_t layer = 0; layer < counts_.size(); ++layer) {
    const std::size_t calls = finished.calls_of(layer);
    counts_[layer] = !has_counts_ || counts_[layer] == calls ? calls : 0;
  }
  has_counts_ = true;
}

bool CallCounts::try_sizes(const std::vector<ValueType>& types) {
  const auto leave_alone = [](const LayerCall&) { return Tensor(); };
  const StateRestorer buffers(model_.buffers());
  const ModeScope deferred(Mode::deferred);
  return !failure_of([&] {
    const LayerScope scope(index_, leave_alone, LayerScope::Discovery::off);
    model_.call(symbolic_tensors(types, model_.device()));
    note(scope);
  });
}

bool CallCounts::is_always(std::size_t layer, std::size_t calls) {
  if (!has_tried_ && counts_[layer] == calls) {
    has_tried_ = true;
    // A forward() that reads values fails on shapes, and may do anything.
    if (!kSurvivesFailure || example_.empty() || !try_sizes(example_)) counts_.assign(counts_.size(), 0);
    for (std::size_t input = 0; counts_ != std::vector<std::size_t>(counts_.size()) && input < example_.size();
         ++input) {
      for (int axis = 0; axis < example_[input].shape.rank(); ++axis) {
        // The axis alone, or else with its like in the other inputs, or else with all that are as long.
        for (int reach = 0; reach < 3; ++reach) {
          std::vector<ValueType> types = example_;
          for (std::size_t other = 0; other < types.size(); ++other) {
            for (int place = 0; place < types[other].shape.rank(); ++place) {
              const bool moves = reach == 2 || (place == axis && (reach == 1 || other == input));
              if (moves && types[other].shape[place] == example_[input].shape[axis]) types[other].shape[place] *= 2;
            }
          }
          if (try_sizes(types)) break;
        }
      }
    }
  }
  return counts_[layer] == calls;
}

}  // namespace torshq::detail
