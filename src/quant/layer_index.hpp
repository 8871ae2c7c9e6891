// Recognising a model's layers as their ops are issued, and running something else in their place.
#pragma once
#include <cstddef>
#include <deque>
#include <limits>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "formats/integer_layer.hpp"
#include "graph/graph.hpp"
#include "graph/layer_site.hpp"
#include "plan/memory.hpp"
#include "plan/modes.hpp"
#include "quant/attention_index.hpp"
#include "quant/recipe.hpp"
#include "quant/targets/shared_inputs.hpp"
#include "runtime/module.hpp"

namespace torshq::detail {

// How a convolution meets its neighbours, for a runtime that passes bytes between them.
struct LayerFlow {
  Tensor norm_bias = {};  // of a batch norm that is folded into it. The layer adds it, and the norm does nothing
  bool rounds_result = false;
  // Beyond these, the activation that follows is flat.
  float lo = -std::numeric_limits<float>::infinity(), hi = std::numeric_limits<float>::infinity();
  std::size_t reader = ~std::size_t{0};  // a layer whose input range the result can take
  bool shares_input = false;             // with a later sum
  // The range of its result is that of the smooth activation after it, whose result is rounded instead.
  bool rounds_activation = false;
  std::shared_ptr<const Op> activation = {};  // that one, while calibrating
};

struct Layer {
  std::string name;
  LayerGeometry geometry;
  const Module* module = nullptr;      // that issues it
  std::size_t parameter = 0;           // among LayerIndex::parameters()
  Layout view;                         // the weight, within the parameter laid out densely
  Tensor source;                       // the parameter
  std::vector<std::string> uses = {};  // the use_name() of each that has an input range of its own
  bool untaken = false;                // it lies in a branch that calibration never took, so it must do without data
  bool is_recurrent = false;           // it lies in one of ONNX's recurrent ops
  LayerFlow flow = {};

  // "head@2". Its tensors in a file, and its entry in a saved graph, go by that.
  std::string name_in(const std::string& use) const;
  // ONNX can hold neither a dynamic range nor smoothing for a convolution over three axes.
  bool slides_over_volume() const { return geometry.slides() && source.rank() > 4; }
  // The present float weight as f32 [rows, depth].
  Tensor matrix() const;
  LayerUse use_of(std::shared_ptr<const IntegerForm> form, const std::string& use = {}) const;
};

// One call of a layer.
struct LayerCall {
  std::size_t layer;
  const Op& op;
  Span<Tensor> inputs;
  const Tensor &x, &weight;
  Tensor bias;  // may be undefined
  const Layer* known;
  std::size_t earlier_calls = 0;   // in this forward
  SharedInputs* shared = nullptr;  // to be told of the roundings that the layer's flow leaves to other ops

  std::string use() const { return use_name(op_hooks().node, earlier_calls); }
};

Tensor run_layer(const std::shared_ptr<const IntegerForm>& form, const LayerCall& call);
// What the layer itself runs of its form.
std::shared_ptr<const IntegerForm> own_part_of(const std::shared_ptr<const IntegerForm>& form, const LayerFlow& flow);

// The layers of one model, numbered in the order in which they were first seen.
class LayerIndex {
 public:
  static constexpr std::size_t kNone = ~std::size_t{0};

  struct Parameter {
    std::string name;
    Tensor tensor;
    std::vector<std::size_t> layers = {};
    bool other_use = false;             // an op has read it other than as a layer's weight
    const char* fixed_basis = nullptr;  // what it is, if it was never learned
    bool sealed = false;                // it gets no more layers until the model is calibrated again
    std::string refused_layer = {};     // the name that a recipe must give to make a layer of a fixed basis
  };

  // Under substitution it knows the substitutes. A fixed basis is a layer only if the recipe names it in full.
  explicit LayerIndex(Module& model, const Recipe& recipe = {});

  std::size_t size() const { return layers_.size(); }
  const Layer& operator[](std::size_t layer) const { return layers_[layer]; }
  std::vector<std::string> names() const;
  std::size_t find(const std::string& name) const;
  const std::vector<Parameter>& parameters() const { return parameters_; }
  std::size_t parameter_of(const Tensor& tensor) const;  // kNone unless it is one, or a view of one
  // The layers of a loaded model that came quantized. They stay as they are, and are not among the others.
  const std::vector<LayerUse>& given() const { return given_; }
  std::size_t buffer_bytes() const;  // with those, and with a graph's constants
  // The buffers, and the constants of a graph under the names of the nodes that read them.
  const NamedTensors& constants() const { return constants_; }

  AttentionIndex& attention() { return attention_; }
  const AttentionIndex& attention() const { return attention_; }
  const std::string& attention_site(const Module* module, const Node* node) const;
  const std::string& running_attention_site() const { return attention_site(op_hooks().module, op_hooks().node); }

  // The layer that this op is, among those known, or kNone. Of the inputs only the weight need be defined.
  std::size_t find(const Op& op, Span<Tensor> inputs, const Module* module) const;
  // The same, but it adds a new layer, and notes which parameters any other op reads.
  std::size_t discover(const Op& op, Span<Tensor> inputs, const Module* module);
  // The layer of each node of a graph from capture(), or kNone.
  std::vector<std::size_t> discover(const Graph& captured);
  // Runs the model as in eval(), computing only what its forward reads.
  void discover(Module& model, const Tensors& inputs);

  // Calibration begins with unseal(), and its end seals the weights of a graph that nothing has read.
  void unseal();
  void seal_branches();
  void set_untaken(std::size_t layer, bool untaken) { layers_[layer].untaken = untaken; }
  void set_uses(std::size_t layer, std::vector<std::string> uses) { layers_[layer].uses = std::move(uses); }
  LayerFlow& flow_of(std::size_t layer) { return layers_[layer].flow; }
  // Whether the op is a batch norm, with this bias, that a layer has taken in.
  bool has_folded(const Op& op, const Tensor& bias) const;
  void unfold_norms();  // they run again, which changes nothing
  const Graph* graph() const { return graph_; }

  // Parameters of two or more axes that no op has read, under the names that their owners' layers would have.
  std::vector<std::string> unseen() const;
  // Throws, listing the layers, unless the name or the pattern is a layer's or an unseen one's.
  void require_layer(const std::string& name, const char* asker) const;

  // For saved models.
  void note_names(const Recipe& recipe);
  const std::string& path_of(const Module* module) const;
  void restore(std::string name, const LayerGeometry& geometry, const std::string& module_path,
               const std::string& parameter, const Layout& view);
  void restore_other_use(const std::string& parameter);
  std::size_t parameter_named(const std::string& name) const;

 private:
  struct Site {
    LayerKind kind;
    std::size_t parameter;
    Layout view;
  };
  std::optional<Site> site_of(const Op& op, Span<Tensor> inputs) const;
  std::size_t find(const Site& site, const Op& op, const Module* module) const;
  std::string name_for(const Module* module, const Site& site) const;
  void add(Layer layer);

  const Module* root_;
  const Graph* graph_ = nullptr;  // if the model is one
  std::deque<Layer> layers_;
  std::vector<Parameter> parameters_;
  NamedTensors constants_;
  std::vector<std::string> named_;  // by the recipe
  std::vector<LayerUse> given_;
  std::size_t given_bytes_ = 0;
  AttentionIndex attention_;
  std::unordered_map<const Handle*, std::size_t> parameter_numbers_;
  std::unordered_map<const Module*, std::string> paths_;
};

// While it lives, `replace` is called for each layer op of this thread, in a forward or in a graph. It gives
// the op's result, or an undefined tensor to let the op run. It must outlive the scope. Attention runs as
// the recipe says, if there is one.
class LayerScope final : Interceptor {
 public:
  using Replace = FunctionRef<Tensor(const LayerCall&)>;
  enum class Discovery { on, off };  // off: the index is only read, so threads may share it

  [[nodiscard]] LayerScope(LayerIndex& index, Replace replace, Discovery discovery = Discovery::on,
                           const Recipe* of_attention = nullptr);

  std::size_t calls_of(std::size_t layer) const { return layer < calls_.size() ? calls_[layer] : 0; }
  // `replace` keeps nothing of a call, so one turn of a recurrent layer may stand for them all.
  void accept_one_turn() { accepts_one_turn_ = true; }

 private:
  bool intercept(const Op& op, Span<Tensor> inputs, Results& results) override;
  bool treats_turns_alike() const override;
  bool intercept_attention(const AttentionWeightsOp& weights, Span<Tensor> inputs, Results& results);

  LayerIndex& index_;
  Replace replace_;
  Discovery discovery_;
  const Recipe* of_attention_;
  bool accepts_one_turn_ = false;
  std::vector<std::size_t> calls_;
  SharedInputs shared_;
  Override<Interceptor*> installed_;
};

}  // namespace torshq::detail
