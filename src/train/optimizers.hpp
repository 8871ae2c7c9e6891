// Optimizers, with PyTorch's update rules and defaults, and gradient clipping.
#pragma once
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "runtime/module.hpp"

namespace torshq {
namespace detail {
struct OptimizerAccess;
}  // namespace detail

struct ParameterGroup {
  Tensors parameters;
  float learning_rate_factor = 1;          // times the optimizer's rate, so that one schedule drives every group
  std::optional<float> weight_decay = {};  // empty: the optimizer's
};

class Optimizer : detail::Pinned {
 public:
  virtual ~Optimizer();

  // Updates each parameter that has a gradient and is not frozen. In deferred mode the update is only queued.
  void step();
  void zero_grad();

  float learning_rate() const { return learning_rate_; }
  void set_learning_rate(float rate);
  void add_group(const ParameterGroup& group);
  Tensors parameters() const;

  // Snapshots of the moments and step counts, keyed by each parameter's position: "0.momentum", "0.step".
  TensorMap state() const;
  // Lists every name that does not fit in one Error, and then has changed nothing.
  void load_state(const TensorMap& state);

 protected:
  // One parameter's turn in a step.
  struct Update {
    const Tensor& value;
    const Tensor& gradient;
    Tensors& moments;   // zeros at first; put the new ones in their places
    std::int64_t step;  // of this parameter, from 1
    double learning_rate, weight_decay;
  };

  // `moment_names` are the tensors that it keeps for each parameter.
  Optimizer(std::string name, const Tensors& parameters, float learning_rate, float weight_decay,
            std::vector<std::string> moment_names);
  // The parameter's new value. All tensors are f32, whatever the parameter's dtype.
  virtual Tensor updated(const Update& update) const = 0;

 private:
  friend struct detail::OptimizerAccess;
  struct Slot {
    Tensor parameter;
    float learning_rate_factor, weight_decay;
    std::int64_t steps = 0;
    Tensors moments = {};
  };
  void update(Slot& slot) const;
  void plan_load(const std::string& prefix, detail::StateLoader& loader);

  std::string name_;
  float learning_rate_ = 0, weight_decay_;
  std::vector<std::string> moment_names_;
  std::vector<Slot> slots_;
};

struct SGDOptions {
  float momentum = 0;
  float weight_decay = 0;
  bool nesterov = false;
};
class SGD : public Optimizer {
 public:
  SGD(const Tensors& parameters, float learning_rate, const SGDOptions& options = {});

 private:
  Tensor updated(const Update& update) const override;
  SGDOptions options_;
};

struct AdamOptions {
  double beta1 = 0.9, beta2 = 0.999;
  double eps = 1e-8;
  std::optional<float> weight_decay = {};  // empty: 0 for Adam, 0.01 for AdamW
};
class Adam : public Optimizer {
 public:
  explicit Adam(const Tensors& parameters, float learning_rate = 1e-3F, const AdamOptions& options = {});

 private:
  friend class AdamW;
  enum class Decay { in_gradient, decoupled };
  Adam(Decay decay, const Tensors& parameters, float learning_rate, const AdamOptions& options);
  Tensor updated(const Update& update) const override;
  AdamOptions options_;
  Decay decay_;
};
class AdamW : public Adam {
 public:
  explicit AdamW(const Tensors& parameters, float learning_rate = 1e-3F, const AdamOptions& options = {});
};

struct RMSpropOptions {
  double alpha = 0.99;
  double eps = 1e-8;
  float momentum = 0;
  float weight_decay = 0;
  bool centered = false;
};
class RMSprop : public Optimizer {
 public:
  explicit RMSprop(const Tensors& parameters, float learning_rate = 1e-2F, const RMSpropOptions& options = {});

 private:
  Tensor updated(const Update& update) const override;
  RMSpropOptions options_;
};

// Scales the gradients so that their joint Euclidean norm is at most `max_norm`, and returns the norm that they had.
// Neither function reads a tensor, so in deferred mode both join the step's launch.
Tensor clip_grad_norm(const Tensors& parameters, float max_norm);
void clip_grad_value(const Tensors& parameters, float max_value);

}  // namespace torshq
