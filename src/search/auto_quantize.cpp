// quantize_model() with no budget.
#include <algorithm>
#include <cmath>

#include "base/bytes.hpp"
#include "base/host.hpp"
#include "quant/graph_layers.hpp"
#include "search/fine_tuning.hpp"
#include "search/recipe_search.hpp"
#include "search/remedies.hpp"
#include "search/sample_cutter.hpp"
#include "search/scoring.hpp"

namespace torshq {
namespace detail {
namespace {

struct Verdict {
  Measurement measured;                  // by the caller's metric
  std::shared_ptr<const Rubric> rubric;  // of the divergence
  double noise = 0;                      // the worst output's divergence
};

// Scores one model after another on the same data. The float model runs once, as far as its outputs can be kept.
class Referee {
 public:
  Referee(Module& model, const Dataset& data, const Metric& metric, ProgressReporter& progress)
      : model_(model), data_(data), metrics_{metric}, progress_(progress) {
    if (rule_of(metric).formula == Formula::divergence) return;
    Metric& divergence = metrics_.emplace_back(Metric::divergence());
    // One that needs targets is told which output they fit. The others still count.
    for (const MetricRule::Choice& choice : rule_of(metric).outputs) {
      if (metric.needs_float_model()) divergence = divergence.with_output(choice.output, choice.weight);
    }
  }

  Verdict verdict_on(Forward changed) {
    const InferenceScope inference;
    std::vector<Judge> judges;
    for (const Metric& metric : metrics_) judges.emplace_back(model_, data_, metric);
    std::vector<MeasurementTally> tallies(judges.size());
    Feed feed(model_, data_);
    for (std::size_t index = 0; index < data_.size(); ++index) {
      progress_.report("measuring", index, data_.size());
      const Batch batch = judges[0].batch(index);
      const Tensors exact = float_outputs(index, batch), outputs = changed(feed.batch(index, batch).inputs);
      drain();
      feed.carry(outputs);
      for (std::size_t at = 0; at < judges.size(); ++at) tallies[at].add(judges[at].reference(batch, exact), outputs);
    }
    progress_.report("measuring", data_.size(), data_.size());
    const Measurement divergence = tallies.back().measurement();
    const auto rubric = std::make_shared<Rubric>(*divergence.rubric);
    rubric->level_samples(divergence.sample_levels);
    return {tallies[0].measurement(), rubric, noise_in(divergence)};
  }

 private:
  Tensors float_outputs(std::size_t index, const Batch& batch) {
    constexpr std::size_t kMostBytes = 1 << 29;
    if (index < kept_.size()) return kept_[index];
    Tensors outputs = model_.call(batch.inputs);
    drain();
    for (const Tensor& output : outputs) bytes_ += output.defined() ? stored_bytes(output) : 0;
    if (bytes_ <= kMostBytes) kept_.push_back(outputs);
    return outputs;
  }

  // Labels flip at close calls however small the error, so they count only where there is nothing else, or where they
  // pick out a few entries, whose loss no other output need show.
  static double noise_in(const Measurement& divergence) {
    constexpr double kSparse = 0.9;
    const auto noise_of_flips = [](double flips) {
      return std::max(flips / kFlipsPerDivergence, flips * std::min(flips, 1.0));
    };
    const std::vector<ScorePart>& parts = divergence.rubric->parts;
    const auto holds_labels = [](const ScorePart& part) { return part.holds_labels(); };
    if (std::none_of(parts.begin(), parts.end(), holds_labels)) return divergence.comparison.drop;
    if (std::all_of(parts.begin(), parts.end(), holds_labels)) return noise_of_flips(divergence.comparison.drop);
    double worst = 0;
    for (const OutputScore& output : divergence.comparison.outputs) {
      for (const ScorePart& part : parts) {
        if (part.reading.name != output.output) continue;
        if (part.holds_labels() && divergence.rubric->evidence.background(part) < kSparse) continue;
        const double noise = part.holds_labels() ? noise_of_flips(output.drop) : output.drop;
        if (!(noise <= worst)) worst = noise;
      }
    }
    return worst;
  }

  Module& model_;
  Dataset data_;
  std::vector<Metric> metrics_;  // the last is the divergence
  ProgressReporter& progress_;
  std::vector<Tensors> kept_;
  std::size_t bytes_ = 0;
};

// Plain int8, then the remedies that a probe suggests, and more of them if those fall short.
Verdict choose_recipe(Module& model, const Dataset& calibration, const Dataset& scored, double aim_db, Referee& referee,
                      SearchReport& report, std::set<std::string>& layers_run, ProgressReporter& progress) {
  constexpr double kNearEnough = 1.4;  // 1.5 dB
  const InferenceScope inference;
  RemedySearch search(model, calibration, report.recipe, progress);
  const auto run = [&](const Tensors& inputs) { return search.run(inputs); };
  Verdict best = referee.verdict_on(run);
  layers_run = search.layers_run();
  report.plain_snr_db = decibels_of(best.noise);
  const double allowed = std::pow(10, -aim_db / 10);
  if (best.noise <= allowed / kSpareDivergence) return best;
  search.probe(scored, *best.rubric);
  double noise = best.noise;
  for (int checks = 0; checks < 2; ++checks) {
    // An error may be so large that the outputs overflow.
    if (!search.treat(std::isfinite(noise) ? noise : 1, allowed)) {
      if (noise > allowed * kNearEnough) continue;
      break;
    }
    const Verdict verdict = referee.verdict_on(run);
    noise = verdict.noise;
    if (noise < best.noise || std::isnan(best.noise)) {
      best = verdict;
      report.recipe = search.recipe();
      report.changes = search.changes();
    }
    if (noise <= allowed * kNearEnough) break;
  }
  return best;
}

// Beyond the sampling noise: five points of a share, or a quarter of any other score.
bool is_large_drop(const MetricRule& rule, const Comparison& change) {
  constexpr double kPoints = 0.05, kShareOfScore = 0.25, kNearlyPerfect = 1e-3;
  if (!change.interval || !(change.interval->lo > 0)) return false;
  if (rule.is_share()) return change.drop > kPoints;
  if (rule.formula == Formula::cross_entropy && change.drop < kPoints) return false;
  // A float score of about 0, as where the targets are its own outputs, gives no scale.
  const double scale = std::abs(change.baseline);
  return change.drop > kShareOfScore * scale && scale > kNearlyPerfect * change.drop;
}

// Empty unless the result is poor.
std::string doubt_of_quality(const Verdict& verdict, const AutoOptions& options) {
  const Comparison& change = verdict.measured.comparison;
  const double snr = decibels_of(verdict.noise);
  std::string faults;
  if (!(snr >= std::min(kPoorDecibels, options.aim_db))) {
    faults = text("its outputs are only ", fixed(snr, 1), " dB above their error");
  }
  if (is_large_drop(rule_of(options.metric), change)) {
    faults += text(faults.empty() ? "" : ", and ", "its ", options.metric.name(), " is ", change.score,
                   " where the float model's is ", change.baseline);
  }
  if (faults.empty()) return {};
  return text("the quantized model is poor: ", faults,
              options.recipe ? ". Give no recipe, so that the layers which are harmed get a remedy"
                             : ". Calibrate on more samples that are like those it is scored on",
              ", or give a budget, under which a search may leave more layers float");
}

}  // namespace
}  // namespace detail

void check_quantizable(Module& model, const Dataset& calibration, const Recipe& recipe) {
  constexpr std::size_t kMostKinds = 32;
  detail::require_batches("calibration", calibration);
  detail::LayerIndex index(model, recipe);
  const detail::Feed feed(model, calibration);
  // Batches of other shapes may take other branches, to weights that the first one leaves unread.
  std::set<std::string> kinds;
  for (std::size_t at = 0; at < calibration.size() && kinds.size() < kMostKinds; ++at) {
    if (!calibration.starts_afresh(at)) continue;
    const Tensors inputs = feed.batch(at).inputs;
    std::string kind;
    for (const Tensor& input : inputs) kind += input.defined() ? input.shape().str() : "";
    if (kinds.insert(kind).second) index.discover(model, inputs);
    if (index.unseen().empty()) break;
  }
  detail::add_untaken_layers(index, model);
  std::string list;
  std::size_t bytes = 0;
  for (const FloatWeight& weight : detail::float_weights_in(index)) {
    list += detail::text("\n  ", weight.name, ' ', weight.shape, ", ", detail::byte_count(weight.bytes), ": ",
                         weight.reason);
    bytes += weight.bytes;
  }
  if (bytes > 0) list = detail::text(detail::byte_count(bytes), " of weights stay float:", list);
  if (index.size() == 0) {
    detail::fail("there is nothing to quantize: the model has no float layer; if it is quantized already, start from ",
                 "the float model", bytes > 0 ? ". " + list : "");
  }
  if (bytes > 0) detail::warn(list);
}

QuantizeResult quantize_model(std::shared_ptr<Module> model, const Dataset& data, const AutoOptions& options) {
  using namespace detail;
  if (model == nullptr) fail("quantize_model: the model is null");
  if (&float_model_of(*model) != model.get())
    fail("quantize_model: there is nothing to quantize: the model is quantized already");
  if (!std::isfinite(options.aim_db)) fail("quantize_model: aim_db must be finite, but is ", options.aim_db);
  if (options.recipe && options.target && options.target != options.recipe->target)
    fail("quantize_model: the recipe is used as it is, so the target must be its own");
  require_batches("quantize_model", data);
  check_quantizable(*model, options.calibration.value_or(data), options.recipe.value_or(Recipe()));
  QuantizeResult result;
  SearchReport& report = result.report;

  Dataset calibration = options.calibration.value_or(data), scored = data;
  require_finite_inputs("the data", *model, data);
  if (options.calibration) require_finite_inputs("the calibration data", *model, calibration);
  bool is_split = false;
  if (!options.calibration && !options.recipe) {
    const InferenceScope inference;
    const auto parts = SampleCutter(*model, data).held_out();
    if (parts && (options.metric.needs_float_model() || has_labels(parts->second))) {
      std::tie(calibration, scored) = *parts;
      is_split = true;
    } else {
      report.doubts.push_back(
          text(parts ? "none of the samples to be held out has a label" : "there are too few samples to hold any out",
               ", so the model is scored on those that calibrated it, and may do worse on others"));
    }
  }
  std::optional<FineTuning> tuning = options.fine_tuning;
  if (tuning && tuning->data.empty()) tuning->data = calibration;
  if (tuning) check_fine_tuning(*tuning);

  ProgressReporter progress(options.progress, options.on_progress);
  Referee referee(*model, scored, options.metric, progress);
  const auto run = [&](const Tensors& inputs) { return result.model->call(inputs); };
  Verdict verdict;
  std::set<std::string> layers_run;
  if (options.recipe) {
    report.recipe = *options.recipe;
  } else {
    report.recipe = plain_recipe(options.target);
    verdict = choose_recipe(*model, calibration, scored, options.aim_db, referee, report, layers_run, progress);
  }
  // Fine-tuning is still to be judged on the samples that were held out.
  result.model = calibrated_model(model, report.recipe, is_split && !tuning ? data : calibration, progress);
  if (options.recipe) verdict = referee.verdict_on(run);
  if (!std::isfinite(verdict.measured.comparison.drop)) {
    fail("the ", options.metric.name(),
         " is NaN or infinite, so the model cannot be judged; see whether the float model's outputs are finite");
  }

  report.chosen = operating_point(result.model->weight_bytes(), verdict.measured.comparison);
  if (tuning) {
    Verdict tuned;
    const auto score = [&] { return (tuned = referee.verdict_on(run)).measured.comparison; };
    if (fine_tune(result, model, *tuning, calibration, options.metric, score, progress)) verdict = tuned;
  }
  const LayerIndex& index = QuantizedAccess::layers(*result.model).index;
  std::vector<std::string> unscored;
  for (const std::string& name : index.names()) {
    if (!options.recipe && layers_run.count(name) == 0) unscored.push_back(name);
  }
  if (!unscored.empty()) {
    report.doubts.push_back("no scored sample ran these layers in int8, so it may harm them: " + quoted_list(unscored));
  }
  report.original = {model_bytes(index, {Precision::float32()}), 0, verdict.measured.comparison.baseline};
  report.sensitivity.metric = options.metric.name();
  report.sensitivity.metric_is_share = rule_of(options.metric).is_share();
  report.snr_db = decibels_of(verdict.noise);
  if (is_split || options.calibration) report.held_out_samples = verdict.rubric->evidence.samples();
  for (const std::string& doubt : doubts_about(verdict.measured)) report.doubts.push_back(doubt);
  if (const std::string poor = doubt_of_quality(verdict, options); !poor.empty()) report.doubts.push_back(poor);
  warn_of(report.doubts);
  model.reset();  // so that convert() can drop float weights that nobody else owns
  if (options.convert) result.model->convert();
  return result;
}

}  // namespace torshq
