// Each pattern replaces the last step of what it has matched. The others die, unless something else reads them.
#include <algorithm>
#include <cmath>

#include "graph/spelled_attention.hpp"
#include "onnx/import/importer.hpp"

namespace torshq::detail::onnx {
namespace {

class PatternMatcher {
 public:
  using Entry = Translation::Entry;

  explicit PatternMatcher(Translation& translation) : in_(translation) {}

  void match(Entry& entry) const {
    if (entry.is("MatMul") || entry.is("Gemm")) match_linear(entry);
    if (entry.is("MatMul") || entry.is("Einsum")) match_attention(entry);
    if (entry.is("Where")) drop_expansion(entry);
    if (entry.is("Mul")) match_activation(entry);
    if (entry.is("Div")) match_layer_norm(entry);
    if (entry.is("Reshape")) match_group_norm(entry);
    if (entry.is("Sub")) match_log_softmax(entry);
    for (std::size_t side = 0; side < 2; ++side) {
      if (entry.is("Add")) absorb(entry, side, ":linear", 2);
      for (const char* norm : {"LayerNormalization", ":grouped"}) {
        if (entry.is("Mul") || entry.is("Add")) absorb(entry, side, norm, entry.is("Mul") ? 1 : 2);
      }
    }
  }

 private:
  // A number times some values.
  struct Product {
    double factor = 1;
    std::vector<Slot> terms;

    bool is(double expected, const std::vector<Slot>& others) const {
      return is_near(factor, expected) && terms == others;
    }
  };

  static bool is_near(std::optional<double> value, double expected) {
    return value && std::fabs(*value - expected) <= 1e-5 * std::fabs(expected);
  }
  static void replace(Entry& entry, const char* op, std::vector<Slot> inputs, Attributes attributes = {}) {
    entry.step.standard = find_standard_op(op);
    entry.step.inputs = std::move(inputs);
    entry.step.attributes = std::move(attributes);
  }

  std::optional<double> number(Slot slot) const {
    const Numbers* known = in_.graph.constants[slot].known.get();
    if (known == nullptr || !known->shape.empty() || !is_floating(known->dtype)) return std::nullopt;
    return known->values[0].real();
  }
  bool is_float_of_rank(Slot slot, int rank) const {
    return in_.is_float_constant(slot) && in_.constant_shape(slot).rank() == rank;
  }
  // The first input of the op that gives the slot, or kNoSlot. So a chain of these ends in kNoSlot if any link fails.
  Slot argument(Slot slot, const char* op, std::size_t position = 0) const {
    const Entry* entry = in_.producer(slot, op);
    return entry != nullptr ? entry->step.input(position) : kNoSlot;
  }
  // x, if the slot is x + a number, which is stored.
  Slot addend(Slot slot, std::optional<double>& added) const {
    for (std::size_t side = 0; side < 2; ++side) {
      added = number(argument(slot, "Add", side));
      if (added) return argument(slot, "Add", 1 - side);
    }
    return kNoSlot;
  }

  void gather_factors(Slot slot, Product& product, int depth) const {
    const auto through = [&](const char* op) { return depth < 4 ? in_.sole_producer(slot, op) : nullptr; };
    if (const std::optional<double> value = number(slot)) {
      product.factor *= *value;
    } else if (const Entry* times = through("Mul")) {
      for (const Slot input : times->step.inputs) gather_factors(input, product, depth + 1);
    } else if (const Entry* over = through("Div"); over != nullptr && number(over->step.inputs[1])) {
      product.factor /= number(over->step.inputs[1]).value_or(1);
      gather_factors(over->step.inputs[0], product, depth + 1);
    } else if (const Entry* power = through("Pow"); power != nullptr && number(power->step.inputs[1]) == 3.0) {
      product.terms.insert(product.terms.end(), 3, power->step.inputs[0]);
    } else {
      product.terms.push_back(slot);
    }
  }
  Product product_of(const std::vector<Slot>& factors) const {
    Product product;
    for (const Slot slot : factors) gather_factors(slot, product, 0);
    return product;
  }

  void match_linear(Entry& entry) const {
    Node& step = entry.step;
    Slot weight = step.inputs[1];
    if (!is_float_of_rank(weight, 2)) return;
    bool transposed = step.integer_or("transB", 0) == 0;
    const Slot bias = step.input(2);
    if (step.integer_or("transA", 0) != 0 || step.real_or("alpha", 1) != 1 || step.real_or("beta", 1) != 1) return;
    if (bias != kNoSlot && !is_bias_of(bias, weight, transposed)) return;
    // The weight behind a transpose keeps its name, and stays tied to its other uses.
    if (const Entry* turned = in_.producer(weight, "Transpose")) {
      const Attribute* order = turned->step.find("perm");
      transposed = transposed != (order == nullptr || axis_among(order->integers[0], 2) == 1);
      weight = turned->step.inputs[0];
    }
    replace(entry, ":linear", {step.inputs[0], weight, bias},
            {Attribute::of_integer("transposed", transposed ? 1 : 0),
             Attribute::of_integer("matrices", entry.is("Gemm") && in_.graph.opset < 29 ? 1 : 0)});
  }
  bool is_bias_of(Slot bias, Slot weight, bool transposed) const {
    return is_float_of_rank(bias, 1) && in_.constant_shape(bias)[0] == in_.constant_shape(weight)[transposed ? 1 : 0];
  }

  // Makes the constant on one side of an Add or a Mul the input `position` of the op on the other.
  void absorb(Entry& entry, std::size_t side, const char* op, std::size_t position) const {
    const Entry* inner = in_.sole_producer(entry.step.inputs[side], op);
    const Slot extra = entry.step.inputs[1 - side];
    if (inner == nullptr || inner->step.outputs.size() != 1 || !in_.is_float_constant(extra)) return;
    if (in_.constant_shape(extra).empty() || (!inner->is(":grouped") && !is_float_of_rank(extra, 1))) return;
    if (inner->step.input(position) != kNoSlot || inner->step.input(2) != kNoSlot) return;
    if (inner->is(":linear") && !is_bias_of(extra, inner->step.inputs[1], is_transposed(inner->step))) return;
    Entry whole = *inner;
    if (whole.step.inputs.size() < 3) whole.step.inputs.resize(3, kNoSlot);
    whole.step.inputs[position] = extra;
    whole.step.outputs = entry.step.outputs;
    entry = std::move(whole);
  }

  // x + 0.044715 x^3
  bool is_gelu_cubic(Slot slot, Slot x) const {
    const Slot a = argument(slot, "Add"), b = argument(slot, "Add", 1);
    return (a == x || b == x) && product_of({a == x ? b : a}).is(0.044715, {x, x, x});
  }

  void match_activation(Entry& entry) const {
    const Product product = product_of(entry.step.inputs);
    for (std::size_t side = 0; side < 2 && product.terms.size() == 2; ++side) {
      const Slot x = product.terms[side], gate = product.terms[1 - side];
      if (product.factor == 1 && argument(gate, "Sigmoid") == x) return replace(entry, "Swish", {x});
      if (const Entry* hard = in_.producer(gate, "HardSigmoid");
          hard != nullptr && product.factor == 1 && hard->step.inputs[0] == x &&
          is_near(hard->step.real_or("alpha", 0), 1.0 / 6) && hard->step.real_or("beta", 0.5F) == 0.5F) {
        return replace(entry, "HardSwish", {x});
      }
      std::optional<double> one;
      const Slot curve = addend(gate, one);
      if (product.factor != 0.5 || one != 1.0) continue;
      if (product_of({argument(curve, "Erf")}).is(std::sqrt(0.5), {x})) return replace(entry, "Gelu", {x});
      const Product inner = product_of({argument(curve, "Tanh")});
      if (is_near(inner.factor, 0.7978845608) && inner.terms.size() == 1 && is_gelu_cubic(inner.terms[0], x)) {
        return replace(entry, "Gelu", {x}, {Attribute::of_string("approximate", "tanh")});
      }
    }
  }

  // The axis along which this op has reduced to give the slot, if there is just one and it has been kept.
  std::optional<std::int64_t> reduced_axis(Slot slot, const char* op) const {
    const Entry* entry = in_.producer(slot, op);
    if (entry == nullptr || entry->step.integer_or("keepdims", 1) == 0) return std::nullopt;
    const Attribute* listed = entry->step.find("axes");
    const Numbers* given = in_.graph.constants[entry->step.input(1)].known.get();
    if (given != nullptr && given->values.size() == 1) return given->values[0].integer();
    if (entry->step.input(1) != kNoSlot || listed == nullptr || listed->integers.size() != 1) return std::nullopt;
    return listed->integers[0];
  }
  // x, if the slot is its mean along the last axis.
  Slot averaged(Slot slot) const {
    return reduced_axis(slot, "ReduceMean") == -1 ? argument(slot, "ReduceMean") : kNoSlot;
  }

  bool is_known_within(Slot slot, double lo, double hi) const {
    const Numbers* known = in_.graph.constants[slot].known.get();
    return known != nullptr && std::all_of(known->values.begin(), known->values.end(),
                                           [&](Scalar value) { return value.real() >= lo && value.real() <= hi; });
  }

  // An instance normalization, with no weights of its own, of x as [n, groups, rest].
  void match_group_norm(Entry& entry) const {
    const Entry* inner = in_.sole_producer(entry.step.inputs[0], "InstanceNormalization");
    if (inner == nullptr || !is_known_within(inner->step.inputs[1], 1, 1) ||
        !is_known_within(inner->step.inputs[2], 0, 0))
      return;
    const Slot grouped = inner->step.inputs[0], x = argument(grouped, "Reshape");
    const Numbers* shape = in_.graph.constants[argument(grouped, "Reshape", 1)].known.get();
    if (shape == nullptr || shape->values.size() != 3 || shape->values[0].real() != 0 || shape->values[1].integer() < 1)
      return;
    const Slot restored = entry.step.inputs[1];
    if (argument(restored, "Shape") != x && !is_known_within(restored, 1, HUGE_VAL)) return;
    entry.source = inner->source;
    entry.step.label = inner->step.label;
    entry.step.attributes = inner->step.attributes;
    entry.step.attributes.push_back(Attribute::of_integer("num_groups", shape->values[1].integer()));
    replace(entry, ":grouped", {x, kNoSlot, kNoSlot, restored}, entry.step.attributes);
  }

  // x - log(sum(exp(x)))
  void match_log_softmax(Entry& entry) const {
    const Slot x = entry.step.inputs[0], total = argument(entry.step.inputs[1], "Log");
    const std::optional<std::int64_t> axis = reduced_axis(total, "ReduceSum");
    if (!axis || argument(argument(total, "ReduceSum"), "Exp") != x) return;
    if (in_.graph.opset >= 13 || axis == -1) replace(entry, "LogSoftmax", {x}, {Attribute::of_integer("axis", *axis)});
  }

  void match_layer_norm(Entry& entry) const {
    const Slot centered = entry.step.inputs[0], x = argument(centered, "Sub");
    std::optional<double> epsilon;
    const Slot squares = averaged(addend(argument(entry.step.inputs[1], "Sqrt"), epsilon));
    const bool is_square = (argument(squares, "Pow") == centered && number(argument(squares, "Pow", 1)) == 2.0) ||
                           (argument(squares, "Mul") == centered && argument(squares, "Mul", 1) == centered);
    if (!is_square || !epsilon || x == kNoSlot || averaged(argument(centered, "Sub", 1)) != x) return;
    replace(entry, "LayerNormalization", {x}, {Attribute::of_real("epsilon", static_cast<float>(*epsilon))});
  }

  // p, if the slot is p with zeros for NaN: how exporters make a row that may attend to nothing give zeros.
  Slot unguarded(Slot slot) const {
    const Slot weights = argument(slot, "Where", 2);
    const Numbers* filler = in_.graph.constants[argument(slot, "Where", 1)].known.get();
    const bool is_guard = filler != nullptr && filler->shape.rank() <= 1 && filler->values.size() == 1 &&
                          filler->values[0].real() == 0 && argument(argument(slot, "Where"), "IsNaN") == weights;
    return is_guard && in_.values[slot].uses == 1 && in_.values[weights].uses == 2 ? weights : kNoSlot;
  }

  Entry& entry_giving(Slot slot) const { return in_.entries[in_.values[slot].producer]; }
  Slot before_casts(Slot slot, Element type) const {
    for (const Entry* cast = nullptr; (cast = in_.sole_producer(slot, "Cast")) != nullptr;
         slot = cast->step.inputs[0]) {
      if (cast->step.integer_or("to", 0) != static_cast<std::int64_t>(type)) break;
    }
    return slot;
  }

  // x.masked_fill(mask.expand_as(x), ...): Where broadcasts by itself, and x is then left with one reader.
  void drop_expansion(const Entry& entry) const {
    const Slot expanded = before_casts(entry.step.inputs[0], Element::boolean), x = entry.step.inputs[2];
    const Entry* expansion = in_.sole_producer(expanded, "Expand");
    const Entry* shape = expansion != nullptr ? in_.sole_producer(expansion->step.inputs[1], "Shape") : nullptr;
    if (shape == nullptr || shape->step.inputs[0] != x || !shape->step.attributes.empty()) return;
    replace(entry_giving(expanded), "Identity", {expansion->step.inputs[0]});
    --in_.values[x].uses;
  }

  // What the slot is a copy or a cast of. Only the last cast may narrow, and only if `may_narrow`.
  Slot uncast(Slot slot, bool may_narrow = false) const {
    for (;; may_narrow = false) {
      const Entry* cast = in_.sole_producer(slot, "Cast");
      const auto type = cast != nullptr ? static_cast<Element>(cast->step.integer_or("to", 0)) : Element::undefined;
      if (type != Element::f32 && !(may_narrow && (type == Element::f16 || type == Element::bf16))) return slot;
      slot = cast->step.inputs[0];
    }
  }

  static bool is_product_of_attention(const Entry& entry, bool gives_scores) {
    if (!entry.is("Einsum")) return entry.is("MatMul");
    const Attribute* equation = entry.step.find("equation");
    return entry.step.inputs.size() == 2 && equation != nullptr &&
           product_orders_of(equation->strings[0], gives_scores);
  }

  // The way from the product of queries and keys to the softmax.
  struct Scores {
    const Entry* product = nullptr;
    double scale = 1;
    std::string masking = {};
    std::vector<Slot> operands = {};
    double highest_fill = -HUGE_VAL;

    // A fill becomes a bias, so it must drown the scores, and their sum with any other bias.
    bool fills_hide() const {
      return highest_fill <= (masking.find(MaskingStep::kAdd) == std::string::npos ? -1e4 : -1e9);
    }
  };

  // Through exactly this many masking steps.
  std::optional<Scores> scores_behind(Slot masked, int steps) const {
    const Slot slot = uncast(masked);
    if (steps == 0) {
      const Product scaled = product_of({slot});
      if (scaled.terms.size() != 1) return std::nullopt;
      const Slot term = uncast(scaled.terms[0]);
      const Entry* product = in_.sole_producer(term, "MatMul");
      if (product == nullptr) product = in_.sole_producer(term, "Einsum");
      if (product == nullptr || !is_product_of_attention(*product, true)) return std::nullopt;
      if (in_.is_constant(product->step.inputs[0]) || in_.is_constant(product->step.inputs[1])) return std::nullopt;
      return Scores{product, scaled.factor};
    }
    if (const Entry* reshaped = in_.sole_producer(slot, "Reshape")) {
      std::optional<Scores> scores = scores_behind(reshaped->step.inputs[0], steps - 1);
      if (!scores) return std::nullopt;
      const bool allows_zero = reshaped->step.integer_or("allowzero", 0) != 0;
      scores->masking += allows_zero ? MaskingStep::kReshapeAllowingZero : MaskingStep::kReshape;
      scores->operands.push_back(reshaped->step.inputs[1]);
      return scores;
    }
    const Entry *added = in_.sole_producer(slot, "Add"), *chosen = in_.sole_producer(slot, "Where");
    for (std::size_t side = 0; side < 2 && (added != nullptr || chosen != nullptr); ++side) {
      const std::vector<Slot>& inputs = (added != nullptr ? added : chosen)->step.inputs;
      std::optional<Scores> scores = scores_behind(inputs[added != nullptr ? side : 1 + side], steps - 1);
      if (!scores) continue;
      if (added != nullptr) {
        scores->masking += MaskingStep::kAdd;
        scores->operands.push_back(inputs[1 - side]);
        return scores;
      }
      const std::optional<double> fill = number(inputs[2 - side]);
      if (!fill || std::isnan(*fill)) continue;
      scores->masking += side == 0 ? MaskingStep::kFillUnless : MaskingStep::kFillWhere;
      scores->operands.insert(scores->operands.end(), {inputs[0], inputs[2 - side]});
      scores->highest_fill = std::max(scores->highest_fill, *fill);
      return scores;
    }
    return std::nullopt;
  }

  void match_attention(Entry& entry) const {
    constexpr int kMostMaskingSteps = 6;
    if (!is_product_of_attention(entry, false) || in_.is_constant(entry.step.inputs[1])) return;
    const Slot weights = uncast(entry.step.inputs[0], true);
    const Entry* normalizer = in_.sole_producer(weights, "Softmax");
    const bool guarded = normalizer == nullptr;
    if (guarded) normalizer = in_.producer(unguarded(weights), "Softmax");
    if (normalizer == nullptr) return;
    const bool flattens = in_.graph.opset < 13;
    const std::int64_t axis = normalizer->step.integer_or("axis", flattens ? 1 : -1);
    if (flattens && axis != -1) return;
    std::optional<Scores> scores;
    for (int steps = 0; steps <= kMostMaskingSteps && !scores; ++steps)
      scores = scores_behind(normalizer->step.inputs[0], steps);
    if (!scores || !scores->fills_hide()) return;

    const Node& product = scores->product->step;
    std::vector<Slot> inputs = {product.inputs[0], product.inputs[1], entry.step.inputs[1]};
    inputs.insert(inputs.end(), scores->operands.begin(), scores->operands.end());
    Attributes attributes = {Attribute::of_real("scale", static_cast<float>(scores->scale)),
                             Attribute::of_integer("axis", axis), Attribute::of_integer("guarded", guarded ? 1 : 0)};
    if (!scores->masking.empty() && scores->masking != std::string{MaskingStep::kAdd})
      attributes.push_back(Attribute::of_string("masking", scores->masking));
    if (const Attribute* equation = product.find("equation"))
      attributes.push_back(Attribute::of_string("scores_equation", equation->strings[0]));
    if (const Attribute* equation = entry.step.find("equation"))
      attributes.push_back(Attribute::of_string("values_equation", equation->strings[0]));
    replace(entry, ":attention", std::move(inputs), std::move(attributes));
  }

  Translation& in_;
};

}  // namespace

void recognise_patterns(Translation& translation) {
  const PatternMatcher matcher(translation);
  for (Translation::Entry& entry : translation.entries) {
    if (entry.runs()) matcher.match(entry);
  }
}

}  // namespace torshq::detail::onnx
