#include "codegen/c_program.hpp"

#include <algorithm>
#include <set>

#include "codegen/c_steps.hpp"
#include "plan/modes.hpp"

namespace torshq::detail::c {
namespace {

void write_step(Function& f) {
  const Kernel& kernel = f.step.kernel;
  if (const auto* map = std::get_if<Map>(&kernel)) return write_map(f, *map);
  if (const auto* paste = std::get_if<Paste>(&kernel)) return write_paste(f, *paste);
  if (std::holds_alternative<Gather>(kernel)) return write_gather(f);
  if (std::holds_alternative<ScatterAdd>(kernel)) return write_scatter_add(f);
  if (const auto* matmul = std::get_if<Matmul>(&kernel)) return write_matmul(f, *matmul);
  if (const auto* conv = std::get_if<Conv>(&kernel)) return write_conv(f, *conv);
  if (const auto* pooling = std::get_if<Pooling>(&kernel)) return write_pooling(f, *pooling);
  if (const auto* softmax = std::get_if<Softmax>(&kernel)) return write_softmax(f, *softmax);
  if (const auto* normalize = std::get_if<Normalize>(&kernel)) return write_normalize(f, *normalize);
  if (const auto* attention = std::get_if<Attention>(&kernel)) return write_attention(f, *attention);
  if (const auto* layer = std::get_if<IntegerLayer>(&kernel)) return write_integer_layer(f, *layer);
  if (const auto* unpack = std::get_if<UnpackWeights>(&kernel)) return write_unpacking(f, *unpack);
  f.refuse(text("the kernel ", kernel_name(kernel), " has no C"));
}

FrozenModel frozen_exactly(const char* who, Module& model, Forward forward, const Tensors& example_inputs,
                           const std::vector<StateLink>& state, const std::vector<std::size_t>& fixed) {
  const ExactScope exact;
  const Override plainly(traces_for_c(), true);
  return freeze_model(who, model, forward, example_inputs, state, PackedUse::widened_each_call, fixed);
}

// Memory that is needed from one step to another.
struct Tenancy {
  std::size_t bytes = 0, first = 0, last = 0;
  std::size_t* offset = nullptr;

  std::size_t aligned(std::size_t from) const {
    const std::size_t unit = bytes < 64 ? 8 : 64;
    return (from + unit - 1) / unit * unit;
  }
};

// The largest first, each at the lowest offset that is free for all its life. Gives the end.
std::size_t place_tenancies(std::vector<Tenancy> all, std::size_t start) {
  std::stable_sort(all.begin(), all.end(), [](const Tenancy& a, const Tenancy& b) { return a.bytes > b.bytes; });
  std::size_t end = start;
  std::multimap<std::size_t, const Tenancy*> placed;
  for (const Tenancy& next : all) {
    std::size_t offset = next.aligned(start);
    for (const auto& [taken, other] : placed) {
      if (other->last < next.first || next.last < other->first) continue;
      if (offset + next.bytes <= taken) break;
      offset = std::max(offset, next.aligned(taken + other->bytes));
    }
    placed.emplace(*next.offset = offset, &next);
    end = std::max(end, offset + next.bytes);
  }
  return end;
}

Text upper_case(Text name) {
  for (char& letter : name) letter = letter >= 'a' && letter <= 'z' ? static_cast<char>(letter - 'a' + 'A') : letter;
  return name;
}

Text port_macros(const Text& prefix, const std::vector<Runner::Port>& ports, const std::vector<std::string>& names) {
  Text macros = text("#define ", prefix, "S ", ports.size(), '\n');
  for (std::size_t index = 0; index < ports.size(); ++index) {
    macros += text("#define ", prefix, '_', index, "_BYTES ", ports[index].bytes, " /* ",
                   names[index].empty() ? "" : '"' + inert(names[index]) + "\": ", ports[index].dtype, ' ',
                   ports[index].shape, " */\n");
  }
  return macros;
}

Text bytes_as_string(const std::byte* bytes, std::size_t count) {
  return {reinterpret_cast<const char*>(bytes), count};
}

}  // namespace

Source::Source(const char* who, Module& model, Forward forward, const Tensors& example_inputs,
               const std::vector<StateLink>& state, const std::vector<std::size_t>& fixed_inputs)
    : model_(frozen_exactly(who, model, forward, example_inputs, state, fixed_inputs)) {
  const FrozenDraft& frozen = model_.frozen;
  write_steps(who);
  place_in_workspace();
  for (const FrozenDraft::FixedOutput& fixed : frozen.fixed_outputs) {
    const Runner::Port& port = model_.outputs[fixed.position];
    if (port.bytes == 0) continue;
    const Text table = tables_.name_of(DType::u8, bytes_as_string(fixed.buffer->data, port.bytes));
    fixed_outputs_.push_back(text("memcpy(outputs[", fixed.position, "], ", table, ", ", port.bytes, ");"));
  }
  // Stretches of zeros take no table.
  const auto is_set = [](std::byte byte) { return byte != std::byte{0}; };
  const std::byte *const first = frozen.state.data(), *const end = first + frozen.state.size();
  for (const std::byte* at = std::find_if(first, end, is_set); at != end; at = std::find_if(at, end, is_set)) {
    const std::byte* const start = std::exchange(at, std::search_n(at, end, 32, std::byte{0}));
    const auto count = static_cast<std::size_t>(at - start);
    starting_state_ += text("  memcpy((unsigned char*)workspace + ", start - first, ", ",
                            tables_.name_of(DType::u8, bytes_as_string(start, count)), ", ", count, ");\n");
  }
}

void Source::write_steps(const char* who) {
  std::map<Text, Text> names;  // by their text, so that equal steps share one function
  std::set<std::string> refusals;
  const Draft& draft = model_.frozen.draft;
  for (std::int32_t index = 0; index < draft.step_count(); ++index) {
    if (model_.frozen.gathers_taps(index)) continue;
    DraftStep step = draft.step(index);
    if (index > 0 && model_.frozen.gathers_taps(index - 1)) {
      step.inputs[Conv::kFirst] = draft.step(index - 1).inputs[Gather::kSource];
      step.inputs.push_back(draft.step(index - 1).inputs[Gather::kIndices]);
    }
    Function function(model_.frozen, step, tables_);
    write_step(function);
    if (!function.refusal.empty()) refusals.insert(text("\n  ", step.describe_ops(), ": ", function.refusal));
    const Text head =
        text(function.is_inlined() ? "TQ_SMALL_STEP " : "TQ_STEP ", function.can_fail() ? "int " : "void ");
    const Text rest = function.finish();
    const auto [entry, is_new] = names.emplace(head + rest, text(kernel_name(step.kernel), '_', names.size()));
    if (is_new) functions_ += text('\n', head, entry->second, rest);
    calls_.push_back({entry->second, text(inert(step.describe_ops()), " -> ", step.result_shape()),
                      std::move(function.arguments), function.can_fail()});
  }
  std::string list;
  for (const std::string& refusal : refusals) list += refusal;
  if (!list.empty()) fail(who, ": these ops cannot be written as C:", list);
}

void Source::place_in_workspace() {
  const FrozenDraft& frozen = model_.frozen;
  offsets_.resize(frozen.homes.size());
  std::vector<Tenancy> all;
  std::map<std::size_t, std::size_t> tenancy_of_slot;
  for (std::size_t time = 0; time < calls_.size(); ++time) {
    for (Function::Argument& argument : calls_[time].arguments) {
      const auto slot = static_cast<std::size_t>(argument.slot);
      if (argument.slot == SlotUse::kAbsent) {
        if (argument.table.empty()) all.push_back({argument.scratch_bytes, time, time, &argument.offset});
      } else if (frozen.homes[slot].kind == SlotHome::Kind::temporary) {
        const auto [entry, is_new] = tenancy_of_slot.emplace(slot, all.size());
        if (is_new) all.push_back({frozen.draft.slots[slot].bytes, time, time, &offsets_[slot]});
        all[entry->second].last = time;
      }
    }
  }
  workspace_bytes_ = std::max<std::size_t>(place_tenancies(std::move(all), frozen.state.size()), 1);
}

Text Source::argument_text(const Function::Argument& argument) const {
  if (!argument.table.empty()) return argument.table;
  const char* const type = type_name(argument.dtype);
  std::size_t offset = argument.offset;
  if (argument.slot != SlotUse::kAbsent) {
    const SlotHome& home = model_.frozen.homes[static_cast<std::size_t>(argument.slot)];
    offset += home.shift + offsets_[static_cast<std::size_t>(argument.slot)];
    const bool is_input = home.kind == SlotHome::Kind::input;
    if (is_input || home.kind == SlotHome::Kind::output) {
      return sum_of(
          {{text(is_input ? "(const " : "(", type, is_input ? "*)inputs[" : "*)outputs[", home.position, ']')}},
          static_cast<std::int64_t>(offset / dtype_size(argument.dtype)));
    }
  }
  return text("TQ_AT(", type, ", ", offset, ')');
}

Text Source::run_body() const {
  Text body;
  for (const Text& copy : fixed_outputs_) body += "  " + copy + '\n';
  for (const Call& call : calls_) {
    Text arguments;
    for (const Function::Argument& argument : call.arguments)
      arguments += (arguments.empty() ? "" : ", ") + argument_text(argument);
    body += text("  /* ", call.comment, " */\n  ", call.can_fail ? "if (" : "", call.function, '(', arguments,
                 call.can_fail ? ")) return 1;\n" : ");\n");
  }
  for (const FrozenDraft::Carry& carry : model_.frozen.carries)
    body += text("  memcpy(TQ_AT(void, ", carry.to, "), TQ_AT(void, ", carry.from, "), ", carry.bytes, ");\n");
  for (const FrozenDraft::Cursors& cursors : model_.frozen.cursors)
    body += text("  tq_advance(TQ_AT(int32_t, ", cursors.offset, "), ", cursors.count, ", ", cursors.length, ");\n");
  return body;
}

Text Source::header(const Text& name) const {
  const Text prefix = upper_case(name);
  Text fixed;
  for (const std::string& input : model_.fixed_inputs)
    fixed += text("/* Compiled in, and so not among the inputs: ", inert(input), " */\n");
  return text(
      "/* A model as C99. Generated by torshq. */\n#ifndef ", prefix, "_MODEL_H\n#define ", prefix,
      "_MODEL_H\n#include <stddef.h>\n\n"
      "/* All the memory that it writes, beside the outputs and a little stack. Align it to 8 bytes, or for speed to "
      "64. */\n#define ",
      prefix, "_WORKSPACE_BYTES ", workspace_bytes_, "\n\n",
      "/* Buffers are dense and row-major, aligned to their elements, and do not overlap. */\n", fixed,
      port_macros(prefix + "_INPUT", model_.inputs, model_.input_names),
      port_macros(prefix + "_OUTPUT", model_.outputs, model_.output_names),
      "\n#ifdef __cplusplus\nextern \"C\" {\n#endif\n\n"
      "/* Call it before the first run, and to start the model's state afresh. */\nvoid ",
      name,
      "_reset(void* workspace);\n"
      "/* Gives 0, or 1 if an index, such as a token, is out of range. */\nint ",
      name,
      "_run(void* workspace, const void* const* inputs, void* const* outputs);\n"
      "/* Any number of runs, 0 too. Each buffer holds their values one run after another. */\nint ",
      name,
      "_run_block(void* workspace, const void* const* inputs, void* const* outputs, size_t calls);\n"
      "\n#ifdef __cplusplus\n}\n#endif\n#endif\n");
}

Text Source::code(const Text& name, const Text& header_file) const {
  const std::size_t state_bytes = model_.frozen.state.size();
  const auto moved_on = [](const char* type, const char* buffers, const std::vector<Runner::Port>& ports) {
    Text list;
    for (std::size_t index = 0; index < ports.size(); ++index)
      list += text('(', type, "*)", buffers, '[', index, "] + call * ", ports[index].bytes, ", ");
    return list + "NULL";
  };
  const Text parameters = "(void* workspace, const void* const* inputs, void* const* outputs";
  const Text steps =
      functions_ + text("\n#define TQ_AT(type, offset) ((type*)(void*)((unsigned char*)workspace + (offset)))\n");
  const Text entries = text(
      "\nvoid ", name, "_reset(void* workspace) {\n",
      state_bytes == 0 ? "  (void)workspace;\n" : text("  memset(workspace, 0, ", state_bytes, ");\n"), starting_state_,
      "}\n\nint ", name, "_run", parameters, ") {\n  (void)workspace, (void)inputs, (void)outputs;\n", run_body(),
      "  return 0;\n}\n\nint ", name, "_run_block", parameters,
      ", size_t calls) {\n  (void)inputs, (void)outputs;\n  for (size_t call = 0; call < calls; ++call) {\n"
      "    const void* const from[] = {",
      moved_on("const char", "inputs", model_.inputs), "};\n    void* const to[] = {",
      moved_on("char", "outputs", model_.outputs), "};\n    if (", name,
      "_run(workspace, from, to)) return 1;\n  }\n  return 0;\n}\n");
  return text(
             "/* A model as C99: routines, a function for each step, the weights, and last the calls. Generated by "
             "torshq. */\n#include \"",
             header_file, "\"\n", routines_for(steps + entries), steps, '\n') +
         tables_.definitions() + entries;
}

}  // namespace torshq::detail::c
