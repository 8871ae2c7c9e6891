// Standard ops in ONNX. Most are written as they are; those that the importer fused are spelled out again.
#include <algorithm>

#include "graph/node_call.hpp"
#include "graph/spelled_attention.hpp"
#include "onnx/export/translation.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/views.hpp"

namespace torshq::detail::onnx::exporting {
namespace {

class StandardExport {
 public:
  StandardExport(GraphExport& whole, const Node& node)
      : whole_(whole), out_(whole.out), node_(node), layers_(whole.layers_of(node)) {
    for (const Slot slot : node.inputs) inputs_.push_back(whole.wire(slot));
    written_ = {node.standard->name, {}, {}, {node.attributes.begin(), node.attributes.end()}, node.name};
  }

  std::vector<Wire> results() {
    if (node_.is("LSTM") || node_.is("GRU") || node_.is("RNN")) return recurrent();
    if (node_.is("Einsum") && layers_.size() == 1 && node_.inputs.size() == 2 &&
        is_einsum_layer(whole_.graph, node_, *layers_[0]))
      return {translate_einsum_layer(whole_, node_, *layers_[0])};
    const bool slides = node_.is("Conv") || node_.is("ConvTranspose");
    const bool takes_layer =
        node_.is(":linear") || slides || node_.is("Gather") || node_.is("MatMul") || node_.is("Gemm");
    if (layers_.size() > (takes_layer ? 1 : 0)) return refused(kUnwritableLayer);
    const LayerUse* use = layers_.empty() ? nullptr : layers_[0];
    if (node_.is(":linear")) {
      return {whole_.qdq.linear(use, input(0), node_.integer_or("matrices", 0) != 0, input(1),
                                node_.integer_or("transposed", 0) != 0, input(2))};
    }
    if (use != nullptr && node_.is("Gather")) return {out_.cast(whole_.qdq.embedded(*use, input(1)), input(0).type)};
    if (use != nullptr) return slides ? convolution(*use) : std::vector<Wire>{product(*use)};
    if (node_.is(":rounded")) {
      const std::vector<GraphValue>& constants = whole_.graph.constants;
      const Grid grid = {constants[node_.inputs[1]].tensor, constants[node_.inputs[2]].tensor};
      return {whole_.qdq.to_bytes_and_back(input(0), grid)};
    }
    if (node_.is(":guard")) {
      whole_.guard(input(0), input(1), input(2));
      return {};
    }
    if (node_.is("If")) return branches();
    if (node_.has_body()) return loop();
    if (node_.is(":arguments") || node_.is(":results")) return node_.is(":results") ? std::vector<Wire>() : arguments();
    const Wire spelled = spelled_out();
    return spelled.present() ? std::vector<Wire>{spelled} : as_it_is();
  }

 private:
  Wire input(std::size_t position) const { return position < inputs_.size() ? inputs_[position] : Wire(); }
  Wire number(double value) const { return out_.cast(out_.number(value), input(0).type); }

  std::vector<Wire> refused(const char* cause) const {
    for (const LayerUse* use : layers_) whole_.refused.add(cause, use->name);
    return std::vector<Wire>(node_.outputs.size(), out_.number(0));
  }

  Element result_type(std::size_t output) const {
    const auto named =
        static_cast<Element>(node_.integer_or("to", node_.integer_or("output_dtype", node_.integer_or("dtype", 0))));
    if (named != Element::undefined) return named == Element::f64 ? Element::f32 : named;
    if (node_.is("QuantizeLinear")) return input(2).present() ? input(2).type : Element::u8;
    if (node_.is("ConstantOfShape")) return input(1).present() ? input(1).type : Element::f32;
    if (node_.is("DynamicQuantizeLinear")) return output == 1 ? Element::f32 : Element::u8;
    if (node_.is("OptionalHasElement") || (output == 1 && node_.is("Dropout"))) return Element::boolean;
    if (node_.is("NonZero") || node_.is("NonMaxSuppression") || node_.is("SequenceLength") ||
        (output > 0 && (node_.is("TopK") || node_.is("MaxPool") || node_.is("Unique"))))
      return Element::i64;
    if (inputs_.empty()) return Element::f32;
    return output > 0 && node_.is("LayerNormalization") ? Element::f32 : type_given_by(written_.op, inputs_);
  }

  std::vector<Wire> as_it_is() {
    if (node_.is("Identity")) return {input(0)};
    std::vector<Element> types;
    while (types.size() < node_.outputs.size()) types.push_back(result_type(types.size()));
    while (types.size() > 1 && node_.outputs[types.size() - 1] == kNoSlot && !node_.is("Split")) types.pop_back();
    // Doubles are held as floats, and so are the constants that they meet.
    if (node_.is("Cast")) written_.attributes = {Attribute::of_integer("to", static_cast<std::int64_t>(types[0]))};
    if (node_.is("ConstantOfShape") && input(1).present()) {
      AttributeProto& value = written_.attributes.emplace_back(Attribute{"value", Attribute::Kind::tensor});
      const Tensor filler = tensor_on(Device::cpu(), whole_.graph.constants[node_.inputs[1]]);
      value.tensor = std::make_shared<TensorProto>(TensorProto{"value", types[0], {1}, bytes_as(filler, types[0])});
      inputs_.pop_back();
    }
    return out_.append(written_, inputs_, types);
  }

  std::vector<Wire> branches() {
    std::vector<Element> types;
    for (std::size_t branch = 0; branch < 2; ++branch) {
      const GraphProto inner = out_.branch([&] {
        whole_.write(node_.branches[branch]);
        std::vector<Wire> given;
        for (const Slot slot : node_.outputs) {
          // One that nothing reads has been dropped from the branches.
          const auto gives_it = [&](const Node& inside) {
            return std::count(inside.outputs.begin(), inside.outputs.end(), slot) != 0;
          };
          const bool is_given = std::any_of(node_.branches[branch].begin(), node_.branches[branch].end(), gives_it);
          given.push_back(is_given ? whole_.wire(slot) : out_.number(0));
        }
        return given;
      });
      for (std::size_t output = types.size(); output < inner.outputs.size(); ++output)
        types.push_back(inner.outputs[output].type);
      written_.attributes.push_back(AttributeProto::of_graph(branch == 0 ? "then_branch" : "else_branch", inner));
    }
    return out_.append(written_, inputs_, types);
  }

  // The loop that is being written has named them.
  std::vector<Wire> arguments() const { return std::exchange(whole_.arguments, {}); }

  std::vector<Wire> loop() {
    const std::vector<Node>& body = node_.branches[0];
    const std::size_t flags = node_.is("Loop") ? 1 : 0;
    std::vector<ValueInfo> formal;
    std::vector<Element> types;
    for (std::size_t at = 0; at < body.front().outputs.size(); ++at) {
      const bool is_own = at < 2 * flags;
      const Element type = !is_own ? input(at).type : at == 0 ? Element::i64 : Element::boolean;
      // The rest may be sequences, and take their types from the node's inputs.
      formal.push_back({out_.fresh_name("argument"), is_own ? type : Element::undefined, is_own});
      whole_.arguments.push_back(out_.existing(formal.back().name, type));
    }
    GraphProto inner = out_.branch([&] {
      whole_.write(body);
      std::vector<Wire> given;
      for (const Slot slot : body.back().inputs) given.push_back(whole_.wire(slot));
      return given;
    });
    inner.inputs = std::move(formal);
    for (std::size_t at = flags; at < inner.outputs.size(); ++at)
      types.push_back(std::exchange(inner.outputs[at].type, Element::undefined));
    written_.attributes.push_back(AttributeProto::of_graph("body", std::move(inner)));
    inputs_.resize(std::max(inputs_.size(), 2 * flags));
    return out_.append(written_, inputs_, types);
  }

  Wire last_axis_mean(const Wire& x) const {
    return whole_.opset >= 18 ? out_.node("ReduceMean", {x, out_.integers({-1})})
                              : out_.node("ReduceMean", {x}, {{"axes", Shape{-1}}});
  }

  Wire affine(const Wire& y) const {
    return out_.plus(input(1).present() ? out_.node("Mul", {y, input(1)}) : y, input(2));
  }

  // Absent for an op that the opset has.
  Wire spelled_out() const {
    const Wire x = input(0);
    if (node_.is("Swish") && node_.real_or("alpha", 1) == 1) return out_.formula("Mul(a, Sigmoid(a))", {x});
    if (node_.is("HardSwish") && whole_.opset < 14)
      return out_.node("Mul", {x, out_.node("HardSigmoid", {x}, {{"alpha", 1.0F / 6}})});
    if (node_.is("Gelu") && whole_.opset < 20) {
      const Wire curve = node_.find("approximate") == nullptr
                             ? out_.formula("Erf(Div(a, b))", {x, number(1.4142135623730951)})
                             : out_.formula("Tanh(Mul(Add(a, Mul(Mul(Mul(a, a), a), b)), c))",
                                            {x, number(0.044715), number(0.7978845608028654)});
      return out_.formula("Mul(Mul(a, Add(b, c)), d)", {x, curve, number(1), number(0.5)});
    }
    const float epsilon = node_.real_or("epsilon", 1e-5F);
    if (node_.is("LayerNormalization") && (whole_.opset < 17 || !input(1).present())) {
      const Wire centered = out_.node("Sub", {x, last_axis_mean(x)});
      const Wire variance = last_axis_mean(out_.node("Pow", {centered, number(2)}));  // which runtimes fuse
      return affine(out_.formula("Div(a, Sqrt(Add(b, c)))", {centered, variance, number(epsilon)}));
    }
    if (node_.is(":grouped")) {
      const std::int64_t groups = node_.integer_or("num_groups", 1);
      const auto filled = [&](float value) {
        return out_.cast(out_.reals(std::vector<float>(static_cast<std::size_t>(groups), value)), x.type);
      };
      const Wire normalized = out_.node(
          "InstanceNormalization", {out_.reshape(x, {0, groups, -1}), filled(1), filled(0)}, {{"epsilon", epsilon}});
      return affine(out_.node("Reshape", {normalized, input(3)}));
    }
    return node_.is(":attention") ? spelled_attention() : Wire();
  }

  Wire spelled_attention() const {
    const auto product = [&](const char* attribute, const Wire& left, const Wire& right) {
      const Attribute* equation = node_.find(attribute);
      if (equation == nullptr) return out_.node("MatMul", {left, right});
      return out_.node("Einsum", {left, right}, {{"equation", equation->strings[0].c_str()}});
    };
    // The file's casts are gone: where its types differ, the scores are f32.
    Element type = input(0).type;
    for (const Wire& given : inputs_) {
      const bool is_float = given.present() && given.type != Element::boolean && given.type != Element::i64;
      if (is_float && given.type != type) type = Element::f32;
    }
    const auto typed = [&](double value) { return out_.cast(out_.number(value), type); };
    Wire scores = out_.cast(product("scores_equation", input(0), input(1)), type);
    if (const float scale = node_.real_or("scale", 1); scale != 1) scores = out_.node("Mul", {scores, typed(scale)});
    for (const MaskingStep& step : masking_steps_of(node_)) {
      if (step.kind == MaskingStep::kReshape) {
        scores = out_.node("Reshape", {scores, input(step.input)});
      } else if (step.reshapes()) {
        scores = out_.node("Reshape", {scores, input(step.input)}, {{"allowzero", 1}});
      } else if (step.kind == MaskingStep::kAdd) {
        scores = out_.plus(scores, out_.cast(input(step.input), type));
      } else {
        scores = out_.formula(step.kind == MaskingStep::kFillWhere ? "Where(a, b, c)" : "Where(a, c, b)",
                              {input(step.input), out_.cast(input(step.input + 1), type), scores});
      }
    }
    Wire weights = out_.node("Softmax", {scores}, {{"axis", node_.integer_or("axis", -1)}});
    if (node_.integer_or("guarded", 0) != 0) weights = out_.formula("Where(IsNaN(a), b, a)", {weights, typed(0)});
    return product("values_equation", out_.cast(weights, input(2).type), input(2));
  }

  std::vector<Wire> convolution(const LayerUse& use) {
    const IntegerForm& form = *use.form;
    const Attribute* kernel = node_.find("kernel_shape");
    const Shape whole = peek_shape(use.weight);
    const Integers window = kernel != nullptr ? kernel->integers : Integers(whole.begin() + 2, whole.end());
    if (window.size() == 3 && (form.input_factors.defined() || form.input.mode == InputQuantization::Mode::dynamic)) {
      return refused("a convolution over three axes cannot be written with smoothing or a dynamic range");
    }
    const Element type = input(0).type;
    inputs_[0] = whole_.qdq.layer_input(use, input(0), 4, window.size() == 1);
    if (form.weights != nullptr) {
      Wire values = whole_.qdq.weight(use.name, form, window.size() == 1);
      if (window.size() == 3)
        values = out_.reshape(values, {form.geometry.rows(), -1, window[0], window[1], window[2]});
      inputs_[1] = out_.cast(values, type);
    }
    const Wire bias = whole_.qdq.corrected_bias(use, input(2), {form.geometry.rows()}, type);
    inputs_.resize(2);
    if (bias.present()) inputs_.push_back(bias);
    return as_it_is();
  }

  // A Gemm that is more than a linear layer is spelled out as it is run: a product, a factor and a sum.
  Wire product(const LayerUse& use) const {
    const LayerGeometry& geometry = use.form->geometry;
    const auto operand = [&](std::size_t position) {
      return node_.integer_or(position == 0 ? "transA" : "transB", 0) != 0 ? out_.node("Transpose", {input(position)})
                                                                           : input(position);
    };
    const auto times = [&](const Wire& x, float factor) {
      return factor == 1 ? x : out_.node("Mul", {x, number(factor)});
    };
    const Wire y = whole_.qdq.product(use, operand(geometry.input_position()),
                                      std::max(geometry.weight_shape.rank(), 2), operand(geometry.weight_position()));
    const float beta = node_.real_or("beta", 1);
    return out_.plus(times(y, node_.real_or("alpha", 1)),
                     input(2).present() && beta != 0 ? times(input(2), beta) : Wire());
  }

  // The weights [directions, gates, depth] at this input, from their layers' parts, with the input factors in them.
  // Gives the bias offsets.
  Tensor recurrent_weights(std::size_t position, std::int64_t directions) {
    const Tensor& floats = whole_.graph.constants[node_.inputs[position]].tensor;
    std::map<std::int64_t, const LayerUse*> by_offset;
    for (const LayerUse* use : layers_) {
      if (use->weight.is_same(floats)) by_offset[use->view.offset] = use;
    }
    if (by_offset.empty()) return {};
    const std::int64_t depth = floats.size(-1), rows = floats.numel() / depth;
    Tensor offsets = zeros({rows});
    std::vector<Wire> parts;
    std::int64_t next = 0;
    const auto add_floats_up_to = [&](std::int64_t row) {
      if (row > next)
        parts.push_back(out_.constant("/constant", slice(reshape(floats, {rows, depth}), 0, next, row).to(DType::f32)));
      next = row;
    };
    for (const auto& [offset, use] : by_offset) {
      const IntegerForm& form = *use->form;
      if (form.input.mode != InputQuantization::Mode::none) {
        whole_.widened.add("ONNX's recurrent ops have no quantized inputs, so those are widened to float", use->name);
      }
      if (form.weights == nullptr) continue;
      add_floats_up_to(offset / depth);
      parts.push_back(whole_.qdq.times_factors(*use, whole_.qdq.recurrent_matrix(use->name, form), {depth}));
      if (form.bias_offset.defined()) offsets = slice_update(offsets, form.bias_offset.to(Device::cpu()), 0, next);
      has_offsets_ = has_offsets_ || form.bias_offset.defined();
      next += form.geometry.rows();
    }
    add_floats_up_to(rows);
    const Wire all = parts.size() == 1 ? parts[0] : out_.node("Concat", parts, {{"axis", 0}});
    inputs_[position] = out_.cast(out_.reshape(all, {directions, -1, depth}), input(0).type);
    return reshape(offsets, {directions, -1});
  }

  // Its bias has a half for the input and a half for the state.
  std::vector<Wire> recurrent() {
    const Attribute* direction = node_.find("direction");
    const std::int64_t directions = direction != nullptr && direction->strings[0] == "bidirectional" ? 2 : 1;
    for (const LayerUse* use : layers_) {
      const auto holds_it = [&](std::size_t position) {
        return whole_.graph.constants[node_.inputs[position]].tensor.is_same(use->weight);
      };
      if (!holds_it(1) && !holds_it(2)) return refused(kUnwritableLayer);
    }
    const Tensor first = recurrent_weights(1, directions), second = recurrent_weights(2, directions);
    if (has_offsets_) {
      const Tensor both =
          concat({first.defined() ? first : zeros_like(second), second.defined() ? second : zeros_like(first)}, 1);
      inputs_.resize(std::max<std::size_t>(inputs_.size(), 4));
      inputs_[3] = out_.plus(out_.cast(out_.constant("/bias_offset", both), input(0).type), input(3));
    }
    return as_it_is();
  }

  GraphExport& whole_;
  Writer& out_;
  const Node& node_;
  std::vector<const LayerUse*> layers_;
  std::vector<Wire> inputs_;
  NodeProto written_;
  bool has_offsets_ = false;
};

}  // namespace

std::vector<Wire> translate_standard(GraphExport& whole, const Node& node) {
  return StandardExport(whole, node).results();
}

}  // namespace torshq::detail::onnx::exporting
