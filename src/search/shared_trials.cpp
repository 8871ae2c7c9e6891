#include "search/shared_trials.hpp"

#include <type_traits>

#include "train/ranks.hpp"

namespace torshq::detail {
namespace {

// All ranks run one program, so plain values travel as their bytes.
class RowBroadcast {
 public:
  RowBroadcast(Collectives& ranks, int root) : ranks_(ranks), root_(root) {}

  void operator()(LayerSensitivity& layer) {
    plain(layer.input.first, layer.input.width);
    sequence(layer.input.counts);
    for (LayerSensitivity::Trial& trial : layer.trials) {
      plain(trial.score, trial.drop, trial.interval, trial.divergence, trial.snr_db, trial.clipping, trial.bytes,
            trial.milliseconds, trial.other_outputs);
      sequence(trial.failure);
    }
  }

 private:
  template <class... Values>
  void plain(Values&... values) {
    static_assert((std::is_trivially_copyable_v<Values> && ...));
    (ranks_.broadcast(&values, sizeof values, root_), ...);
  }
  template <class Sequence>
  void sequence(Sequence& items) {
    std::size_t count = items.size();
    plain(count);
    items.resize(count);
    ranks_.broadcast(items.data(), count * sizeof items[0], root_);
  }

  Collectives& ranks_;
  int root_;
};

}  // namespace

void exchange_trials(LayerOwners& owners, const LayerIndex& index, SensitivityResults& results) {
  std::size_t trials = 0;
  for (const LayerSensitivity& layer : results.layers) trials += layer.trials.size();
  require_same_job("sensitivity", owners.ranks, text(trials, " trials of ", index.size(), " layers"));
  for (std::size_t layer = 0; layer < index.size(); ++layer)
    RowBroadcast(owners.ranks, owners.owner_of(index[layer]))(results.layers[layer]);
}

}  // namespace torshq::detail
