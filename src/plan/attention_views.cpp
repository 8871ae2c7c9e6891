// Spares attention the passes around it: those that scale its queries and keys, and the one that joins its heads.
#include <algorithm>
#include <optional>

#include "plan/coded_results.hpp"
#include "plan/draft.hpp"

namespace torshq::detail {
namespace {

// `view` visits each element of a dense array once, in any order of axes. Gives the same view of the elements that
// `walk` visits.
std::optional<Layout> seen_through(const Layout& view, const Layout& walk) {
  const Shape order = view.memory_order();
  const Layout sorted = view.permuted(order);
  if (view.offset != 0 || !sorted.is_dense() || view.numel() != walk.numel()) return std::nullopt;
  const std::optional<Layout> split = walk.reshaped(sorted.shape);
  return split ? std::optional(split->permuted(inverse_order(order))) : std::nullopt;
}

// Null unless the step is a Map of so many instructions, with one plain result.
const Program* short_program(const DraftStep& step, std::size_t length) {
  const auto* map = std::get_if<Map>(&step.kernel);
  if (map == nullptr || map->program.code.size() != length || map->program.stores.size() != 1) return nullptr;
  const Store& store = map->program.stores[0];
  return store.fold == Fold::none && store.source + 1U == length ? &map->program : nullptr;
}

// Where the operand is another one times a constant, its Map is left to write only that constant.
void absorb_factor(Draft& draft, std::int32_t index, std::size_t operand) {
  const SlotUse scaled = draft.step(index).inputs[operand];
  const auto is_scaled = [&](const SlotUse& use) { return use.slot == scaled.slot; };
  const std::vector<SlotUse>& reads = draft.step(index).inputs;
  if (!draft.has_sole_reader(scaled) || std::count_if(reads.begin(), reads.end(), is_scaled) != 1) return;
  const std::int32_t producer = draft.slot(scaled).producer;
  const Program* program = short_program(draft.step(producer), 3);
  if (program == nullptr || program->code[2].opcode != Opcode::mul) return;
  Instruction load = program->code[program->code[2].operands[0]], factor = program->code[program->code[2].operands[1]];
  if (load.opcode != Opcode::load) std::swap(load, factor);
  if (load.opcode != Opcode::load || load.type != DType::f32 || factor.opcode != Opcode::constant) return;
  const SlotUse x = draft.step(producer).inputs[load.slot], one = {scaled.slot, DType::f32, Layout::dense({1})};
  const std::optional<Layout> layout = seen_through(scaled.layout, x.layout);
  if (!layout) return;
  // The order of a float product's sums may follow the keys' strides, unless each key lies in one piece.
  const bool is_float_key = operand == Attention::kKey && std::holds_alternative<Attention>(draft.step(index).kernel);
  if (is_float_key && scaled.layout.strides[-1] != 1) return;

  DraftStep constant = draft.take(producer);
  constant.kernel = Map{1, 1, 1, {{factor}, {Store{}}}};
  constant.inputs.clear();
  constant.outputs = {one};
  draft.slot(one).bytes = sizeof(float);
  draft.put(producer, std::move(constant));
  DraftStep attention = draft.take(index);
  const std::size_t others = attention.inputs.size() - (attention.outputs[0].dtype == DType::u8 ? 2 : 0);
  attention.inputs.insert(attention.inputs.begin() + Attention::kInputs, Attention::kInputs + 2 - others, SlotUse());
  attention.inputs[operand] = {x.slot, DType::f32, *layout};
  attention.inputs[Attention::kInputs + operand] = one;
  attention.add_op("mul");
  draft.put(index, std::move(attention));
}

// False unless the result's one reader was a copy, which the attention now does itself.
bool absorb_copy(Draft& draft, std::int32_t index) {
  const SlotUse y = draft.step(index).outputs[0];
  if (!draft.has_sole_reader(y)) return false;
  const std::int32_t reader = draft.slot(y).readers[0];
  if (short_program(draft.step(reader), 1) == nullptr) return false;
  const Layout& read = draft.step(reader).inputs[0].layout;
  const Shape order = read.memory_order();
  if (!draft.reads_flat({y.slot, y.dtype, read.permuted(order)})) return false;
  const std::optional<Layout> places = seen_through(y.layout, Layout::dense(read.shape).permuted(order));
  if (!places || places->strides[-1] != 1) return false;

  const DraftStep copy = draft.take(reader);
  DraftStep attention = draft.take(index);
  attention.outputs[0] = {copy.outputs[0].slot, y.dtype, *places};
  for (const char* op : copy.ops) attention.add_op(op);
  draft.put(index, std::move(attention));
  return true;
}

}  // namespace

void fuse_attention_views(Draft& draft, const Backend& backend) {
  if (!takes_coded_results(backend)) return;
  for (std::int32_t index = 0; index < draft.step_count(); ++index) {
    const Kernel& kernel = draft.step(index).kernel;
    const bool attends = std::holds_alternative<Attention>(kernel) || std::holds_alternative<IntegerAttention>(kernel);
    if (draft.step(index).removed || !attends) continue;
    absorb_factor(draft, index, Attention::kQuery);
    absorb_factor(draft, index, Attention::kKey);
    while (absorb_copy(draft, index)) continue;
  }
}

}  // namespace torshq::detail
