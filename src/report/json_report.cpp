// The report as JSON. What is unknown or not finite is null.
#include <cmath>

#include "quant/recipe_json.hpp"
#include "report/wording.hpp"

namespace torshq {
namespace detail {
namespace {

Json figure_json(std::optional<double> value) { return value && std::isfinite(*value) ? Json(*value) : Json(); }

Json interval_json(const std::optional<ConfidenceInterval>& interval) {
  if (!interval) return {};
  return Json::array().push(figure_json(interval->lo)).push(figure_json(interval->hi));
}

Json doubts_json(const std::vector<std::string>& doubts) {
  Json json = Json::array();
  for (const std::string& doubt : doubts) json.push(doubt);
  return json;
}

Json trial_json(const LayerSensitivity::Trial& trial) {
  Json clipping;
  if (trial.clipping) {
    clipping = Json::object();
    clipping.add("lo", figure_json(trial.clipping->lo)).add("hi", figure_json(trial.clipping->hi));
    clipping.add("share", figure_json(trial.clipping->share));
  }
  Json json = Json::object();
  json.add("name", trial.precision.name()).add("precision", json_of(trial.precision));
  json.add("score", figure_json(trial.score)).add("drop", figure_json(trial.drop));
  json.add("interval", interval_json(trial.interval)).add("divergence", figure_json(trial.divergence));
  json.add("snr_db", figure_json(trial.snr_db)).add("clipping", clipping).add("bytes", trial.bytes);
  json.add("milliseconds", figure_json(trial.milliseconds)).add("other_outputs", figure_json(trial.other_outputs));
  json.add("failure", trial.failed() ? Json(trial.failure) : Json());
  return json;
}

Json layer_sensitivity_json(const LayerSensitivity& layer) {
  Json trials = Json::array(), input = Json::object(), json = Json::object();
  for (const LayerSensitivity::Trial& trial : layer.trials) trials.push(trial_json(trial));
  input.add("first", figure_json(layer.input.first)).add("width", figure_json(layer.input.width));
  input.add("counts", Json::array_of(layer.input.counts));
  json.add("layer", layer.layer).add("float_bytes", layer.float_bytes).add("recommended", json_of(layer.recommended));
  json.add("trials", trials).add("input", input);
  if (layer.is_attention) json.add("is_attention", true);
  return json;
}

Json sensitivity_json(const SensitivityResults& results) {
  Json layers = Json::array(), json = Json::object();
  for (const LayerSensitivity& layer : results.layers) layers.push(layer_sensitivity_json(layer));
  json.add("method", method_name(results.method)).add("metric", results.metric).add("samples", results.samples);
  json.add("baseline", figure_json(results.baseline)).add("doubts", doubts_json(results.doubts)).add("layers", layers);
  return json;
}

Json point_json(const std::optional<OperatingPoint>& point) {
  if (!point) return {};
  Json json = Json::object(), outputs = Json::array();
  for (const OutputScore& output : point->outputs) {
    Json entry = Json::object();
    entry.add("output", output.output).add("metric", output.metric);
    outputs.push(entry.add("score", figure_json(output.score)).add("drop", figure_json(output.drop)));
  }
  json.add("bytes", point->bytes).add("score", figure_json(point->score)).add("drop", figure_json(point->drop));
  json.add("interval", interval_json(point->interval)).add("milliseconds", figure_json(point->milliseconds));
  json.add("outputs", outputs);
  return json;
}

Json changes_json(const std::vector<LayerChange>& changes) {
  Json json = Json::array();
  for (const LayerChange& change : changes) {
    Json entry = Json::object();
    entry.add("layer", change.layer).add("remedy", change.remedy).add("cause", change.cause);
    entry.add("snr_db_before", figure_json(change.snr_db_before));
    json.push(entry.add("snr_db_after", figure_json(change.snr_db_after)));
  }
  return json;
}

Json points_json(const std::vector<OperatingPoint>& points) {
  Json json = Json::array();
  for (const OperatingPoint& point : points) json.push(point_json(point));
  return json;
}

}  // namespace
}  // namespace detail

std::string SensitivityResults::json() const { return detail::sensitivity_json(*this).dump(2); }

std::string SearchReport::json() const {
  using detail::Json;
  using detail::point_json;
  const std::optional<std::size_t> max_bytes = budget.max_bytes();
  Json limits = Json::object(), all = Json::object();
  limits.add("max_drop", detail::figure_json(budget.max_drop()))
      .add("max_bytes", max_bytes ? Json(*max_bytes) : Json());
  limits.add("max_milliseconds", detail::figure_json(budget.max_milliseconds()));
  if (const auto bytes = budget.max_workspace_bytes()) limits.add("max_workspace_bytes", *bytes);
  all.add("budget", limits).add("recipe", detail::json_of(recipe));
  all.add("original", point_json(original)).add("chosen", point_json(chosen));
  all.add("calibrated", point_json(calibrated)).add("fine_tuned", point_json(fine_tuned));
  all.add("latency_batch", latency_batch).add("doubts", detail::doubts_json(doubts));
  all.add("changes", detail::changes_json(changes)).add("held_out_samples", held_out_samples);
  all.add("snr_db", detail::figure_json(snr_db)).add("plain_snr_db", detail::figure_json(plain_snr_db));
  all.add("frontier", detail::points_json(frontier)).add("measured", detail::points_json(measured));
  all.add("sensitivity", detail::sensitivity_json(sensitivity));
  return all.dump(2);
}

}  // namespace torshq
