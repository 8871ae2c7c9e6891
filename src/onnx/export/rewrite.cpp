#include "onnx/export/rewrite.hpp"

#include <algorithm>

#include "onnx/import/origin.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/views.hpp"
#include "quant/model_state.hpp"

namespace torshq::detail::onnx::exporting {
namespace {

std::int64_t integer_or(const NodeProto& node, const char* name, std::int64_t otherwise) {
  const AttributeProto* attribute = node.find(name);
  return attribute != nullptr ? attribute->integers[0] : otherwise;
}

float real_or_one(const NodeProto& node, const char* name) {
  const AttributeProto* attribute = node.find(name);
  return attribute != nullptr ? attribute->reals[0] : 1;
}

bool has_input(const NodeProto& node, std::size_t position) {
  return position < node.inputs.size() && !node.inputs[position].empty();
}

// Puts each quantized layer's nodes around the node that issues it.
class LayerRewriter {
 public:
  LayerRewriter(const Origin& origin, QuantizedModel& quantized, GraphProto& graph, Findings& widened)
      : origin_(origin),
        layers_(QuantizedAccess::layers(quantized)),
        graph_(graph),
        out_(graph),
        qdq_(out_, widened),
        widened_(widened),
        written_(layers_.index.size()) {
    std::map<std::string, const TensorProto*> initializers;
    for (const TensorProto& initializer : origin.model.graph.initializers)
      initializers[initializer.name] = &initializer;
    for (const Origin::State& state : origin.state) {
      files_[TensorAccess::identity(QuantizedAccess::own(quantized, state.tensor))] =
          initializers.at(state.initializer);
    }
  }

  void run() {
    nodes_ = std::exchange(graph_.nodes, {});
    std::vector<const Origin::Site*> sites(nodes_.size());
    for (const Origin::Site& site : origin_.sites) sites[site.node] = &site;
    for (std::size_t number = 0; number < nodes_.size(); ++number) {
      if (sites[number] != nullptr) {
        rewrite(*sites[number], sites);
      } else {
        graph_.nodes.push_back(nodes_[number]);
      }
    }
    for (std::size_t layer = 0; layer < written_.size(); ++layer) {
      if (!written_[layer] && is_quantized(layer)) {
        refused_.add(
            "a layer cannot be written quantized if it lies in an If or an Einsum, or if the inputs' values choose its "
            "weight; make it float32 in the recipe",
            layers_.index[layer].name);
      }
    }
    refused_.throw_if_any();
  }

 private:
  bool is_quantized(std::size_t layer) { return !layers_.slot(layer).settings.precision.is_float(); }
  bool is_any_quantized(const std::vector<std::size_t>& layers) {
    return std::any_of(layers.begin(), layers.end(), [&](std::size_t layer) { return is_quantized(layer); });
  }
  const TensorProto& file_of(std::size_t layer) const {
    return *files_.at(TensorAccess::identity(layers_.index[layer].source));
  }

  // The initializer that `name` is, or is a rearrangement of.
  std::string source_of(std::string name, std::size_t before) const {
    while (before-- > 0) {
      const NodeProto& node = nodes_[before];
      if (node.inputs.empty() || std::count(node.outputs.begin(), node.outputs.end(), name) == 0) continue;
      name = node.inputs[0];
    }
    return name;
  }

  // Those whose weight may be in this input of the node, in the order in which they run.
  std::vector<std::size_t> layers_at(const Origin::Site& site, std::size_t position) const {
    const NodeProto& node = nodes_[site.node];
    const std::string source = source_of(node.inputs[position], site.node);
    std::vector<std::size_t> found;
    for (std::size_t layer = 0; layer < layers_.index.size(); ++layer) {
      const Layer& known = layers_.index[layer];
      const bool is_table = known.geometry.kind == LayerKind::embedding;
      const bool comes_first = is_table || known.geometry.kind == LayerKind::matmul_left;
      if (known.module == site.module && is_table == (node.op == "Gather") && comes_first == (position == 0) &&
          file_of(layer).name == source) {
        found.push_back(layer);
      }
    }
    return found;
  }

  // Several nodes may read one parameter in different ways: in slices, or transposed. Each way is a layer.
  std::size_t layer_among(const std::vector<std::size_t>& found, const Origin::Site& site,
                          const std::vector<const Origin::Site*>& sites) {
    const std::size_t weight = site.weight;
    const auto way_of = [&](const NodeProto& node) {
      return text(node.op, integer_or(node, weight == 0 ? "transA" : "transB", 0), ' ', node.inputs[weight]);
    };
    const auto may_view = [&](const Origin::Site& other) { return other.viewed && other.module == site.module; };
    if (found.size() == 1 && std::none_of(origin_.sites.begin(), origin_.sites.end(), may_view)) return found[0];
    std::vector<std::string> ways;
    bool viewed = false;
    for (const Origin::Site* other : sites) {
      if (other == nullptr || other->module != site.module || layers_at(*other, other->weight) != found) continue;
      const std::string way = way_of(nodes_[other->node]);
      if (std::find(ways.begin(), ways.end(), way) == ways.end()) ways.push_back(way);
      viewed = viewed || other->viewed;
    }
    if (ways.size() == found.size()) {
      const auto own = std::find(ways.begin(), ways.end(), way_of(nodes_[site.node]));
      return found[static_cast<std::size_t>(own - ways.begin())];
    }
    if (found.size() == 1 && !viewed) return found[0];
    for (const std::size_t layer : found) {
      written_[layer] = true;
      refused_.add("the views of one weight cannot be told apart; make their layers float32 in the recipe",
                   layers_.index[layer].name);
    }
    return LayerIndex::kNone;
  }

  void rewrite(const Origin::Site& site, const std::vector<const Origin::Site*>& sites) {
    NodeProto node = nodes_[site.node];
    if (node.op == "LSTM" || node.op == "GRU" || node.op == "RNN") return rewrite_recurrent(site, std::move(node));
    const std::vector<std::size_t> found = layers_at(site, site.weight);
    const std::size_t layer = is_any_quantized(found) ? layer_among(found, site, sites) : LayerIndex::kNone;
    if (layer == LayerIndex::kNone || !is_quantized(layer)) return graph_.nodes.push_back(std::move(node));
    written_[layer] = true;
    const Layer& known = layers_.index[layer];
    out_.set_scope(known.name);
    if (site.viewed && known.view.numel() != known.source.numel()) {
      widened_.add("a weight that the graph slices by its inputs' shapes is written as calibration saw it", known.name);
    }
    if (node.op == "Gemm" && known.geometry.is_matmul()) return rewrite_gemm(site, layer, node);
    rewrite_layer(site, layer, std::move(node));
  }

  // One that is more than a linear layer is spelled out as it is run: a product, a factor and a sum.
  void rewrite_gemm(const Origin::Site& site, std::size_t layer, const NodeProto& node) {
    const Element type = file_of(layer).type;
    const auto operand = [&](std::size_t position, const char* transposed) {
      const Wire given = out_.existing(node.inputs[position], type);
      return std::string(integer_or(node, transposed, 0) != 0 ? out_.node("Transpose", {given}).name : given.name);
    };
    const auto times = [&](const std::string& name, float factor) {
      const Wire x = out_.existing(name, type);
      return factor == 1 ? x : out_.node("Mul", {x, out_.cast(out_.number(factor), type)});
    };
    const std::string product = out_.fresh_name(node.outputs[0]);
    rewrite_layer(site, layer, {"MatMul", {operand(0, "transA"), operand(1, "transB")}, {product}, {}, node.name});
    Wire result = times(product, real_or_one(node, "alpha"));
    const float beta = real_or_one(node, "beta");
    if (has_input(node, 2) && beta != 0) result = out_.node("Add", {result, times(node.inputs[2], beta)});
    out_.alias(result, node.outputs[0]);
  }

  void rewrite_layer(const Origin::Site& site, std::size_t layer, NodeProto node) {
    const std::string& name = layers_.index[layer].name;
    const IntegerForm& form = *layers_.form(layer);
    const Element type = file_of(layer).type;
    const auto means_constant = [&](const Tensor& means) { return out_.constant(dotted(name, "column_means"), means); };
    if (form.geometry.kind == LayerKind::embedding) {
      const Wire rows = qdq_.rows(name, *form.weights, out_.existing(node.inputs[1], Element::i64));
      Wire scaled = times_factors(name, rows, form, {form.geometry.depth()});
      if (form.column_means.defined()) scaled = out_.node("Add", {scaled, means_constant(form.column_means)});
      return out_.alias(out_.cast(scaled, type), node.outputs[0]);
    }
    if (!form.column_means.defined()) return rewrite_product(site, layer, std::move(node));

    const Wire x = out_.cast(out_.existing(node.inputs[1 - site.weight], type), Element::f32);
    const Wire means = means_constant(unsqueeze(form.column_means, 1));
    const Wire common = out_.cast(out_.node("MatMul", {x, means}), type);
    const std::string result = node.outputs[0];
    const std::string centred = node.outputs[0] = out_.fresh_name(result);
    rewrite_product(site, layer, std::move(node));
    out_.alias(out_.node("Add", {out_.existing(centred, type), common}), result);
  }

  void rewrite_product(const Origin::Site& site, std::size_t layer, NodeProto node) {
    const std::string& name = layers_.index[layer].name;
    const IntegerForm& form = *layers_.form(layer);
    const Element type = file_of(layer).type;
    const AttributeProto* kernel = node.find("kernel_shape");
    const std::vector<std::int64_t>& dims = file_of(layer).dims;
    std::vector<std::int64_t> window;
    if (node.op == "Conv")
      window = kernel != nullptr ? kernel->integers : decltype(window)(dims.begin() + 2, dims.end());
    const bool one_dimensional = window.size() == 1;
    if (window.size() == 3 && (form.input_factors.defined() || form.input.mode == InputQuantization::Mode::dynamic)) {
      return refused_.add("a convolution over three axes cannot be written with smoothing or a dynamic range", name);
    }
    std::string& input = node.inputs[1 - site.weight];
    input = out_.cast(rounded_input_of(name, form, out_.existing(input, type), one_dimensional), type).name;
    if (form.weights != nullptr) {
      const bool as_columns = form.geometry.kind == LayerKind::linear && integer_or(node, "transB", 0) == 0;
      Wire values = as_columns ? qdq_.matrix(name, *form.weights, true) : qdq_.weight(name, form, one_dimensional);
      if (window.size() == 3)
        values = out_.reshape(values, {form.geometry.rows(), -1, window[0], window[1], window[2]});
      node.inputs[site.weight] = out_.cast(values, type).name;
    }
    if (!form.bias_offset.defined()) return graph_.nodes.push_back(std::move(node));
    append_with_offset(site, name, form, std::move(node), type);
  }

  Wire rounded_input_of(const std::string& name, const IntegerForm& form, Wire x, bool one_dimensional) {
    if (!form.input_factors.defined() && form.input.mode == InputQuantization::Mode::none) return x;
    const LayerGeometry& geometry = form.geometry;
    const int rank = std::max(geometry.weight_shape.rank(), 2);
    Shape spread = geometry.over_input(rank);
    std::vector<std::int64_t> axes = axes_in(geometry.dynamic_axes(rank), rank);
    if (one_dimensional) {
      spread = {geometry.input_channels(), 1};
      axes = {-2, -1};
    }
    return qdq_.rounded(name, times_factors(name, out_.cast(x, Element::f32), form, spread), form.input, axes);
  }

  Wire times_factors(const std::string& name, const Wire& x, const IntegerForm& form, const Shape& spread) {
    if (!form.input_factors.defined()) return x;
    return out_.node("Mul", {x, out_.constant(dotted(name, "input_factors"), reshape(form.input_factors, spread))});
  }

  Wire offset_constant(const std::string& name, const Tensor& offset, Element type) {
    return out_.constant(dotted(name, "bias_offset"), type, dims_of(offset.shape()), bytes_as(offset, type));
  }

  void add_to_bias(NodeProto& node, std::size_t position, const Wire& offset) {
    const Wire sum = has_input(node, position)
                         ? out_.node("Add", {out_.existing(node.inputs[position], offset.type), offset})
                         : offset;
    node.inputs.resize(std::max(node.inputs.size(), position + 1));
    node.inputs[position] = sum.name;
  }

  // Into the bias where there is one, so that the sums round as they do here.
  void append_with_offset(const Origin::Site& site, const std::string& name, const IntegerForm& form, NodeProto node,
                          Element type) {
    if (node.op != "MatMul") {
      add_to_bias(node, 2, offset_constant(name, form.bias_offset, type));
      return graph_.nodes.push_back(std::move(node));
    }
    const Shape spread =
        form.geometry.kind == LayerKind::linear ? form.bias_offset.shape() : form.geometry.over_result(2);
    const Wire offset = offset_constant(name, reshape(form.bias_offset, spread), type);
    const std::string result = node.outputs[0];
    if (site.bias_node != Origin::kNone) {
      NodeProto& sum = nodes_[site.bias_node];
      const std::size_t bias = sum.inputs[0] == result ? 1 : 0;
      if (is_initializer(sum.inputs[bias])) {
        add_to_bias(sum, bias, offset);
        return graph_.nodes.push_back(std::move(node));
      }
    }
    node.outputs[0] = out_.fresh_name(result);
    graph_.nodes.push_back(node);
    out_.alias(out_.node("Add", {out_.existing(node.outputs[0], type), offset}), result);
  }

  bool is_initializer(const std::string& name) const {
    return std::any_of(graph_.initializers.begin(), graph_.initializers.end(),
                       [&](const TensorProto& initializer) { return initializer.name == name; });
  }

  // A layer's part of a recurrent node's weights, [rows, depth], with the input factors in it.
  Wire recurrent_part(std::size_t layer, Tensors& offsets) {
    const Layer& known = layers_.index[layer];
    const IntegerForm plain{known.geometry, {}, nullptr};
    const IntegerForm& form = is_quantized(layer) ? *layers_.form(layer) : plain;
    written_[layer] = true;
    out_.set_scope(known.name);
    if (form.input.mode != InputQuantization::Mode::none) {
      widened_.add("ONNX's recurrent ops have no quantized inputs, so those are widened to float", known.name);
    }
    offsets.push_back(form.bias_offset.defined() ? form.bias_offset.to(Device::cpu()) : zeros({known.geometry.rows()}));
    if (form.weights == nullptr) return out_.constant(dotted(known.name, "weight"), known.matrix());
    return times_factors(known.name, qdq_.matrix(known.name, *form.weights, false), form, {known.geometry.depth()});
  }

  // The node's weights, of the input and of the state, are [directions, gates, depth]. Its bias has both halves.
  void rewrite_recurrent(const Origin::Site& site, NodeProto node) {
    Tensors halves(2);
    Element type = Element::f32;
    bool has_offset = false;
    for (const std::size_t position : {1U, 2U}) {
      const std::vector<std::size_t> found = layers_at(site, position);
      if (!is_any_quantized(found)) continue;
      std::vector<Wire> parts;
      Tensors offsets;
      for (const std::size_t layer : found) {
        parts.push_back(recurrent_part(layer, offsets));
        has_offset = has_offset || layers_.slot(layer).settings.corrects_bias();
      }
      const std::string direction = node.find("direction") != nullptr ? node.find("direction")->strings[0] : "";
      const std::int64_t directions = direction == "bidirectional" ? 2 : 1;
      const Wire rows = parts.size() == 1 ? parts[0] : out_.node("Concat", parts, {{"axis", 0}});
      type = file_of(found[0]).type;
      node.inputs[position] =
          out_.cast(out_.reshape(rows, {directions, -1, layers_.index[found[0]].geometry.depth()}), type).name;
      halves[position - 1] = reshape(concat(offsets, 0), {directions, -1});
    }
    if (has_offset) {
      for (std::size_t half = 0; half < 2; ++half) {
        if (!halves[half].defined()) halves[half] = zeros_like(halves[1 - half]);
      }
      add_to_bias(node, 3, offset_constant(node.name, concat(halves, 1), type));
    }
    graph_.nodes.push_back(std::move(node));
  }

  const Origin& origin_;
  QuantizedLayers& layers_;
  GraphProto& graph_;
  Writer out_;
  QdqWriter qdq_;
  Findings& widened_;
  Findings refused_;
  std::vector<NodeProto> nodes_;
  std::vector<bool> written_;
  std::map<const Handle*, const TensorProto*> files_;
};

}  // namespace

ModelProto rewritten_model(const OnnxModel& loaded, QuantizedModel* quantized, Findings& widened) {
  const Origin& origin = origin_of(loaded);
  ModelProto model = origin.model;
  if (quantized != nullptr) {
    QuantizedAccess::layers(*quantized).require_complete("save_onnx");
    LayerRewriter(origin, *quantized, model.graph, widened).run();
    raise_opset(model);
  }
  remove_unused(model.graph);

  std::map<std::string, const Origin::State*> states;
  for (const Origin::State& state : origin.state) states[state.initializer] = &state;
  for (TensorProto& initializer : model.graph.initializers) {
    const auto found = states.find(initializer.name);
    if (found == states.end()) continue;
    const Origin::State& state = *found->second;
    const Tensor& tensor = quantized != nullptr ? QuantizedAccess::own(*quantized, state.tensor) : state.tensor;
    if (is_placeholder(tensor)) {
      fail("save_onnx: the graph reads \"", initializer.name, "\" as floats, which the model no longer has; ",
           "save it before convert()");
    }
    initializer.data = bytes_as(state.transposed ? transpose(tensor, 0, 1) : tensor, initializer.type);
  }
  return model;
}

}  // namespace torshq::detail::onnx::exporting
