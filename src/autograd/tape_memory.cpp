// The report of what a tape keeps alive.
#include <algorithm>
#include <map>

#include "autograd/tape_log.hpp"

namespace torshq {

detail::TapeHoldings detail::holdings_of(const Recording& recording) {
  TapeHoldings holdings;
  holdings.ops.reserve(recording.entries.size());
  std::vector<bool> is_result(recording.variables.size());  // a watched tensor may be a result of another tape
  const auto made_here = [&](const Buffer& buffer) {
    const auto found = recording.variables.find(buffer.origin);
    return found != recording.variables.end() && is_result[found->second];
  };
  const auto hold = [&](const Tensor& tensor, bool is_field) {
    const Buffer& buffer = *TensorAccess::identity(tensor)->value.buffer;
    const HeldBuffer::Kind kind = made_here(buffer) ? HeldBuffer::Kind::snapshot
                                  : is_field        ? HeldBuffer::Kind::field
                                                    : HeldBuffer::Kind::input;
    holdings.buffers.push_back({&buffer, buffer.bytes, kind, holdings.ops.size() - 1});
  };
  auto leaf = recording.leaves.begin();  // in the order of their variables, which is that of their first use
  for (const Recording::Entry& entry : recording.entries) {
    holdings.ops.push_back(entry.op->name());
    const Recording::Operand* operands = recording.operands_of(entry);
    for (std::size_t place = 0; place < entry.inputs + entry.results + entry.fields; ++place) {
      const Recording::Operand& operand = operands[place];
      if (place >= entry.inputs && operand.variable != kNoVariable) is_result[operand.variable] = true;
      if (operand.saved.defined()) hold(operand.saved, place >= entry.inputs + entry.results);
      for (; operand.variable != kNoVariable && leaf != recording.leaves.end() && leaf->variable <= operand.variable;
           ++leaf) {
        hold(leaf->parameter, false);
      }
    }
  }
  return holdings;
}

TapeMemory detail::memory_report(const TapeHoldings& holdings) {
  std::map<std::string, TapeMemory::Op> by_name;
  for (const char* op : holdings.ops) ++by_name[op].nodes;
  // A buffer is charged to the first op that holds it.
  std::map<const void*, HeldBuffer> distinct;
  for (const HeldBuffer& held : holdings.buffers) {
    HeldBuffer& first = distinct.try_emplace(held.buffer, held).first->second;
    first.kind = std::max(first.kind, held.kind);
  }

  TapeMemory memory;
  memory.nodes = static_cast<std::int64_t>(holdings.ops.size());
  for (const auto& [address, held] : distinct) {
    (held.kind == HeldBuffer::Kind::input      ? memory.bytes_inputs
     : held.kind == HeldBuffer::Kind::snapshot ? memory.bytes_snapshots
                                               : memory.bytes_fields) += held.bytes;
    memory.bytes_total += held.bytes;
    by_name[holdings.ops[held.entry]].bytes += held.bytes;
  }
  for (const auto& [name, op] : by_name) memory.by_op.push_back({name, op.nodes, op.bytes});
  std::sort(memory.by_op.begin(), memory.by_op.end(), [](const TapeMemory::Op& a, const TapeMemory::Op& b) {
    return a.bytes != b.bytes ? a.bytes > b.bytes : a.op < b.op;
  });
  return memory;
}

std::string TapeMemory::str() const {
  using detail::byte_count;
  std::string report = detail::text("Gradient tape: ", nodes, nodes == 1 ? " op, " : " ops, ", byte_count(bytes_total),
                                    " (inputs ", byte_count(bytes_inputs), ", snapshots ", byte_count(bytes_snapshots),
                                    ", fields ", byte_count(bytes_fields), "). Clearing it would free up to ",
                                    byte_count(bytes_snapshots + bytes_fields), ".\n");
  for (const Op& op : by_op) report += detail::text("  ", op.op, " x", op.nodes, ": ", byte_count(op.bytes), "\n");
  return report;
}

}  // namespace torshq
