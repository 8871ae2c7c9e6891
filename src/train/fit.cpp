#include "train/fit.hpp"

#include <algorithm>
#include <cmath>

#include "autograd/tape.hpp"
#include "base/random.hpp"
#include "ops/losses/losses.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/views.hpp"
#include "plan/memory.hpp"
#include "plan/modes.hpp"
#include "tensor/handle.hpp"
#include "train/checkpoint.hpp"
#include "train/feed.hpp"
#include "train/optimizer_access.hpp"
#include "train/progress_bar.hpp"
#include "train/ranks.hpp"

namespace torshq {
namespace detail {
namespace {

// The mean loss over samples. It is summed on the device, and moved to a double before f32 would lose digits.
class LossMeter {
 public:
  LossMeter(Device device, const LossTotals& start) : totals_(start), recent_(tensor({start.recent}, {}, device)) {}

  std::int64_t batches() const { return totals_.batches; }

  void add(const Tensor& loss, std::int64_t samples) {
    const NoGradScope unrecorded;
    Tensor term = loss.rank() == 0 ? loss : reshape(loss, {});
    if (term.dtype() != DType::f32) term = term.to(DType::f32);
    if (term.device() != recent_.device()) term = term.to(recent_.device());
    recent_.assign(recent_ + term * samples);
    ++totals_.batches;
    totals_.samples += samples;
  }

  // Between launches. It goes by the count alone, so that a resumed run rounds in the same places.
  void settle_if_due() {
    if (totals_.batches % 1024 != 0) return;
    totals_.settled += read().recent;
    recent_ = tensor({0}, {}, recent_.device());
  }

  LossTotals read() const {
    LossTotals totals = totals_;
    totals.recent = recent_.item();
    if (!std::isfinite(totals.recent)) {
      fail("fit: the loss is ", totals.recent, " within the first ", totals.batches,
           " batches of a pass over the data; a NanCheckScope names the op that makes a NaN");
    }
    return totals;
  }

  double mean(Collectives* ranks = nullptr) const {
    const LossTotals totals = read();
    const auto total = [&](double own) { return ranks != nullptr ? sum_over_ranks(*ranks, own) : own; };
    const double losses = total(totals.settled + totals.recent);
    return losses / std::max(1.0, total(static_cast<double>(totals.samples)));
  }

 private:
  LossTotals totals_;
  Tensor recent_;
};

Tensor loss_of_batch(Module& model, const Loss& loss, const Batch& batch, Feed* feed) {
  const bool carries = feed != nullptr && feed->carries_state();
  const Tensors outputs = carries ? model.call(batch.inputs) : Tensors{model(batch.inputs)};
  if (carries) feed->carry(outputs);
  Tensor value = loss(outputs[0], batch);
  if (!value.defined()) fail("fit: the loss function gave an undefined tensor");
  if (value.numel() != 1) fail("fit: the loss must have one element, but has shape ", value.shape());
  return value;
}

// Issues the ops of one step, and leaves nothing held but the new state and the loss.
class TrainingStep {
 public:
  TrainingStep(Module& model, const Loss& loss, Optimizer& optimizer, const FitOptions& options)
      : model_(model), loss_(loss), optimizer_(optimizer), options_(options) {
    if (!model.is_training()) mode_.emplace(model, true);
    refresh();
  }

  // Takes note of parameters that were added since.
  void refresh() {
    of_model_ = model_.parameters();
    trained_ = optimizer_.parameters();
  }

  Tensor issue(const Batch& batch, float learning_rate, Feed* feed = nullptr) {
    return update(learning_rate, [&] { return LossShare{differentiated_loss(batch, feed)}; }).loss;
  }

  // One step of all the ranks. This one may have no batch left.
  LossShare issue_shared(const std::optional<Batch>& batch, float learning_rate, Feed& feed) {
    Collectives& ranks = *options_.ranks;
    return update(learning_rate, [&] {
      LossShare own;
      if (batch) {
        // Each rank has dropout masks of its own.
        const RandomState common = random_state();
        const AtExit rejoin([&] { set_random_state({common.seed, random_state().draws}); });
        if (ranks.rank() > 0)
          set_random_state({mix_bits(common.seed, static_cast<std::uint64_t>(ranks.rank())), common.draws});
        own = {differentiated_loss(*batch, &feed), feed.samples(*batch)};
      }
      return share_gradients(ranks, trained_, own, model_.device());
    });
  }

 private:
  LossShare update(float learning_rate, FunctionRef<LossShare()> differentiate) {
    clear_gradients();
    const AtExit clean_up([this, base_rate = optimizer_.learning_rate()] {
      clear_gradients();
      optimizer_.set_learning_rate(base_rate);
    });
    LossShare value = differentiate();
    if (options_.max_grad_value) clip_grad_value(trained_, *options_.max_grad_value);
    if (options_.max_grad_norm) clip_grad_norm(trained_, *options_.max_grad_norm);
    optimizer_.set_learning_rate(learning_rate);
    optimizer_.step();
    return value;
  }

  Tensor differentiated_loss(const Batch& batch, Feed* feed) {
    Tape tape;
    Tensor value = loss_of_batch(model_, loss_, batch, feed);
    tape.backward(value);
    const auto has_gradient = [](const Tensor& tensor) { return tensor.grad().has_value(); };
    if (std::none_of(trained_.begin(), trained_.end(), has_gradient)) {
      fail("fit: the loss depends on none of the optimizer's ", trained_.size(),
           " parameters; they are frozen, or belong to another model");
    }
    return value;
  }

  void clear_gradients() {
    for (Tensor& tensor : of_model_) tensor.clear_grad();
    optimizer_.zero_grad();
  }

  Module& model_;
  const Loss& loss_;
  Optimizer& optimizer_;
  const FitOptions& options_;
  std::optional<ModuleModeScope> mode_;
  Tensors of_model_, trained_;
};

class FitRun {
 public:
  FitRun(Module& model, const Dataset& data, const Loss& loss, Optimizer& optimizer, const FitOptions& options)
      : model_(model), data_(data), loss_(loss), optimizer_(optimizer), options_(options) {
    if (ranks_ != nullptr) {
      require_same_job("fit", *ranks_,
                       text(data.size(), " batches, ", options.validation ? options.validation->size() : 0,
                            " to validate on, ", options.epochs, " epochs, ", optimizer.parameters().size(),
                            " parameters, shuffle seed ", options.shuffle_seed ? text(*options.shuffle_seed) : "none",
                            " and checkpoint_steps ", options.checkpoint_steps));
      rank_ = static_cast<std::size_t>(ranks_->rank());
      rank_count_ = static_cast<std::size_t>(ranks_->size());
    }
    position_.batches_per_epoch = static_cast<std::int64_t>((data.size() + rank_count_ - 1) / rank_count_);
    if (rank_ == 0 && !options.resume_from.empty()) read_checkpoint(options.resume_from, model, optimizer, &position_);
    if (ranks_ != nullptr) share_checkpoint(*ranks_, model, optimizer, position_);
  }

  FitResult run() {
    TrainingStep step(model_, loss_, optimizer_, options_);
    bool stopped = false;
    while (!stopped && epoch() < options_.epochs) stopped = !run_epoch(step);
    return {position_.epochs, steps_before_epoch() + position_.this_epoch.batches, stopped};
  }

 private:
  std::int64_t epoch() const { return static_cast<std::int64_t>(position_.epochs.size()); }
  std::int64_t steps_before_epoch() const { return epoch() * position_.batches_per_epoch; }

  // False when it was stopped.
  bool run_epoch(TrainingStep& step) {
    step.refresh();
    LossMeter meter(model_.device(), position_.this_epoch);
    const bool shuffles = options_.shuffle_seed && !data_.carries_state();
    Feed feed(model_,
              shuffles ? data_.shuffled(mix_bits(*options_.shuffle_seed, static_cast<std::uint64_t>(epoch()))) : data_);
    if (!position_.carried.empty()) feed.carry(position_.carried);
    if (!run_batches(step, feed, meter)) {
      save(meter.read(), feed.carried());
      return false;
    }
    EpochReport report{epoch(), meter.mean(), {}};
    if (options_.validation) report.validation_loss = validation_loss();
    position_.epochs.push_back(report);
    if (options_.on_epoch) options_.on_epoch(report);
    save({}, {});
    return true;
  }

  bool run_batches(TrainingStep& step, Feed& feed, LossMeter& meter) {
    const std::int64_t batches = position_.batches_per_epoch;
    const std::string label = options_.label.empty() ? "epoch" : options_.label;
    ProgressBar bar(options_.progress && rank_ == 0, text(label, ' ', epoch() + 1, '/', options_.epochs),
                    meter.batches(), batches);
    while (meter.batches() < batches) {
      const bool stops = options_.should_stop && options_.should_stop();
      if (ranks_ != nullptr ? on_any_rank(*ranks_, stops) : stops) return false;
      const StepReport report = run_step(step, feed, meter);
      meter.settle_if_due();
      if (bar.is_due(meter.batches())) bar.draw(meter.batches(), "loss " + fixed(meter.mean(), 4));
      if (options_.on_step) options_.on_step(report);
      const bool due = options_.checkpoint_steps > 0 && report.step % options_.checkpoint_steps == 0;
      if (due && meter.batches() < batches) save(meter.read(), feed.carried());
    }
    return true;
  }

  StepReport run_step(TrainingStep& step, Feed& feed, LossMeter& meter) {
    const std::int64_t done = steps_before_epoch() + meter.batches();
    const std::int64_t total = options_.epochs * position_.batches_per_epoch;
    StepReport report{
        epoch(), done + 1, total, static_cast<float>(optimizer_.learning_rate() * options_.schedule(done, total)), {}};
    const DeferScope deferred;
    const std::size_t index = static_cast<std::size_t>(meter.batches()) * rank_count_ + rank_;
    if (rank_count_ > 1) {
      const LossShare all = step.issue_shared(index < data_.size() ? std::optional(feed.batch(index)) : std::nullopt,
                                              report.learning_rate, feed);
      meter.add(report.loss = all.loss, all.samples);
    } else {
      const Batch batch = feed.batch(index);
      report.loss = step.issue(batch, report.learning_rate, &feed);
      meter.add(report.loss, feed.samples(batch));
    }
    drain();
    return report;
  }

  double validation_loss() {
    const ModuleModeScope evaluating(model_, false);
    const NoGradScope unrecorded;
    const DeferScope deferred;
    Feed feed(model_, *options_.validation);
    LossMeter meter(model_.device(), {});
    for (std::size_t index = rank_; index < options_.validation->size(); index += rank_count_) {
      {
        const Batch batch = feed.batch(index);
        meter.add(loss_of_batch(model_, loss_, batch, &feed), feed.samples(batch));
      }
      drain();
      meter.settle_if_due();
    }
    return meter.mean(ranks_);
  }

  void save(const LossTotals& this_epoch, Tensors carried) {
    position_.this_epoch = this_epoch;
    position_.carried = std::move(carried);
    if (rank_ == 0 && !options_.checkpoint_path.empty())
      write_checkpoint(options_.checkpoint_path, model_, optimizer_, &position_);
    // Statistics and ranges have followed each rank's own batches, and a resumed run would know only these.
    if (ranks_ != nullptr) share_checkpoint(*ranks_, model_, optimizer_, position_);
  }

  Module& model_;
  const Dataset& data_;
  const Loss& loss_;
  Optimizer& optimizer_;
  const FitOptions& options_;
  FitPosition position_;
  Collectives* ranks_ = options_.ranks;
  std::size_t rank_ = 0, rank_count_ = 1;
};

void require_usable_fit_options(const Dataset& data, const FitOptions& options) {
  if (data.empty()) fail("fit: the dataset is empty");
  if (options.validation && options.validation->empty()) fail("fit: the validation dataset is empty");
  if (options.epochs < 0 || options.epochs > INT64_MAX / static_cast<std::int64_t>(data.size())) {
    fail("fit: cannot count ", options.epochs, " epochs of ", data.size(), " batches");
  }
  const bool carries_state = data.carries_state() || (options.validation && options.validation->carries_state());
  if (options.ranks != nullptr && options.ranks->size() > 1 && carries_state)
    fail("fit: ranks cannot share data that carries state, since each batch needs the one before it");
  if (options.checkpoint_steps < 0) fail("fit: checkpoint_steps is ", options.checkpoint_steps);
  if (options.checkpoint_steps > 0 && options.checkpoint_path.empty()) {
    fail("fit: checkpoint_steps is set, but checkpoint_path is not");
  }
}

}  // namespace
}  // namespace detail

Loss::Loss(Tensor (*reducible)(const Tensor&, const Tensor&, Reduction))
    : Loss([reducible](const Tensor& output, const Tensor& target) {
        return reducible(output, target, Reduction::mean);
      }) {
  if (reducible == nullptr) detail::fail("Loss: the function is null");
}

Loss Loss::cross_entropy() { return {torshq::cross_entropy}; }

Loss Loss::mse() { return {mse_loss}; }

Loss Loss::quantile(std::vector<float> quantiles) {
  return [levels = std::move(quantiles)](const Tensor& output, const Tensor& target) {
    return quantile_loss(output, target, levels);
  };
}

FitResult fit(Module& model, const Dataset& data, const Loss& loss, Optimizer& optimizer, const FitOptions& options) {
  detail::require_usable_fit_options(data, options);
  const PoolScope outside_pools(nullptr);
  return detail::FitRun(model, data, loss, optimizer, options).run();
}

MemoryEstimate estimate_step_memory(Module& model, const Batch& batch, const Loss& loss, Optimizer& optimizer,
                                    const FitOptions& options) {
  const PoolScope outside_pools(nullptr);
  const ModeScope deferred(Mode::deferred);
  const detail::ModuleRestorer of_model(model);
  const detail::StateRestorer trained(optimizer.parameters());
  const detail::OptimizerAccess::Restorer moments(optimizer);
  const detail::AtExit random([state = random_state()] { set_random_state(state); });
  const Tensor held_loss =
      detail::TrainingStep(model, loss, optimizer, options).issue(batch.to(model.device()), optimizer.learning_rate());
  return detail::pending_memory_without_snapshots();
}

}  // namespace torshq
