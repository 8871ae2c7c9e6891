#include "search/attention_trials.hpp"

#include <algorithm>

namespace torshq::detail {
namespace {

Recipe recipe_of_product(const LayerSensitivity& row) {
  Recipe recipe{Precision::float32()};
  recipe.attention[row.layer] = row.trials[0].precision;
  return recipe;
}

// Sees each call of float attention, and lets it run.
class AttentionWatch final : Interceptor {
 public:
  using Seen = FunctionRef<void(const AttentionWeightsOp&, const Tensors& operands)>;
  explicit AttentionWatch(Seen seen)
      : seen_(seen), installed_(op_hooks().interceptor, static_cast<Interceptor*>(this)) {}

 private:
  bool intercept(const Op& op, Span<Tensor> inputs, Results& results) override {
    const AttentionWeightsOp* weights = float_attention_in(op);
    if (weights == nullptr) return false;
    Tensors operands(inputs.begin(), inputs.end());
    operands.resize(4);
    seen_(*weights, operands);
    results = apply_op(op, inputs);
    return true;
  }

  Seen seen_;
  Override<Interceptor*> installed_;
};

}  // namespace

void require_target_with_attention(const char* asker, const Recipe& recipe) {
  if (target_of(recipe) != Target::torshq)
    fail(asker, ": attention can be quantized only for torshq, and not for ", target_name(target_of(recipe)));
}

AttentionTrials::AttentionTrials(Module& model, LayerIndex& index, const Recipe& recipe, bool tries_all)
    : model_(model), index_(index) {
  require_runnable_attention(recipe, "the recipe");
  index.attention().require_products(recipe, "the recipe");
  for (const std::string& product : index.attention().products()) {
    const bool is_named = gives_attention(recipe, product);
    if (!is_named && !tries_all) continue;
    LayerSensitivity& row = rows.emplace_back(LayerSensitivity{product});
    row.trials = {Trial{attention_precision(is_named ? recipe.attention_of(product) : Precision())}};
    row.is_attention = true;
  }
}

double AttentionTrials::measure(const Dataset& data, const Metric& metric, ProgressReporter& progress) {
  if (rows.empty()) return 0;
  Judge judge(model_, data, metric);
  std::vector<MeasurementTally> tallies(rows.size());
  std::vector<Feed> feeds(rows.size(), Feed(model_, data));
  const auto leave_layers = [](const LayerCall&) {
    drain();  // so that one plan serves each stretch of every trial
    return Tensor();
  };
  for (std::size_t index = 0; index < data.size(); ++index) {
    const Batch batch = judge.batch(index);
    const ReferenceBatch reference = judge.reference(batch, model_.call(batch.inputs));
    for (std::size_t row = 0; row < rows.size(); ++row) {
      attempt(rows[row].trials[0], [&] {
        const Recipe recipe = recipe_of_product(rows[row]);
        Tensors outputs;
        {
          const ExactScope exact(!rows[row].trials[0].precision.is_float());
          const LayerScope scope(index_, leave_layers, LayerScope::Discovery::off, &recipe);
          outputs = model_.call(feeds[row].batch(index, batch).inputs);
          drain();
        }
        feeds[row].carry(outputs);
        tallies[row].add(reference, outputs);
      });
    }
    progress.report("measuring attention", index + 1, data.size());
  }
  double flip = 0;
  for (std::size_t row = 0; row < rows.size(); ++row) {
    if (rows[row].trials[0].failed()) continue;
    const Measurement measured = tallies[row].measurement();
    record_measurement(rows[row].trials[0], measured);
    flip = std::max(flip, measured.flip);
  }
  return flip;
}

// A call is timed with neither product on integers, and with each alone. Half of the float time is taken to be
// either's.
std::vector<double> AttentionTrials::time_products(const Tensors& inputs) {
  constexpr double kMillisecondsEach = 3;
  std::vector<double> float_times(rows.size());
  if (rows.empty()) return float_times;
  const ExactScope exact;
  const auto time_call = [&](const AttentionWeightsOp& weights, const Tensors& operands) {
    drain();
    const auto time_of = [&](AttentionBits bits) {
      AttentionOp whole;
      whole.weights = weights;
      const auto run = [&] {
        if (bits.any()) return Tensors{apply_one(on_integers(weights, bits), operands)};
        return Tensors{operands[3].defined() ? apply_one(whole, operands) : apply_one(weights, {operands.data(), 3})};
      };
      return median_milliseconds(run, model_.device(), kMillisecondsEach);
    };
    const std::string& site = index_.running_attention_site();
    const double in_float = time_of({});
    for (std::size_t row = 0; row < rows.size(); ++row) {
      const bool is_scores = rows[row].layer == site + kScoresSuffix;
      if (!is_scores && (rows[row].layer != site + kValuesSuffix || !operands[3].defined())) continue;
      const double own = operands[3].defined() ? in_float / 2 : in_float;
      Trial& trial = rows[row].trials[0];
      float_times[row] += own;
      attempt(trial, [&] {
        const double saved = in_float - time_of(attention_bits_at(recipe_of_product(rows[row]), site));
        trial.milliseconds = trial.milliseconds.value_or(0) + std::max(0.0, own - saved);
      });
    }
  };
  const AttentionWatch watch(time_call);
  model_.call(inputs);
  return float_times;
}

}  // namespace torshq::detail
