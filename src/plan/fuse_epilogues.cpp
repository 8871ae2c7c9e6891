// Moves the pointwise ops that follow a product into its epilogue.
#include <algorithm>
#include <optional>

#include "plan/coded_results.hpp"
#include "plan/draft.hpp"

namespace torshq::detail {
namespace {

// Null for a step that cannot have one.
Epilogue* epilogue_of_step(Step& step) {
  if (step.outputs.empty() || step.outputs[Epilogue::kValues].dtype != DType::f32) return nullptr;
  if (auto* matmul = std::get_if<Matmul>(&step.kernel)) return &matmul->epilogue;
  if (auto* layer = std::get_if<IntegerLayer>(&step.kernel)) return &layer->epilogue;
  auto* conv = std::get_if<Conv>(&step.kernel);
  return conv != nullptr && conv->pass == Conv::Pass::forward ? &conv->epilogue : nullptr;
}

// Null for a step that cannot have one.
CodedResult* coded_result_of(Step& step) {
  if (step.outputs.empty() || !step.outputs[0].present() || step.outputs[0].dtype != DType::f32) return nullptr;
  if (auto* norm = std::get_if<Normalize>(&step.kernel)) return &norm->coded;
  if (auto* attention = std::get_if<Attention>(&step.kernel)) return &attention->coded;
  if (auto* attention = std::get_if<IntegerAttention>(&step.kernel)) return &attention->coded;
  auto* rounded = std::get_if<RoundedAttention>(&step.kernel);
  return rounded != nullptr && !rounded->gradient ? &rounded->coded : nullptr;
}

SlotUse as_dense_use(SlotUse use, const Shape& shape) {
  const std::int64_t offset = use.layout.offset;
  use.layout = Layout::dense(shape);
  use.layout.offset = offset;
  return use;
}

// Map inputs are coalesced, so each of these has one spelling.
bool is_one_per_channel(const SlotUse& use, std::int64_t channels) {
  if (use.layout.is_dense()) return use.layout.numel() == channels;
  return use.layout.rank() == 2 && use.layout.shape[1] == channels && use.layout.strides == Shape{0, 1};
}

class EpilogueFuser {
 public:
  explicit EpilogueFuser(Draft& draft) : draft_(draft) {}

  // A product that takes in a reader moves to the reader's place, where the loop comes upon it again.
  void run(const Backend& backend) {
    const bool codes_results = takes_coded_results(backend),
               codes_beside = codes_results && backend.codes_beside_norms();
    for (std::int32_t index = 0; index < draft_.step_count(); ++index) {
      DraftStep& step = draft_.step(index);
      if (!step.removed && codes_results && coded_result_of(step) != nullptr) code_result(index);
      if (!step.removed && codes_beside && std::holds_alternative<Normalize>(step.kernel)) code_beside(index);
      if (step.removed || epilogue_of_step(step) == nullptr || step.outputs[Epilogue::kCodes].present()) continue;
      if (absorb_stage(index)) continue;
      absorb_moved_activation(index);
      absorb_quantize(index);
    }
  }

 private:
  // The stages come in a fixed order, so one can be added only after all that are there.
  static bool add_stage(Step& product, LoneInstruction reader) {
    Epilogue& epilogue = *epilogue_of_step(product);
    if (epilogue.activation != Epilogue::Activation::none || reader.instruction.type != DType::f32) return false;
    const SlotUse& values = product.outputs[Epilogue::kValues];
    const std::int64_t channels = values.layout.shape[-1];
    const auto has = [&](Epilogue::Input input) { return product.inputs[input].present(); };
    const auto set = [&](Epilogue::Input input, const SlotUse& use, const Shape& shape) {
      product.inputs[input] = as_dense_use(use, shape);
      return true;
    };
    const auto activate = [&](Epilogue::Activation activation) {
      epilogue.activation = activation;
      return true;
    };
    auto& [source, second, third] = reader.operands;
    if (reader.instruction.opcode == Opcode::add && second.slot == values.slot) std::swap(source, second);
    if (source.slot != values.slot || second.slot == values.slot || third.slot == values.slot) return false;
    if (!source.layout.is_dense() || source.layout.numel() != values.layout.numel()) return false;

    switch (reader.instruction.opcode) {
      case Opcode::add:
        if (has(Epilogue::kResidual)) return false;
        if (!has(Epilogue::kBias) && !has(Epilogue::kScale) && is_one_per_channel(second, channels)) {
          return set(Epilogue::kBias, second, {channels});
        }
        return second.layout.is_dense() && set(Epilogue::kResidual, second, values.layout.shape);
      case Opcode::scale_shift:
        return !has(Epilogue::kScale) && !has(Epilogue::kResidual) && is_one_per_channel(second, channels) &&
               is_one_per_channel(third, channels) && set(Epilogue::kScale, second, {channels}) &&
               set(Epilogue::kShift, third, {channels});
      case Opcode::clip:
        epilogue.clip_lo = reader.instruction.lo;
        epilogue.clip_hi = reader.instruction.hi;
        return activate(Epilogue::Activation::clip);
      case Opcode::gelu: return activate(Epilogue::Activation::gelu);
      case Opcode::gelu_tanh: return activate(Epilogue::Activation::gelu_tanh);
      case Opcode::silu: return activate(Epilogue::Activation::silu);
      case Opcode::hardswish: return activate(Epilogue::Activation::hardswish);
      default: return false;
    }
  }

  bool absorb_stage(std::int32_t index) {
    const SlotUse& values = draft_.step(index).outputs[Epilogue::kValues];
    if (!draft_.has_sole_reader(values)) return false;
    const std::int32_t reader = draft_.slot(values).readers[0];
    const std::optional<LoneInstruction> lone = lone_instruction(draft_.step(reader));
    DraftStep fused = draft_.step(index);
    if (!lone || !add_stage(fused, *lone)) return false;
    draft_.take(index);
    const DraftStep absorbed = draft_.take(reader);
    fused.outputs[Epilogue::kValues].slot = absorbed.outputs[0].slot;
    for (const char* op : absorbed.ops) fused.add_op(op);
    draft_.put(reader, std::move(fused));
    return true;
  }

  // An activation that waits for the values to be rearranged, as a transposed convolution's are, is left as a copy.
  void absorb_moved_activation(std::int32_t index) {
    if (!std::holds_alternative<IntegerLayer>(draft_.step(index).kernel)) return;
    const SlotUse& products = draft_.step(index).outputs[Epilogue::kValues];
    for (const SlotUse* values = &products; draft_.has_sole_reader(*values);) {
      DraftStep& reader = draft_.step(draft_.slot(*values).readers[0]);
      const std::optional<LoneInstruction> lone = lone_instruction(reader);
      if (!lone || reader.inputs.size() != 1 || 2 * reader.inputs[0].layout.numel() < products.layout.numel()) return;
      values = reader.outputs.data();
      if (lone->instruction.opcode == Opcode::load) continue;
      if (operand_count(lone->instruction.opcode) != 1 ||
          !add_stage(draft_.step(index), {lone->instruction, {products}}))
        return;
      std::get_if<Map>(&reader.kernel)->program = {{Instruction{}}, {Store{}}};
      for (const char* op : reader.ops) draft_.step(index).add_op(op);
      return;
    }
  }

  // Quantizing commutes with a maximum unless a window holds both NaN and numbers, which only float operands can cause.
  static bool can_pool_codes(const Step& product) {
    return std::holds_alternative<IntegerLayer>(product.kernel) &&
           product.inputs[IntegerLayer::kX].dtype == DType::u8 && !product.inputs[Epilogue::kResidual].present();
  }

  static bool works_on_codes(const Step& step, const Step& product) {
    if (const auto* pooling = std::get_if<Pooling>(&step.kernel)) {
      return pooling->kind == Pooling::Kind::max && !step.outputs[1].present() && can_pool_codes(product);
    }
    const std::optional<LoneInstruction> lone = lone_instruction(step);
    return lone && lone->instruction.opcode == Opcode::load && step.inputs.size() == 1;
  }

  static std::optional<LoneInstruction> quantize_of(const Step& step, std::int32_t source) {
    std::optional<LoneInstruction> lone = lone_quantize(step);
    return lone && lone->operands[0].slot == source ? lone : std::nullopt;
  }

  // Follows the values through max-pools and copies to a quantize, so that those steps move bytes instead.
  void absorb_quantize(std::int32_t index) {
    const DraftStep& product = draft_.step(index);
    std::vector<std::int32_t> between;
    for (const SlotUse* values = &product.outputs[Epilogue::kValues];;) {
      const bool sole = draft_.has_sole_reader(*values);
      if (!sole && !between.empty()) return;
      for (const std::int32_t reader : draft_.slot(*values).readers) {
        const std::optional<LoneInstruction> quantize = quantize_of(draft_.step(reader), values->slot);
        if (!quantize) continue;
        const bool flat = draft_.reads_flat(quantize->operands[0]);
        const std::int32_t next = between.empty() ? reader : between[0];
        const std::int32_t ready = std::max(draft_.slot(quantize->operands[1]).producer,  //
                                            draft_.slot(quantize->operands[2]).producer);
        if (!flat && !sole) continue;
        if (ready < index) return move_quantize(index, index, between, reader, *quantize);
        if (flat && between.empty() && draft_.can_sink(index, next)) {
          return move_quantize(index, next, between, reader, *quantize);
        }
      }
      if (!sole || !works_on_codes(draft_.step(draft_.slot(*values).readers[0]), product)) return;
      between.push_back(draft_.slot(*values).readers[0]);
      values = draft_.step(between.back()).outputs.data();
    }
  }

  static void make_byte_copy(Step& step, const SlotUse& source) {
    Program& program = std::get_if<Map>(&step.kernel)->program;
    program.code = {{Opcode::load, {}, DType::u8}};
    program.stores = {Store{}};
    step.inputs = {source};
  }

  void move_quantize(std::int32_t index, std::int32_t new_index, std::vector<std::int32_t> between, std::int32_t reader,
                     const LoneInstruction& quantize) {
    const bool rearranges = !draft_.reads_flat(quantize.operands[0]);
    DraftStep product = draft_.take(index);
    DraftStep last = draft_.take(reader);
    const std::int32_t codes = last.outputs[0].slot;
    for (const char* op : last.ops) product.add_op(op);
    if (rearranges) {
      make_byte_copy(last, quantize.operands[0]);
      draft_.put(reader, std::move(last));
      between.push_back(reader);
    }

    Epilogue& epilogue = *epilogue_of_step(product);
    epilogue.code_lo = quantize.instruction.lo;
    epilogue.code_hi = quantize.instruction.hi;
    product.inputs[Epilogue::kCodeScale] = as_dense_use(quantize.operands[1], {1});
    product.inputs[Epilogue::kCodeZero] = as_dense_use(quantize.operands[2], {1});
    SlotUse& product_codes = product.outputs[Epilogue::kCodes];
    product_codes = product.outputs[Epilogue::kValues];
    product_codes.dtype = DType::u8;
    if (between.empty()) {
      product_codes.slot = codes;
    } else {
      product.outputs[Epilogue::kValues] = {};
    }
    draft_.put(new_index, std::move(product));

    for (const std::int32_t place : between) {
      DraftStep step = draft_.take(place);
      if (std::holds_alternative<Map>(step.kernel)) make_byte_copy(step, SlotUse(step.inputs[0]));
      step.inputs[0].dtype = step.outputs[0].dtype = DType::u8;
      draft_.slot(step.inputs[0]).bytes /= sizeof(float);
      if (place == between.back()) step.outputs[0].slot = codes;
      draft_.put(place, std::move(step));
    }
  }

  // A norm or an attention whose result is only quantized, perhaps after a copy, writes the codes instead.
  void code_result(std::int32_t index) {
    std::vector<std::int32_t> readers;
    std::optional<LoneInstruction> quantize;
    for (const SlotUse* values = draft_.step(index).outputs.data(); !quantize;) {
      if (!draft_.has_sole_reader(*values)) return;
      readers.push_back(draft_.slot(*values).readers[0]);
      const DraftStep& reader = draft_.step(readers.back());
      quantize = quantize_of(reader, values->slot);
      if (!quantize && !works_on_codes(reader, draft_.step(index))) return;
      values = reader.outputs.data();
    }
    const auto& [source, scale, zero] = quantize->operands;
    if (std::max(draft_.slot(scale).producer, draft_.slot(zero).producer) > index) return;
    const bool is_direct = readers.size() == 1 && draft_.reads_flat(source);

    DraftStep coded = draft_.take(index);
    *coded_result_of(coded) = {quantize->instruction.lo, quantize->instruction.hi};
    coded.inputs.insert(coded.inputs.end(), {as_dense_use(scale, {1}), as_dense_use(zero, {1})});
    coded.outputs[0].dtype = DType::u8;
    for (const std::int32_t place : readers) {
      DraftStep step = draft_.take(place);
      make_byte_copy(step, SlotUse(place == readers.back() ? source : step.inputs[0]));
      step.inputs[0].dtype = step.outputs[0].dtype = DType::u8;
      draft_.slot(step.inputs[0]).bytes /= sizeof(float);
      if (is_direct) {
        coded.outputs[0].slot = step.outputs[0].slot;
        for (const char* op : step.ops) coded.add_op(op);
      } else {
        draft_.put(place, std::move(step));
      }
    }
    draft_.put(index, std::move(coded));
  }

  // A norm whose values have other readers, as a residual's have, writes the codes too.
  void code_beside(std::int32_t index) {
    const SlotUse values = draft_.step(index).outputs[Normalize::kY];
    if (values.dtype != DType::f32) return;
    for (const std::int32_t reader : draft_.slot(values).readers) {
      const std::optional<LoneInstruction> quantize = quantize_of(draft_.step(reader), values.slot);
      if (!quantize) continue;
      const auto& [source, scale, zero] = quantize->operands;
      if (!draft_.reads_flat(source) || std::max(draft_.slot(scale).producer, draft_.slot(zero).producer) >= index)
        continue;
      DraftStep norm = draft_.take(index);
      const DraftStep absorbed = draft_.take(reader);
      *coded_result_of(norm) = {quantize->instruction.lo, quantize->instruction.hi};
      norm.inputs.insert(norm.inputs.end(), {as_dense_use(scale, {1}), as_dense_use(zero, {1})});
      norm.outputs.push_back({absorbed.outputs[0].slot, DType::u8, values.layout});
      for (const char* op : absorbed.ops) norm.add_op(op);
      return draft_.put(index, std::move(norm));
    }
  }

  Draft& draft_;
};

}  // namespace

void fuse_epilogues(Draft& draft, const Backend& backend) { EpilogueFuser(draft).run(backend); }

}  // namespace torshq::detail
