// The training loop.
#pragma once
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

#include "ops/losses/losses.hpp"
#include "plan/inspect.hpp"
#include "runtime/module.hpp"
#include "train/dataset.hpp"
#include "train/optimizers.hpp"
#include "train/schedule.hpp"

namespace torshq {

class Collectives;

// Gives a batch's mean loss, as one element. Make one from a function of (output, target) or of (output, batch).
class Loss {
 public:
  template <class Function, std::enable_if_t<std::is_invocable_v<Function&, const Tensor&, const Tensor&>, int> = 0>
  Loss(Function of_target)
      : function_([of_target](const Tensor& output, const Batch& batch) mutable -> Tensor {
          return of_target(output, batch.target);
        }) {}
  template <
      class Function,
      std::enable_if_t<std::conjunction_v<std::negation<std::is_same<Function, Loss>>,
                                          std::negation<std::is_invocable<Function&, const Tensor&, const Tensor&>>,
                                          std::is_invocable<Function&, const Tensor&, const Batch&>>,
                       int> = 0>
  Loss(Function of_batch) : function_(std::move(of_batch)) {}
  // The library's own, by name: mse_loss, l1_loss, cross_entropy, nll_loss.
  Loss(Tensor (*reducible)(const Tensor& output, const Tensor& target, Reduction reduction));
  static Loss cross_entropy();
  static Loss mse();
  static Loss quantile(std::vector<float> quantiles);

  Tensor operator()(const Tensor& output, const Batch& batch) const { return function_(output, batch); }

 private:
  std::function<Tensor(const Tensor&, const Batch&)> function_;
};

struct StepReport {
  std::int64_t epoch = 0;                  // from 0
  std::int64_t step = 0, total_steps = 0;  // `step` are done, this one included
  float learning_rate = 0;
  Tensor loss;  // reading it waits for the device
};

struct EpochReport {
  std::int64_t epoch = 0;
  double loss = 0;  // the mean over the epoch's samples
  std::optional<double> validation_loss;
};

struct FitOptions {
  std::int64_t epochs = 1;
  // Epoch e goes through data.shuffled() with a seed made of this one and e. Empty keeps the data's order, as does
  // carried state.
  std::optional<std::uint64_t> shuffle_seed = 0;
  Schedule schedule = {};  // of the optimizer's rate, which fit() puts back at its end
  std::optional<float> max_grad_norm = {}, max_grad_value = {};
  std::optional<Dataset> validation = {};  // scored in eval() after each epoch

  bool progress = false;  // a bar on standard error, if that is a terminal
  std::string label = {};
  std::function<void(const StepReport&)> on_step = {};
  std::function<void(const EpochReport&)> on_epoch = {};
  std::function<bool()> should_stop = {};  // asked before each step

  // Written after each epoch, when stopped, and every `checkpoint_steps` steps unless that is 0.
  std::string checkpoint_path = {};
  std::int64_t checkpoint_steps = 0;
  // A checkpoint to go on from. With the same data and options, the run ends with the bits of one never interrupted.
  std::string resume_from = {};

  // The processes that share the run: each step takes one batch on each, and the mean of their gradients.
  Collectives* ranks = nullptr;

  template <std::size_t kMember>  // a structured binding takes the members up to `resume_from`
  const auto& get() const {
    return std::get<kMember>(std::tie(epochs, shuffle_seed, schedule, max_grad_norm, max_grad_value, validation,
                                      progress, label, on_step, on_epoch, should_stop, checkpoint_path,
                                      checkpoint_steps, resume_from));
  }
  template <std::size_t kMember>
  auto& get() {
    return std::get<kMember>(std::tie(epochs, shuffle_seed, schedule, max_grad_norm, max_grad_value, validation,
                                      progress, label, on_step, on_epoch, should_stop, checkpoint_path,
                                      checkpoint_steps, resume_from));
  }
};

struct FitResult {
  std::vector<EpochReport> epochs;  // the finished ones, those before a resume included
  std::int64_t steps = 0;
  bool stopped = false;  // by should_stop
};

// A model in eval() is put in train() meanwhile. Batches go to the model's device. Each step is one launch, and the
// loss is read only now and then. One that is not finite throws, and no checkpoint is written after it.
FitResult fit(Module& model, const Dataset& data, const Loss& loss, Optimizer& optimizer,
              const FitOptions& options = {});

// The memory of one of fit()'s steps on this batch, taken from its plan. It runs nothing, and leaves the model, the
// optimizer and the random state as they were.
MemoryEstimate estimate_step_memory(Module& model, const Batch& batch, const Loss& loss, Optimizer& optimizer,
                                    const FitOptions& options = {});

// For a loop of your own: the model's and the optimizer's state, the learning rate and this thread's random state, in
// one safetensors file. A load that fails changes nothing.
void save_checkpoint(const std::string& path, const Module& model, const Optimizer& optimizer);
void load_checkpoint(const std::string& path, Module& model, Optimizer& optimizer);

}  // namespace torshq

template <>
struct std::tuple_size<torshq::FitOptions> : std::integral_constant<std::size_t, 14> {};
template <std::size_t kMember>
struct std::tuple_element<kMember, torshq::FitOptions> {
  using type = std::remove_reference_t<decltype(std::declval<torshq::FitOptions&>().get<kMember>())>;
};
