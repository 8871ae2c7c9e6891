#include "graph/size_rule.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace torshq::detail {
namespace {

// Sets the rule's line through the first two points that differ, and tells whether the others lie on it.
bool fit_line(SizeRule& rule, const Series& wanted, const std::vector<Series>& extents) {
  Series basis;
  for (std::size_t capture = 0; capture < wanted.size(); ++capture) {
    std::vector<double> at(extents.size());
    for (const std::size_t term : rule.terms) at[term] = extents[term][capture];
    basis.push_back(rule.value_for(at));
  }
  std::size_t other = 0;
  while (other < basis.size() && basis[other] == basis[0]) ++other;
  if (other == basis.size()) return false;
  const double rise = wanted[other] - wanted[0], run = basis[other] - basis[0];
  const double common = std::copysign(
      static_cast<double>(std::gcd(static_cast<std::int64_t>(rise), static_cast<std::int64_t>(run))), run);
  rule.rise = rise / common;
  rule.run = run / common;
  rule.offset = wanted[0] * rule.run - basis[0] * rule.rise;
  for (std::size_t capture = 0; capture < basis.size(); ++capture) {
    if (wanted[capture] * rule.run != basis[capture] * rule.rise + rule.offset) return false;
  }
  return rule.run == 1 || rule.offset == 0;  // a fraction with an offset is more likely a division that rounds
}

}  // namespace

std::optional<SizeRule> SizeRule::fitting(const Series& wanted, const std::vector<Series>& extents) {
  const auto is_whole = [](double value) { return std::abs(value) < 0x1p53 && value == std::floor(value); };
  if (!std::all_of(wanted.begin(), wanted.end(), is_whole)) return std::nullopt;
  std::vector<std::size_t> distinct;
  for (std::size_t extent = 0; extent < extents.size(); ++extent) {
    if (extents[extent] == wanted) return SizeRule{"Mul", {extent}};
    const auto is_same = [&](std::size_t known) { return extents[known] == extents[extent]; };
    if (!extents[extent].empty() && std::none_of(distinct.begin(), distinct.end(), is_same)) distinct.push_back(extent);
  }
  std::vector<SizeRule> proposals;
  for (const std::size_t first : distinct) proposals.push_back({"Mul", {first}});
  for (const char* op : {"Mul", "Add", "Sub"}) {
    for (const std::size_t first : distinct) {
      for (const std::size_t second : distinct) proposals.push_back({op, {first, second}});
    }
  }
  for (std::size_t first = 0; first + 2 < distinct.size(); ++first)
    proposals.push_back({"Mul", {distinct[first], distinct[first + 1], distinct[first + 2]}});
  for (SizeRule& proposal : proposals) {
    if (fit_line(proposal, wanted, extents)) return proposal;
  }
  return std::nullopt;
}

double SizeRule::value_for(const std::vector<double>& extents) const {
  double basis = extents[terms[0]];
  for (std::size_t term = 1; term < terms.size(); ++term) {
    const double next = extents[terms[term]];
    basis = op[0] == 'M' ? basis * next : op[0] == 'A' ? basis + next : basis - next;
  }
  return std::trunc((basis * rise + offset) / run);
}

Slot SizeRule::write(Graph& graph, const std::vector<Slot>& extents) const {
  Slot value = extents[terms[0]];
  const auto apply = [&](const char* name, Slot other) {
    graph.nodes.push_back(standard_node(name, {value, other}, {graph.add_slot()}));
    value = graph.nodes.back().outputs[0];
  };
  for (std::size_t term = 1; term < terms.size(); ++term) apply(op, extents[terms[term]]);
  if (rise != 1) apply("Mul", graph.add_number(static_cast<std::int64_t>(rise)));
  if (offset != 0) apply("Add", graph.add_number(static_cast<std::int64_t>(offset)));
  if (run != 1) apply("Div", graph.add_number(static_cast<std::int64_t>(run)));
  return value;
}

}  // namespace torshq::detail
