#include "train/checkpoint.hpp"

#include <cmath>

#include "base/bytes.hpp"
#include "base/random.hpp"
#include "io/json.hpp"
#include "io/tensor_files.hpp"
#include "runtime/state_loader.hpp"
#include "train/optimizer_access.hpp"
#include "train/ranks.hpp"

namespace torshq {
namespace detail {
namespace {

constexpr const char* kCheckpointKey = "torshq.checkpoint";
constexpr std::int64_t kCheckpointVersion = 1;

Json fit_position_json(const FitPosition& position) {
  Json epochs = Json::array();
  for (const EpochReport& report : position.epochs) {
    Json entry = Json::object().set("loss", report.loss);
    if (report.validation_loss) entry.set("validation_loss", *report.validation_loss);
    epochs.push(entry);
  }
  return Json::object()
      .set("batches_per_epoch", position.batches_per_epoch)
      .set("epochs", epochs)
      .set("batches", position.this_epoch.batches)
      .set("samples", position.this_epoch.samples)
      .set("settled_loss", position.this_epoch.settled)
      .set("recent_loss", position.this_epoch.recent);
}

FitPosition parsed_fit_position(const Json* json, std::int64_t batches_per_epoch) {
  if (json == nullptr) fail_on_input("it was not written by fit(), so there is no step to resume from");
  FitPosition position{json->at("batches_per_epoch").as_int64("batches_per_epoch")};
  if (position.batches_per_epoch != batches_per_epoch) {
    fail_on_input("its epochs have ", position.batches_per_epoch, " batches, but this dataset has ", batches_per_epoch);
  }
  for (const Json& entry : json->at("epochs").as_array("epochs")) {
    EpochReport report{static_cast<std::int64_t>(position.epochs.size()), entry.at("loss").as_double("loss"), {}};
    if (const Json* loss = entry.find("validation_loss")) report.validation_loss = loss->as_double("validation_loss");
    position.epochs.push_back(report);
  }
  LossTotals& totals = position.this_epoch;
  totals = {json->at("settled_loss").as_double("settled_loss"), json->at("recent_loss").as_float("recent_loss"),
            json->at("batches").as_int64("batches"), json->at("samples").as_int64("samples")};
  if (totals.batches < 0 || totals.batches >= batches_per_epoch || totals.samples < 0 ||
      totals.samples > INT64_MAX / 2) {
    fail_on_input("it stands at batch ", totals.batches, " and sample ", totals.samples, ", which no epoch has");
  }
  return position;
}

Tensors extract_carried_state(TensorMap& tensors, Device device) {
  constexpr std::size_t kMostOutputs = 1 << 16;
  const auto has_more = [&] { return tensors.lower_bound("carried.") != tensors.lower_bound("carried/"); };
  Tensors carried;
  while (has_more() && carried.size() < kMostOutputs) {
    const auto entry = tensors.extract(text("carried.", carried.size()));
    carried.push_back(entry ? settled(entry.mapped(), entry.mapped().dtype(), device) : Tensor());
  }
  return carried;
}

Json checkpoint_header(const TensorFile& file, const std::string& path) {
  const auto found = file.metadata.find(kCheckpointKey);
  if (found == file.metadata.end()) fail(path, ": it is not a checkpoint; for weights alone, use load_state()");
  return Json::parse(found->second, path);
}

void require_readable_checkpoint(const Json& header, const Optimizer& optimizer) {
  const std::int64_t version = header.at("version").as_int64("version");
  if (version < 1 || version > kCheckpointVersion) {
    fail_on_input("it has checkpoint format version ", version, ", but this torshq reads up to version ",
                  kCheckpointVersion);
  }
  const std::string& saved_by = header.at("optimizer").as_string("optimizer");
  if (saved_by != OptimizerAccess::name(optimizer)) {
    fail_on_input("it holds the state of ", excerpt(saved_by), ", but the optimizer is ",
                  OptimizerAccess::name(optimizer));
  }
}

TensorFile checkpoint_file(const Module& model, const Optimizer& optimizer, const FitPosition* position) {
  TensorFile file;
  for (const auto& [name, tensor] : model.state()) file.tensors["model." + name] = tensor;
  for (const auto& [name, tensor] : optimizer.state()) file.tensors["optimizer." + name] = tensor;
  Json header = Json::object()
                    .set("version", kCheckpointVersion)
                    .set("optimizer", OptimizerAccess::name(optimizer))
                    .set("learning_rate", optimizer.learning_rate())
                    .set("random_seed", random_state().seed)
                    .set("random_draws", random_state().draws);
  if (position != nullptr) {
    header.set("fit", fit_position_json(*position));
    for (std::size_t output = 0; output < position->carried.size(); ++output) {
      if (position->carried[output].defined()) file.tensors[text("carried.", output)] = position->carried[output];
    }
  }
  file.metadata[kCheckpointKey] = header.dump();
  return file;
}

void restore_checkpoint(TensorFile file, const std::string& path, Module& model, Optimizer& optimizer,
                        FitPosition* position) {
  const Json header = checkpoint_header(file, path);
  const ErrorSubject subject(path);
  require_readable_checkpoint(header, optimizer);
  const float rate = header.at("learning_rate").as_float("learning_rate");
  if (!(rate >= 0) || std::isinf(rate)) fail_on_input("its learning rate is ", rate);
  const RandomState random{header.at("random_seed").as_uint64("random_seed"),
                           header.at("random_draws").as_uint64("random_draws")};
  FitPosition reached;
  if (position != nullptr) reached = parsed_fit_position(header.find("fit"), position->batches_per_epoch);
  reached.carried = extract_carried_state(file.tensors, model.device());

  StateLoader loader(file.tensors);
  loader.expect_module("model.", model);
  OptimizerAccess::plan_load(optimizer, "optimizer.", loader);
  loader.prepare(path);
  loader.commit();
  optimizer.set_learning_rate(rate);
  set_random_state(random);
  if (position != nullptr) *position = std::move(reached);
}

}  // namespace

void write_checkpoint(const std::string& path, const Module& model, const Optimizer& optimizer,
                      const FitPosition* position) {
  save_safetensors(path, checkpoint_file(model, optimizer, position));
}

void read_checkpoint(const std::string& path, Module& model, Optimizer& optimizer, FitPosition* position) {
  restore_checkpoint(load_tensor_file(path), path, model, optimizer, position);
}

void share_checkpoint(Collectives& ranks, Module& model, Optimizer& optimizer, FitPosition& position) {
  if (ranks.size() == 1) return;
  const bool sends = ranks.rank() == 0;
  const std::string name = "fit: the state of rank 0";
  const std::string bytes =
      bytes_from(ranks, 0, sends ? safetensors_bytes(checkpoint_file(model, optimizer, &position)) : "");
  if (!sends) restore_checkpoint(load_tensor_file(bytes.data(), bytes.size(), name), name, model, optimizer, &position);
}

}  // namespace detail

void save_checkpoint(const std::string& path, const Module& model, const Optimizer& optimizer) {
  detail::write_checkpoint(path, model, optimizer, nullptr);
}

void load_checkpoint(const std::string& path, Module& model, Optimizer& optimizer) {
  detail::read_checkpoint(path, model, optimizer, nullptr);
}

}  // namespace torshq
