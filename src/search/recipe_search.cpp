#include "search/recipe_search.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/host.hpp"
#include "codegen/c_program.hpp"
#include "quant/model_state.hpp"
#include "quant/targets/byte_flow.hpp"
#include "search/attention_trials.hpp"
#include "search/drop_model.hpp"
#include "search/knapsack.hpp"
#include "search/sample_cutter.hpp"

namespace torshq::detail {
namespace {

constexpr std::size_t kMostProbes = 12, kTimeSteps = 256;
constexpr double kWorthDynamicRanges = 0.1;  // of the model's bytes

std::vector<Precision> search_candidates(const SearchOptions& options) {
  if (!options.candidates.empty()) return options.candidates;
  std::vector<Precision> candidates;
  for (const int bits : {8, 6, 5, 4, 3}) candidates.push_back({Scheme::per_channel_symmetric(bits)});
  candidates.push_back({Scheme::ternary()});
  candidates.push_back({Scheme::binary()});
  if (target_of(options.recipe) != Target::torshq) return candidates;
  // The formats with f16 scales take more bytes than these for the same error, and have slower kernels.
  for (const Scheme& scheme : {Scheme::nested_groups(4), Scheme::nested_groups(3), Scheme::offset_groups(2)})
    candidates.push_back({scheme});
  return candidates;
}

// What calibrates the trials, and what scores them. Repairs fit their data, and would look too good on it. So do
// ranges, which never clip it; one clipped sample in a hundred is much to a mean error, and little to a share.
std::pair<Dataset, Dataset> checked_search_parts(Module& model, const Dataset& data, const SearchOptions& options,
                                                 bool ranges_matter) {
  require_batches("search", data);
  if (options.attention) require_target_with_attention("search", options.recipe);
  if (!(options.confidence >= 0.5 && options.confidence < 1)) {
    fail("search: the confidence must be from 0.5 up to, but not, 1; it is ", options.confidence);
  }
  require_finite_inputs("the data", model, data);
  if (options.calibration) require_finite_inputs("the calibration data", model, *options.calibration);
  if (options.calibration) return {*options.calibration, data};
  bool fitted = options.recipe.repairs.any();
  for (const auto& entry : options.recipe.layer_repairs) fitted = fitted || entry.second.any();
  if (!fitted && !ranges_matter) return {data, data};
  std::pair<Dataset, Dataset> parts = (data.carries_state() ? data : data.shuffled(0)).split(1.0 / 3);
  if (!parts.first.empty() && (has_labels(parts.second) || !has_labels(parts.first))) return parts;
  if (fitted) warn("search: the data cannot be split, so repairs are scored on the data that they were fitted to");
  return {data, data};
}

Tensors latency_inputs_of(const Module& model, const Dataset& data, const SearchOptions& options) {
  if (options.latency_inputs.empty()) return Feed(model, data).batch(0).inputs;
  return Batch{options.latency_inputs, {}}.to(model.device()).inputs;
}

bool takes_dynamic_range(const Layer& layer) {
  return layer.geometry.kind != LayerKind::embedding && !layer.slides_over_volume();
}

DropEvidence evidence_of(const Trial& trial) {
  return {trial.drop, standard_error(trial.drop, trial.interval), trial.divergence.value_or(0)};
}

DropModel drop_model_of(const SensitivityResults& results) {
  std::vector<DropEvidence> evidence;
  for (const LayerSensitivity& layer : results.layers) {
    for (const Trial& trial : layer.trials) {
      if (!trial.failed()) evidence.push_back(evidence_of(trial));
    }
  }
  return DropModel(evidence);
}

class RecipeSearch {
 public:
  RecipeSearch(const std::shared_ptr<Module>& model, const Dataset& data, const Metric& metric, const Budget& budget,
               const SearchOptions& options, std::set<std::string> dynamic_layers = {})
      : model_(model),
        data_(data),
        metric_(metric),
        budget_(budget),
        options_(options),
        parts_(checked_search_parts(*model, data, options, budget.max_drop() && !rule_of(metric).is_share())),
        latency_inputs_(latency_inputs_of(*model, data, options)),
        progress_(options.progress, options.on_progress),
        trials_(*model, parts_.first, options.recipe, search_candidates(options), progress_, std::move(dynamic_layers)),
        attention_(*model, trials_.index(), options.recipe, options.attention) {}

  // Without `whole_report` it has only the chosen point and the doubts.
  QuantizeResult result(bool whole_report) {
    const Outcome outcome = search();
    QuantizeResult found{outcome.model, {}};
    found.report.chosen = outcome.point;
    if (whole_report) found.report = report_of(outcome);
    found.report.doubts = doubts_about(outcome.measurement, budget_.max_drop(), options_.confidence);
    if (trials_.index().size() > 0 && leaves_layers_float(outcome.choice)) {
      found.report.doubts.emplace(found.report.doubts.begin(),
                                  "every layer stays float, so the model is not quantized and no smaller; loosen the "
                                  "budget, give more samples, or look for outliers in the data");
    }
    return found;
  }

  // The layers that the result leaves float and that could take a dynamic range, if they are worth another search.
  std::set<std::string> layers_to_retry(const QuantizeResult& found) const {
    std::set<std::string> names;
    double bytes = 0;
    for (std::size_t number = 0; number < trials_.index().size(); ++number) {
      const Layer& layer = trials_.index()[number];
      if (is_pinned(number) || !found.model->recipe().precision_of(layer.name).is_float()) continue;
      if (!takes_dynamic_range(layer)) continue;
      names.insert(layer.name);
      bytes += static_cast<double>(float_weight_bytes(layer));
    }
    if (bytes < kWorthDynamicRanges * static_cast<double>(found.report.chosen.bytes)) names.clear();
    return names;
  }

 private:
  struct Option {
    Precision precision;
    double cost = 0, milliseconds = 0;
    std::size_t bytes = 0;
    bool barred = false;  // for the workspace that it needs
  };
  // Layers that take one precision together, or a product of attention.
  struct Group {
    std::vector<std::size_t> layers;
    std::vector<Option> options = {};
    std::string product = {};
  };
  using Choice = std::vector<std::size_t>;  // an option for each group
  struct Outcome {
    Choice choice;
    std::shared_ptr<QuantizedModel> model;
    Measurement measurement;
    OperatingPoint point;
  };

  Outcome search() {
    trials_.measure(parts_.second, metric_);
    const double flip = std::max(trials_.flip(), attention_.measure(parts_.second, metric_, progress_));
    drops_ = drop_model_of(trials_.results());
    const std::vector<double> float_times =
        budget_.max_milliseconds() ? trials_.time_layers(latency_inputs_) : std::vector<double>(trials_.index().size());
    group_layers();
    for (Group& group : menu_) list_options(group, float_times);
    add_attention_groups();
    count_bytes();
    Outcome outcome = choose_in_workspace();
    progress_.report("searching", kMostProbes, kMostProbes);
    outcome.measurement.flip =
        std::max(outcome.measurement.flip, flip * static_cast<double>(trials_.results().samples) /
                                               static_cast<double>(outcome.measurement.rubric->evidence.samples()));
    return outcome;
  }

  const std::string& name_of(std::size_t layer) const { return trials_.index()[layer].name; }
  bool is_pinned(std::size_t layer) const { return gives_precision(options_.recipe, name_of(layer)); }
  bool bytes_matter() const { return budget_.max_drop() || budget_.max_bytes() || !budget_.max_milliseconds(); }

  // Layers that can share their codes go together: two sets of codes are larger than the wider one alone.
  void group_layers() {
    Recipe uniform = options_.recipe;
    uniform.others = {};
    uniform.layers.clear();
    std::vector<std::size_t> group_of;
    for (std::size_t layer = 0; layer < trials_.index().size(); ++layer) {
      const std::size_t twin = weight_twin(trials_.index(), uniform, layer);
      const bool joins = twin != layer && bytes_matter() && !is_pinned(layer) && !is_pinned(twin);
      group_of.push_back(joins ? group_of[twin] : menu_.size());
      if (!joins) menu_.emplace_back();
      menu_[group_of[layer]].layers.push_back(layer);
    }
  }

  void list_options(Group& group, const std::vector<double>& float_times) {
    const std::size_t first = group.layers[0];
    const std::vector<Trial>& trials = trials_.results().layers[first].trials;
    if (!is_pinned(first)) {
      Option& unchanged = group.options.emplace_back(Option{Precision::float32()});
      for (const std::size_t layer : group.layers) {
        unchanged.milliseconds += float_times[layer];
        unchanged.bytes += trials_.results().layers[layer].float_bytes;
      }
    } else if (trials[0].failed()) {
      fail("search: the layer \"", name_of(first), "\" cannot run as the recipe says: ", trials[0].failure);
    }
    for (std::size_t place = 0; place < trials.size(); ++place) {
      const Trial trial = trials_.together(group.layers, place, parts_.second, metric_);
      if (trial.failed()) continue;
      group.options.push_back({trial.precision, cost_of(trial), trial.milliseconds.value_or(0), trial.bytes});
    }
  }

  void add_attention_groups() {
    const std::vector<double> float_times = budget_.max_milliseconds() ? attention_.time_products(latency_inputs_)
                                                                       : std::vector<double>(attention_.rows.size());
    for (std::size_t row = 0; row < attention_.rows.size(); ++row) {
      Group& group = menu_.emplace_back(Group{{}, {}, attention_.rows[row].layer});
      const Trial& trial = attention_.rows[row].trials[0];
      if (!gives_attention(options_.recipe, group.product)) {
        group.options.push_back({Precision::float32(), 0, float_times[row]});
      } else if (trial.failed()) {
        fail("search: the attention product \"", group.product, "\" cannot run as the recipe says: ", trial.failure);
      }
      if (!trial.failed()) group.options.push_back({trial.precision, cost_of(trial), trial.milliseconds.value_or(0)});
    }
  }

  // Attention has no bytes to save, so it takes what the layers leave of the drop, its most harmless products first.
  Outcome with_attention(Outcome outcome) {
    const std::optional<double> max_drop = budget_.max_drop();
    std::vector<std::pair<double, std::size_t>> waiting;
    for (std::size_t group = 0; max_drop && !budget_.max_workspace_bytes() && group < menu_.size(); ++group) {
      if (!menu_[group].product.empty() && menu_[group].options.size() > 1 && outcome.choice[group] == 0)
        waiting.emplace_back(menu_[group].options[1].cost, group);
    }
    std::sort(waiting.begin(), waiting.end());
    const auto with_first = [&](std::size_t count) {
      Choice choice = outcome.choice;
      for (std::size_t place = 0; place < count; ++place) choice[waiting[place].second] = 1;
      return choice;
    };
    const auto breaks_budget = [&](std::size_t count) { return !(probe(with_first(count)) <= max_drop); };
    std::size_t count = waiting.size();
    if (count > 0 && breaks_budget(count)) count = first_point(1, count, breaks_budget) - 1;
    for (; count > 0; count /= 2) {
      Outcome more = build(with_first(count));
      if (assured_drop(more.choice, more.measurement) <= max_drop) return more;
    }
    return outcome;
  }

  // An output that the metric cannot judge spends the whole budget when it reaches its own limit.
  double as_drop(double other_outputs) const {
    const double budget = budget_.max_drop().value_or(SensitivityOptions().max_drop);
    return std::max(budget, std::numeric_limits<double>::min() / kOtherOutputsLimit) *
           (other_outputs / kOtherOutputsLimit);
  }

  double cost_of(const Trial& trial) const {
    double cost = drops_.cost(evidence_of(trial));
    // Where only labels come out, the layer's own error is all that tells apart the trials in which nothing flipped.
    if (trial.divergence == 0 && trial.snr_db) cost += trials_.flip() * std::pow(10.0, -*trial.snr_db / 20);
    return std::max(cost, as_drop(trial.other_outputs));
  }

  bool is_float_in_first(std::size_t groups, const Choice& choice) const {
    for (std::size_t group = 0; group < groups; ++group) {
      if (!option_in(choice, group).precision.is_float()) return false;
    }
    return true;
  }
  bool is_float(const Choice& choice) const { return is_float_in_first(menu_.size(), choice); }
  bool leaves_layers_float(const Choice& choice) const {
    return is_float_in_first(menu_.size() - attention_.rows.size(), choice);
  }

  // A weight that other layers or ops read may stay although its layer is quantized. So an option's bytes are what it
  // adds to the whole model, beside the other groups' smallest.
  void count_bytes() {
    const Recipe others = recipe_of(least(&Option::bytes));
    for (Group& group : menu_) {
      Recipe recipe = others;
      std::size_t smallest = std::numeric_limits<std::size_t>::max();
      for (Option& option : group.options) {
        for (const std::size_t layer : group.layers) recipe.layers[name_of(layer)] = option.precision;
        smallest = std::min(smallest, option.bytes = model_bytes(trials_.index(), recipe));
      }
      for (Option& option : group.options) option.bytes -= smallest;
    }
  }

  template <class Number>
  Choice least(Number Option::*field) const {
    Choice choice;
    for (const Group& group : menu_) {
      const std::vector<Option>& options = group.options;
      const auto best = std::min_element(options.begin(), options.end(), [&](const Option& a, const Option& b) {
        return std::pair(a.barred, a.*field) < std::pair(b.barred, b.*field);
      });
      choice.push_back(static_cast<std::size_t>(best - options.begin()));
    }
    return choice;
  }

  Recipe recipe_of(const Choice& choice) const {
    Recipe recipe = options_.recipe;
    recipe.others = Precision::float32();  // a layer that the data never reached has not been tried
    for (std::size_t group = 0; group < menu_.size(); ++group) {
      // With no choice it is pinned, or float like the others. Calibration may never meet it, and then refuses its
      // name.
      if (menu_[group].options.size() == 1) continue;
      const Precision& precision = option_in(choice, group).precision;
      for (const std::size_t layer : menu_[group].layers) recipe.layers[name_of(layer)] = precision;
      if (!menu_[group].product.empty() && !precision.is_float()) recipe.attention[menu_[group].product] = precision;
    }
    return recipe;
  }

  const Option& option_in(const Choice& choice, std::size_t group) const { return menu_[group].options[choice[group]]; }
  std::size_t bytes_of(const Choice& choice) const { return model_bytes(trials_.index(), recipe_of(choice)); }

  double layer_time_of(const Choice& choice) const {
    double total = 0;
    for (std::size_t group = 0; group < menu_.size(); ++group) total += option_in(choice, group).milliseconds;
    return total;
  }

  // Of the recipes whose layers take at most `slack` milliseconds more than the fastest's.
  KnapsackFrontier frontier(std::optional<double> slack = {}) const {
    const Choice fastest = least(&Option::milliseconds);
    std::vector<std::vector<KnapsackItem>> groups(menu_.size());
    for (std::size_t group = 0; group < menu_.size(); ++group) {
      for (const Option& option : menu_[group].options) {
        const double extra = option.milliseconds - option_in(fastest, group).milliseconds;
        double steps = 0;
        if (slack && extra > 0) steps = extra > *slack ? kTimeSteps + 1 : std::round(extra / *slack * kTimeSteps);
        if (option.barred) steps = kTimeSteps + 1;
        groups[group].push_back(
            {bytes_matter() || !slack ? option.bytes : 0, option.cost, static_cast<std::size_t>(steps)});
      }
    }
    return {groups, slack ? kTimeSteps : 0};
  }

  // What the drop stays below on other data, as surely as asked. The measurement itself must be within the limit too.
  double assured_drop(const Choice& choice, const Measurement& measured) const {
    if (!measured.is_finite()) return std::numeric_limits<double>::infinity();
    if (is_float(choice)) return 0;
    const Comparison& change = measured.comparison;
    DropBelief belief = drops_.belief({change.drop, standard_error(change.drop, change.interval), measured.divergence});
    const double others = budget_.max_drop() ? as_drop(measured.other_outputs) : 0;
    // The normal bound is too low for what is skewed and scarce: large errors, and flips up to the limit.
    constexpr double kSkewOfErrors = 4, kSkewOfFlips = 0.8;
    double widening = kSkewOfErrors / std::sqrt(static_cast<double>(measured.rubric->evidence.samples()));
    if (measured.flip > 0)
      widening = kSkewOfFlips / std::sqrt(std::max(1.0, budget_.max_drop().value_or(0) / measured.flip));
    // The trials flip the same close calls, so their prior shares the data's luck, and cannot undo a count's own
    // noise.
    belief.deviation =
        (1 + widening) * std::max(belief.deviation, std::sqrt(std::max(0.0, belief.mean) * measured.flip));
    return std::max({change.drop, belief.bound(options_.confidence), others});
  }

  void note(const OperatingPoint& point) {
    measured_.push_back(point);
    progress_.report("searching", std::min(measured_.size(), kMostProbes - 1), kMostProbes);
  }

  std::shared_ptr<QuantizedModel> calibrated_on(const Dataset& data, const Recipe& recipe) const {
    std::shared_ptr<QuantizedModel> quantized;
    trials_.with_model_as_given([&] {
      quantized = std::make_shared<QuantizedModel>(model_, recipe);
      // The candidates are only suggestions, and the result's layers() say what became of them.
      QuantizedAccess::layers(*quantized).has_warned_of_target = true;
      quantized->calibrate(data);
    });
    quantized->eval();
    return quantized;
  }

  Measurement measure(QuantizedModel& quantized, const Dataset& data) const {
    std::optional<Measurement> measured;
    trials_.with_model_as_given([&] {
      measured = measure_against(
          *model_, [&](const Tensors& inputs) { return quantized.call(inputs); }, data, metric_);
    });
    return *measured;
  }

  // On the part of the data that did not calibrate it. Equalization changes the float weights and all that was
  // gathered from them, by which layers are quantized, so then the trials' statistics cannot serve. Which norms
  // are folded follows from that too.
  double probe(const Choice& choice) {
    const Recipe recipe = recipe_of(choice);
    const bool may_fold = passes_bytes(recipe) && !model_->buffers().empty();
    const Measurement measured = asks_for(recipe, &Repairs::equalization) || may_fold
                                     ? measure(*calibrated_on(parts_.first, recipe), parts_.second)
                                     : trials_.measure_under(recipe, parts_.second, metric_);
    note(operating_point(bytes_of(choice), measured.comparison));
    return assured_drop(choice, measured);
  }

  // As the user will: a QuantizedModel, calibrated, on all of the data.
  Outcome build(const Choice& choice) {
    const auto quantized = calibrated_on(options_.calibration.value_or(data_), recipe_of(choice));
    const Measurement measured = measure(*quantized, data_);
    OperatingPoint point = operating_point(quantized->weight_bytes(), measured.comparison);
    if (budget_.max_milliseconds()) point.milliseconds = measure_latency(*quantized, latency_inputs_);
    note(point);
    return {choice, quantized, measured, point};
  }

  [[noreturn]] void give_up(const Outcome& nearest) const {
    const OperatingPoint& point = nearest.point;
    const double assured = assured_drop(nearest.choice, nearest.measurement);
    std::string doubts;
    for (const std::string& doubt : doubts_about(nearest.measurement, budget_.max_drop(), options_.confidence)) {
      doubts += "; " + doubt;
    }
    const bool only_unsure =
        doubts.empty() && budget_.max_drop() && point.drop <= *budget_.max_drop() && assured > *budget_.max_drop();
    fail("search: no recipe meets the budget (", budget_.str(), "); the nearest reached has ", point.bytes, " bytes",
         point.milliseconds ? text(", takes ", *point.milliseconds, " ms") : "", " and a drop in ", metric_.name(),
         " of ", point.drop,
         only_unsure ? text(", which may be ", assured, " on other data: more data would narrow that") : "", doubts);
  }

  // The first point in [first, end) for which `holds`, which is false and then true; or `end`.
  static std::size_t first_point(std::size_t first, std::size_t end, FunctionRef<bool(std::size_t)> holds) {
    while (first < end) {
      const std::size_t middle = first + (end - first) / 2;
      if (holds(middle)) {
        end = middle;
      } else {
        first = middle + 1;
      }
    }
    return first;
  }

  // The first point after `point` with at most this share of its cost; or `last`.
  static std::size_t first_cheaper(const KnapsackFrontier& points, std::size_t point, std::size_t last, double share) {
    const double cost = share * points.total(point).cost;
    return first_point(point + 1, last, [&](std::size_t later) { return points.total(later).cost <= cost; });
  }

  // The most accurate point before `last` that leaves no layer float by choice; or `last`.
  std::size_t best_quantized_throughout(const KnapsackFrontier& points, std::size_t last) const {
    for (std::size_t point = last; point-- > 0;) {
      const Choice choice = points.choice(point);
      bool throughout = true;
      for (std::size_t group = 0; group < menu_.size(); ++group) {
        throughout = throughout && (menu_[group].options.size() == 1 || menu_[group].layers.empty() ||
                                    !option_in(choice, group).precision.is_float());
      }
      if (throughout) return point;
    }
    return last;
  }

  // Layers interact, so the costs only say where to look: each measurement corrects their scale for the next guess,
  // and halving takes over if that is slow to close in. `last` is taken to pass.
  std::size_t smallest_within_drop(const KnapsackFrontier& points, std::size_t last, double max_drop) {
    constexpr std::size_t kGuesses = 4;
    constexpr double kWorthAProbe = 0.005;  // of the model's bytes
    constexpr double kDistinctCost = 0.9;   // measuring the likes of a recipe that failed would only wait for luck
    std::size_t first = 0;
    double drop_per_cost = 1;
    // Equalization needs both neighbours quantized, so no trial shows what it gains, and a larger recipe may be
    // worse.
    const bool equalizes = asks_for(options_.recipe, &Repairs::equalization);
    if (const std::size_t point = equalizes ? best_quantized_throughout(points, last) : last; point != last) {
      const double drop = probe(points.choice(point));
      if (drop <= max_drop) last = point;
      if (drop > 0 && drop <= max_drop && points.total(point).cost > 0) drop_per_cost = drop / points.total(point).cost;
    }
    for (std::size_t probes = 0; first < last && probes < kMostProbes; ++probes) {
      const auto bytes = static_cast<double>(bytes_of(points.choice(last)));
      if (static_cast<double>(points.total(last).bytes - points.total(first).bytes) < kWorthAProbe * bytes) break;
      const auto looks_fine = [&](std::size_t point) { return points.total(point).cost * drop_per_cost <= max_drop; };
      const std::size_t point =
          probes < kGuesses ? first_point(first, last - 1, looks_fine) : first + (last - first) / 2;
      const double drop = probe(points.choice(point));
      if (drop <= max_drop) {
        last = point;
      } else {
        first = first_cheaper(points, point, last, kDistinctCost);
      }
      if (drop > 0 && points.total(point).cost > 0) drop_per_cost = drop / points.total(point).cost;
    }
    return last;
  }

  Outcome choose(const KnapsackFrontier& points) {
    constexpr double kRepairStep = 0.7;  // of the cost
    const std::size_t max_bytes = budget_.max_bytes().value_or(std::numeric_limits<std::size_t>::max());
    const std::size_t end =
        first_point(0, points.size(), [&](std::size_t point) { return bytes_of(points.choice(point)) > max_bytes; });
    if (end == 0) give_up(build(points.choice(0)));
    const std::size_t last = end - 1;
    const double max_drop = budget_.max_drop().value_or(std::numeric_limits<double>::max());
    std::size_t point = budget_.max_drop() ? smallest_within_drop(points, last, max_drop) : last;
    for (;;) {
      Outcome outcome = build(points.choice(point));
      if (assured_drop(outcome.choice, outcome.measurement) <= max_drop && outcome.point.bytes <= max_bytes)
        return outcome;
      if (point == last) give_up(outcome);
      point = first_cheaper(points, point, last, kRepairStep);
    }
  }

  // What a forward takes beside its layers' own times. Fusion makes that depend on the recipe.
  double time_outside_layers(const Choice& choice) {
    constexpr double kMilliseconds = 20;
    const Recipe recipe = recipe_of(choice);
    const std::vector<FormPointer> forms = trials_.forms_under(recipe);
    const auto forward = [&] { return trials_.run(forms, recipe, latency_inputs_); };
    return median_milliseconds(forward, model_->device(), kMilliseconds) - layer_time_of(choice);
  }

  // It starts from a hopeful limit on the layers' times, and lowers it by what each result takes too long.
  Outcome choose_in_time(double max_milliseconds) {
    constexpr int kAttempts = 6;
    const Choice fastest = least(&Option::milliseconds);
    const double outside = std::min(time_outside_layers(fastest), time_outside_layers(least(&Option::cost)));
    double slack = max_milliseconds - outside - layer_time_of(fastest);
    for (int attempt = 1;; ++attempt) {
      if (slack < 0 || attempt == kAttempts) slack = 0;
      Outcome outcome = choose(frontier(slack));
      const double excess = outcome.point.milliseconds.value_or(0) - max_milliseconds;
      if (excess <= 0) return outcome;
      if (slack == 0) give_up(outcome);
      slack = 0.95 * (layer_time_of(outcome.choice) - layer_time_of(fastest) - excess);
    }
  }

  std::size_t workspace_of(Forward forward) const {
    Tensors inputs = options_.workspace_inputs;
    if (inputs.empty()) {
      const SampleCutter cutter(*model_, data_);
      const Batch first = Feed(*model_, data_).batch(0);
      inputs = (cutter.can_cut() ? cutter.cut(first, 0, 1) : first).inputs;
    }
    return c::Source("max_workspace_bytes", *model_, forward, inputs, declared_state(*model_)).workspace_bytes();
  }

  std::size_t workspace_of(const Choice& choice) {
    const Recipe recipe = recipe_of(choice);
    const std::vector<FormPointer> forms = trials_.forms_under(recipe);
    return workspace_of([&](const Tensors& inputs) { return trials_.run(forms, recipe, inputs); });
  }

  // Inputs that are codes take less memory than floats, and 8-bit weights need no widening.
  Choice leanest() const {
    const auto leanness = [](const Option& option) {
      const Precision& precision = option.precision;
      const int bits = precision.weights.is_float() ? 0 : precision.weights.bits();
      return std::tuple(bits > 0 && !precision.activations.is_float(), !precision.dynamic, bits);
    };
    Choice choice;
    for (const Group& group : menu_) {
      const auto best = std::max_element(group.options.begin(), group.options.end(),
                                         [&](const Option& a, const Option& b) { return leanness(a) < leanness(b); });
      choice.push_back(group.product.empty() ? static_cast<std::size_t>(best - group.options.begin()) : 0);
    }
    return choice;
  }

  // The workspace is a peak, not a sum. So a result that needs too much is reached from the leanest recipe one group
  // at a time, each option that breaks the limit is barred, and the search chooses again.
  Outcome choose_in_workspace() {
    for (;;) {
      Outcome outcome =
          budget_.max_milliseconds() ? choose_in_time(*budget_.max_milliseconds()) : with_attention(choose(frontier()));
      if (!budget_.max_workspace_bytes()) return outcome;
      const std::size_t limit = *budget_.max_workspace_bytes();
      const std::size_t needed = workspace_of([&](const Tensors& inputs) { return outcome.model->call(inputs); });
      if (needed <= limit) return outcome;
      Choice fitting = leanest();
      const std::size_t least_needed = workspace_of(fitting);
      bool barred = false;
      for (std::size_t group = 0; least_needed <= limit && group < menu_.size(); ++group) {
        const std::size_t lean = std::exchange(fitting[group], outcome.choice[group]);
        if (lean == fitting[group] || workspace_of(fitting) <= limit) continue;
        barred = menu_[group].options[std::exchange(fitting[group], lean)].barred = true;
      }
      if (!barred) {
        fail("search: no recipe meets the budget (", budget_.str(), "); the nearest reached needs a workspace of ",
             least_needed > limit ? std::min(least_needed, needed) : needed, " bytes");
      }
    }
  }

  // No more points than a chart can show.
  std::vector<OperatingPoint> predicted_points() const {
    constexpr double kGrowth = 1.01;
    const KnapsackFrontier points = frontier();
    std::vector<OperatingPoint> predicted;
    const auto smallest = static_cast<double>(bytes_of(points.choice(0)));
    double next = 0;
    for (std::size_t point = 0; point < points.size(); ++point) {
      const double bytes = smallest + static_cast<double>(points.total(point).bytes);
      if (bytes < next && point + 1 < points.size()) continue;
      predicted.push_back({bytes_of(points.choice(point)), points.total(point).cost});
      next = bytes * kGrowth;
    }
    return predicted;
  }

  SearchReport report_of(const Outcome& outcome) const {
    SearchReport report;
    report.budget = budget_;
    report.sensitivity = trials_.results();
    report.sensitivity.layers.insert(report.sensitivity.layers.end(), attention_.rows.begin(), attention_.rows.end());
    recommend_precisions(report.sensitivity, std::numeric_limits<std::size_t>::max(),
                         budget_.max_drop().value_or(SensitivityOptions().max_drop));
    report.recipe = recipe_of(outcome.choice);
    report.original = {model_bytes(trials_.index(), {Precision::float32()}), 0,
                       outcome.measurement.comparison.baseline};
    report.original.milliseconds = measure_latency(*model_, latency_inputs_);
    report.chosen = outcome.point;
    if (!report.chosen.milliseconds) report.chosen.milliseconds = measure_latency(*outcome.model, latency_inputs_);
    report.frontier = predicted_points();
    report.measured = measured_;
    report.latency_batch = Feed(*model_, data_).samples({latency_inputs_, {}});
    report.sensitivity.doubts.clear();
    return report;
  }

  std::shared_ptr<Module> model_;
  const Dataset& data_;
  const Metric& metric_;
  const Budget& budget_;
  const SearchOptions& options_;
  std::pair<Dataset, Dataset> parts_;
  Tensors latency_inputs_;
  ProgressReporter progress_;
  TrialSet trials_;
  AttentionTrials attention_;
  DropModel drops_{std::vector<DropEvidence>()};
  std::vector<Group> menu_;
  std::vector<OperatingPoint> measured_;
};

// A static range that one outlier or the loudest samples stretch harms a layer at any width of weights. The trials
// need not even show it, as they calibrate on a part of the data. So it is the result that tells which layers to try
// again.
QuantizeResult search_with_fallback(const std::shared_ptr<Module>& model, const Dataset& data, const Metric& metric,
                                    const Budget& budget, const SearchOptions& options, bool falls_back,
                                    bool whole_report) {
  const InferenceScope inference;
  std::optional<RecipeSearch> search(std::in_place, model, data, metric, budget, options);
  QuantizeResult best = search->result(whole_report);
  std::set<std::string> layers = search->layers_to_retry(best);
  search.reset();
  const std::optional<double> max_drop = budget.max_drop();
  if ((falls_back || options.candidates.empty()) && max_drop && !budget.max_milliseconds() &&
      !budget.max_workspace_bytes() && !layers.empty()) {
    const Budget drop_alone = Budget().max_drop(*max_drop);  // a smaller model is within max_bytes too
    QuantizeResult other =
        RecipeSearch(model, data, metric, drop_alone, options, std::move(layers)).result(whole_report);
    if (static_cast<double>(other.report.chosen.bytes) <
        (1 - kWorthDynamicRanges) * static_cast<double>(best.report.chosen.bytes)) {
      other.report.budget = budget;
      other.report.sensitivity = std::move(best.report.sensitivity);  // of the candidates as they were given
      best = std::move(other);
    }
  }
  warn_of(best.report.doubts);
  return best;
}

}  // namespace

Recipe find_recipe(const std::shared_ptr<Module>& model, const Dataset& data, const Metric& metric,
                   const Budget& budget, const SearchOptions& options) {
  return search_with_fallback(model, data, metric, budget, options, false, false).model->recipe();
}

QuantizeResult find_model(const std::shared_ptr<Module>& model, const Dataset& data, const Metric& metric,
                          const Budget& budget, const QuantizeOptions& options) {
  return search_with_fallback(model, data, metric, budget, options, options.dynamic_fallback, true);
}

bool keeps_fine_tuning(const SearchReport& report) {
  if (!report.calibrated || !report.fine_tuned) return false;
  // Training follows the first output, and may harm one that the metric does not judge.
  const std::vector<OutputScore>&before = report.calibrated->outputs, &after = report.fine_tuned->outputs;
  for (std::size_t output = 0; output < std::min(before.size(), after.size()); ++output) {
    const bool is_judged = after[output].metric == after[0].metric;
    if (!is_judged && !(after[output].drop <= std::max(before[output].drop, kOtherOutputsLimit))) return false;
  }
  return report.fine_tuned->drop <= report.calibrated->drop &&
         report.fine_tuned->bytes <= report.budget.max_bytes().value_or(report.fine_tuned->bytes);
}

OperatingPoint operating_point(std::size_t bytes, const Comparison& comparison) {
  return {bytes, comparison.drop, comparison.score, comparison.interval, {}, comparison.outputs};
}

}  // namespace torshq::detail
