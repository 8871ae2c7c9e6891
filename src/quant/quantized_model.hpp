// Any module, with its layers quantized.
#pragma once
#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/span.hpp"
#include "quant/observe/observer.hpp"
#include "quant/recipe.hpp"
#include "runtime/module.hpp"
#include "train/dataset.hpp"

namespace torshq {
class Collectives;
namespace detail {
struct Bytes;
struct QuantizedAccess;
struct QuantizedState;
struct SharedCalibration;
// The module itself, or the one that a QuantizedModel wraps.
Module& float_model_of(Module& model);
}  // namespace detail

// The layers that these inputs reach, in the order in which they first run. A layer is a linear, matmul, convolution
// (also transposed) or embedding op whose weight is a parameter or a view of one. Its name is the issuing module's
// path, plus ":" and the parameter's name unless that is the module's own `weight`, plus the slice if it is a part:
// "attn:in_proj[0:64]".
std::vector<std::string> layer_names(Module& model, const Tensors& example_inputs);
// The products of the float attention that these inputs reach, for Recipe::attention: the issuing module's path, plus
// ":scores" for query times key, or ":values" for probabilities times value.
std::vector<std::string> attention_names(Module& model, const Tensors& example_inputs);

struct FloatWeight {
  std::string name;
  Shape shape;
  std::size_t bytes = 0;
  std::string reason;  // why it is no layer's weight
};
// The weights of two or more axes that stay float under any recipe that does not name them. Like layer_names(), it
// computes nothing but what forward() reads.
std::vector<FloatWeight> float_weights(Module& model, const Tensors& example_inputs);

struct QuantizedLayerInfo {
  std::string name;
  Precision precision;
  Repairs repairs;
  Shape weight_shape;
  std::size_t bytes = 0;               // its weight's codes and scales, and its input's
  std::optional<QParams> weights;      // of the weight as a matrix [channels, contracted]; empty for a float one
  std::optional<QParams> activations;  // empty unless the input has a static range
};

// train() is quantization-aware, and eval() always runs the integer kernels. It has its own parameters and buffers,
// which start as the wrapped model's, and starts in train(). Once it is calibrated, that first mode acts as eval()
// unless a tape records the call. Several threads may run a converted one at once.
class QuantizedModel : public Module {
 public:
  explicit QuantizedModel(std::shared_ptr<Module> model, const Recipe& recipe = {});  // leaves `model` as it is
  ~QuantizedModel() override;

  // Chooses every range afresh from the float activations on `data`, and applies the recipe's repairs. It needs no
  // labels, and the same data gives the same model. If it throws, nothing has changed.
  void calibrate(const Dataset& data);
  // The same result, with the layers shared among the ranks. Each must have the same model and all the data.
  void calibrate(const Dataset& data, Collectives& ranks);
  bool is_calibrated() const;  // layers have been seen, and all can run in eval()

  // Turns the scales of the layers seen so far into parameters (learned step size). Make the optimizer afterwards.
  void learn_steps(bool weights = true, bool activations = true);
  // Training leaves the scales and zero points as they are, learned ones included.
  void freeze_ranges(bool frozen = true);
  // Training uses batch norm's running statistics, and leaves them as they are. A loaded model starts so.
  void freeze_batch_norm(bool frozen = true);
  bool ranges_frozen() const;
  bool batch_norm_frozen() const;

  // Keeps only the packed weights, in eval() for good. The outputs' bits do not change. If it throws, nothing has.
  void convert();
  bool is_converted() const;

  Recipe recipe() const;
  std::vector<QuantizedLayerInfo> layers() const;
  std::vector<QuantizedLayerInfo> attention()
      const;                         // its products that have run or came quantized: names and precisions
  std::size_t weight_bytes() const;  // all that inference needs: codes, scales, biases, float layers
  std::string summary() const;       // each layer's precision and bytes; why any is float

  // Safetensors: the recipe, ranges and codes, and before convert() all that training needs as well. It has the graph
  // too, for load_model(), unless a warning says why not.
  void save(const std::string& path) const;
  // Replaces all of those, needs no forward pass, and leaves it in eval(). If it throws, nothing has changed.
  void load(const std::string& path);
  void load(const void* bytes, std::size_t size);

  Device device() const override;

 protected:
  Tensors forward_many(const Tensors& inputs) override;

 private:
  friend struct detail::QuantizedAccess;
  friend Module& detail::float_model_of(Module& model);
  const void* class_tag() const final { return &detail::module_class_tag<QuantizedModel>; }
  detail::ModuleEntry entry_of_one_input() const final { return detail::ModuleEntry::forward; }
  void before_mode_change(bool training) final;
  void after_move(Device device) final;
  void save_own_state(const std::string& prefix, TensorMap& state) const final;
  void load_own_state(const std::string& prefix, detail::StateLoader& loader) final;
  std::shared_ptr<void> preserve_own_state() final;

  void calibrate_on(const Dataset& data, detail::SharedCalibration* shared);
  bool trains_now() const;
  void register_tensors();
  void plan_load(const std::string& manifest, const std::string& prefix, detail::StateLoader& loader,
                 detail::FunctionRef<void()> consumed);
  void load_bytes(const detail::Bytes& bytes, const std::string& name);

  std::unique_ptr<detail::QuantizedState> state_;
};

}  // namespace torshq
