#include "graph/op_table.hpp"

#include <cstring>

#include "base/bytes.hpp"
#include "formats/integer_attention.hpp"
#include "ops/layers/normalization_ops.hpp"
#include "ops/layers/recurrence.hpp"
#include "ops/layers/window_ops.hpp"
#include "ops/pointwise/pointwise_ops.hpp"
#include "ops/pointwise/reduction_ops.hpp"
#include "ops/shape/creation_ops.hpp"
#include "ops/shape/indexing_ops.hpp"
#include "ops/shape/view_ops.hpp"
#include "tensor/conversion_ops.hpp"

namespace torshq::detail {
namespace {

struct StoredOp {
  static constexpr std::size_t kMany = ~std::size_t{0};

  const char* name;
  std::size_t inputs;
  const void* tag;
  Op* (*make)();
};

template <class Class>
constexpr StoredOp stored_op(const char* name, std::size_t inputs) {
  return {name, inputs, &Class::tag, []() -> Op* { return new Class; }};
}

// A pointwise op goes by the name of its rule.
constexpr StoredOp kStoredOps[] = {
    stored_op<IdentityOp>("identity", 1),
    stored_op<DetachOp>("detach", 1),
    stored_op<CastOp>("cast", 1),
    stored_op<FillOp>("fill", 0),
    stored_op<ReshapeOp>("reshape", 1),
    stored_op<PermuteOp>("permute", 1),
    stored_op<ExpandOp>("expand", 1),
    stored_op<ContiguousOp>("contiguous", 1),
    stored_op<SliceOp>("slice", 1),
    stored_op<SplitOp>("split", 1),
    stored_op<ConcatOp>("concat", StoredOp::kMany),
    stored_op<SliceUpdateOp>("slice_update", 3),
    stored_op<GatherOp>("gather", 2),
    stored_op<IndexSelectOp>("index_select", 2),
    stored_op<ScatterAddOp>("scatter_add", 3),
    stored_op<OneHotOp>("one_hot", 1),
    stored_op<PadOp>("pad", 1),
    stored_op<FlipOp>("flip", 1),
    stored_op<RollOp>("roll", 1),
    stored_op<TriangleOp>("triangle", 1),
    stored_op<CumsumOp>("cumsum", 1),
    stored_op<ReduceOp>("reduce", 1),
    stored_op<MatmulOp>("matmul", 2),
    stored_op<LinearOp>("linear", 3),
    stored_op<ConvOp>("conv", 3),
    stored_op<ConvTransposeOp>("conv_transpose", 3),
    stored_op<EmbeddingOp>("embedding", 2),
    stored_op<PoolOp>("pool", 1),
    stored_op<InterpolateOp>("interpolate", 1),
    stored_op<BatchNormOp>("batch_norm", 5),
    stored_op<LayerNormOp>("layer_norm", 3),
    stored_op<GroupNormOp>("group_norm", 3),
    stored_op<SoftmaxOp>("softmax", 1),
    stored_op<AttentionWeightsOp>("attention_weights", 3),
    stored_op<AttentionOp>("attention", 4),
    stored_op<IntegerAttentionOp>("integer_attention", 4),
    stored_op<RecurrenceOp>("recurrence", 5),
    stored_op<QuantizeOp>("quantize", 3),
    stored_op<DequantizeOp>("dequantize", 3),
    stored_op<FakeQuantizeOp>("fake_quantize", 3),
    stored_op<DynamicFakeQuantizeOp>("dynamic_fake_quantize", 1),
};

// The rule of this name, and the kinds of its operands; or nulls.
std::pair<const PointwiseRule*, const char*> saved_rule(const char* name) {
  std::pair<const PointwiseRule*, const char*> found;
  for (const auto visit : {visit_arithmetic_rules, visit_function_rules, visit_activation_rules}) {
    visit([&](const SavedRules& group) {
      for (const PointwiseRule* rule : group.rules) {
        if (std::strcmp(rule->name, name) == 0) found = {rule, group.operands};
      }
    });
  }
  return found;
}

void check_operand_kinds(const PointwiseOp& op, const std::string& kinds, const Node& node) {
  bool fits = node.inputs.size() == kinds.size(), has_tensor = false;
  for (std::size_t place = 0; place < std::size(op.scalars); ++place) {
    const char kind = place < kinds.size() ? kinds[place] : 't';
    fits = fits && kind != (op.scalars[place] ? 't' : 'n') && !(op.scalars[place] && node.input(place) != kNoSlot);
    has_tensor = has_tensor || node.input(place) != kNoSlot;
  }
  if (!fits || !has_tensor) fail_on_input("its operands do not fit it");
}

}  // namespace

const char* stored_name_of(const Op& op) {
  if (op.as<PointwiseOp>() != nullptr) return saved_rule(op.name()).first != nullptr ? op.name() : nullptr;
  const FillOp* fill = op.as<FillOp>();
  if (fill != nullptr && fill->pattern >= FillOp::Pattern::uniform) return nullptr;
  for (const StoredOp& row : kStoredOps) {
    if (row.tag == op.class_tag()) return row.name;
  }
  return nullptr;
}

Attributes attributes_of(const Op& op) {
  Fields noted;
  op.clone()->fields(noted);
  return std::move(noted.attributes());
}

void restore_op(Node& node, const std::string& name) {
  std::unique_ptr<Op> op;
  for (const StoredOp& row : kStoredOps) {
    if (name != row.name) continue;
    op.reset(row.make());
    const bool fits = row.inputs == StoredOp::kMany ? !node.inputs.empty() : node.inputs.size() == row.inputs;
    if (!fits) fail_on_input("it cannot have ", node.inputs.size(), " inputs");
  }
  const auto [rule, kinds] = saved_rule(name.c_str());
  if (rule != nullptr) op = std::make_unique<PointwiseOp>(*rule);
  if (op == nullptr) fail_on_input("the op ", excerpt(name), " is not known; it may be from a newer torshq");
  Fields given(node.attributes);
  op->fields(given);
  if (!given.attributes().empty())
    fail_on_input("the attribute ", excerpt(given.attributes()[0].name), " is not known");
  if (rule != nullptr) check_operand_kinds(*op->as<PointwiseOp>(), kinds, node);
  node.op = std::move(op);
}

}  // namespace torshq::detail
