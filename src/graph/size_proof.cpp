#include "graph/size_proof.hpp"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/bytes.hpp"
#include "base/host.hpp"
#include "base/out_of_memory.hpp"
#include "graph/node_call.hpp"
#include "io/tensor_file.hpp"

namespace torshq::detail {
namespace {

using Sizes = std::vector<std::int64_t>;  // one for each dynamic axis

// A trace, split into the numbers that a rule might give and all the rest.
struct TraceSummary {
  explicit TraceSummary(Trace given) : trace(std::move(given)) {
    const auto note = [&](const void* data, std::size_t size) {
      structure.append(static_cast<const char*>(data), size) += '|';
    };
    const auto note_slots = [&](const std::vector<Slot>& slots) { note(slots.data(), slots.size() * sizeof(Slot)); };
    for (const Node& node : trace.graph.nodes) {
      structure += node.op != nullptr ? node.op->name() : node.standard->name;
      note_slots(node.inputs);
      note_slots(node.outputs);
      for (const LayerUse& use : node.layers) structure += use.name + '|';
      for (const SizeLink& link : node.sizes) structure += text(link.attribute, link.element, '|', link.value);
      for (const Attribute& attribute : node.attributes) {
        structure += attribute.name + static_cast<char>(attribute.kind) +
                     (attribute.strings.empty() ? "" : attribute.strings[0]);
        for (std::size_t element = 0; element < attribute.integers.size() + attribute.reals.size(); ++element) {
          const auto is_it = [&](const SizeLink& link) {
            return link.element == element && link.attribute == attribute.name;
          };
          if (std::any_of(node.sizes.begin(), node.sizes.end(), is_it)) continue;
          const double number =
              attribute.reals.empty() ? static_cast<double>(attribute.integers[element]) : attribute.reals[element];
          if (node.op != nullptr && std::abs(number) < 0x1p53) {
            numbers.push_back(number);
            places.push_back({static_cast<std::size_t>(&node - trace.graph.nodes.data()), &attribute, element});
            structure += '#';
          } else {
            note(attribute.reals.empty() ? static_cast<const void*>(&attribute.integers[element]) : &number,
                 sizeof number);
          }
        }
      }
    }
    note_slots(trace.graph.output_slots);
    for (const Trace::Extent& extent : trace.extents) {
      extents.push_back(static_cast<double>(extent.value));
      structure += extent.was_read ? 'r' : 'c';
    }
  }

  bool has_constants_of(const TraceSummary& other) const {
    for (Slot slot = 0; slot < trace.graph.constants.size(); ++slot) {
      const Tensor &ours = trace.graph.constants[slot].tensor, &theirs = other.trace.graph.constants[slot].tensor;
      if (ours.is_same(theirs)) continue;
      if (!ours.defined() || !theirs.defined() || ours.dtype() != theirs.dtype() ||
          !(value_of(ours).layout == value_of(theirs).layout))
        return false;
      if (value_of(ours).buffer != value_of(theirs).buffer && bytes_of(ours).view() != bytes_of(theirs).view())
        return false;
    }
    return true;
  }

  struct Place {
    std::size_t node;
    const Attribute* attribute;
    std::size_t element;
  };

  Trace trace;
  std::string structure;
  std::vector<double> numbers, extents;
  std::vector<Place> places;  // of the numbers
};

class SizeProver {
 public:
  SizeProver(CapturedFunction function, const std::vector<ValueType>& examples, Device device,
             const std::vector<DynamicAxis>& axes)
      : function_(function), examples_(examples), device_(device), axes_(axes), is_read_(axes.size()) {
    for (const DynamicAxis& axis : axes) {
      first_extent_.push_back(input_extents_.size());
      input_extents_.insert(input_extents_.end(), axis.places.begin(), axis.places.end());
      start_.push_back(std::max<std::int64_t>(axis.example, 2));  // an extent of 1 broadcasts, and is squeezed
    }
  }

  SizeProof prove(bool others_vary, std::int64_t most_sizes) {
    probe();
    propose_rules();
    const bool all_are_read = std::count(is_read_.begin(), is_read_.end(), false) == 0;
    guards_reads_ = (others_vary || !all_are_read) && propose_guards();
    if (!guards_reads_) is_read_.assign(axes_.size(), std::count(is_read_.begin(), is_read_.end(), true) != 0);
    choose_ranges(most_sizes);
    check_ranges();
    return {guarded_graph(), std::move(tried_), guards_reads_};
  }

 private:
  const TraceSummary& base() const { return probes_[0]; }

  std::vector<ValueType> inputs_at(const Sizes& sizes) const {
    std::vector<ValueType> types = examples_;
    for (std::size_t axis = 0; axis < axes_.size(); ++axis) {
      for (const auto& [input, position] : axes_[axis].places) types[input].shape[position] = sizes[axis];
    }
    return types;
  }

  TraceSummary trace_at(const Sizes& sizes) const {
    return TraceSummary(Trace(function_, symbolic_tensors(inputs_at(sizes), device_), input_extents_));
  }

  template <class... Parts>
  [[noreturn]] void refuse(std::size_t axis, const Parts&... cause) const {
    fail_on_input("the axis \"", axes_[axis].name, "\" cannot be dynamic: ", cause...);
  }

  // Each axis takes two more sizes: one suggests a rule, and the other weeds out the wrong ones.
  void probe() {
    Sizes sizes = start_;
    probes_.reserve(1 + 2 * axes_.size());
    probes_.push_back(trace_at(sizes));
    tried_.push_back(inputs_at(sizes));
    for (std::size_t axis = 0; axis < axes_.size(); ++axis) {
      const std::int64_t start = sizes[axis];
      Sizes working = {start};
      std::string refusal;
      for (const std::int64_t size :
           {2 * start + 1, 3 * start, 2 * start, start + 1, start + 2, start / 2, start - 1, start - 2, start / 4}) {
        if (working.size() == 3 || size < 2 || std::count(working.begin(), working.end(), size) != 0) continue;
        sizes[axis] = size;
        if (const auto failure = failure_of([&] { probes_.push_back(trace_at(sizes)); })) {
          if (refusal.empty()) refusal = text("at ", size, " the model fails: ", *failure);
          continue;
        }
        const TraceSummary &next = probes_.back(), &last = probes_[probes_.size() - 2];
        if (next.structure != base().structure)
          refuse(axis, "the model runs other ops at ", size, " than at ", start, ", as a loop over the axis does");
        if (!next.has_constants_of(base()))
          refuse(axis, "a tensor from host values changes with it; make that with arange() or full()");
        for (std::size_t extent = 0; extent < next.extents.size(); ++extent) {
          if (next.trace.extents[extent].was_read && next.extents[extent] != last.extents[extent])
            is_read_[axis] = true;
        }
        working.push_back(size);
        tried_.push_back(inputs_at(sizes));
      }
      if (working.size() < 3) refuse(axis, refusal);
      sizes[axis] = working.back();
    }
  }

  // Empty if the number is the same in every probe.
  Series varying(std::vector<double> TraceSummary::*list, std::size_t index) const {
    Series series;
    for (const TraceSummary& each : probes_) series.push_back((each.*list)[index]);
    return std::equal(series.begin() + 1, series.end(), series.begin()) ? Series() : series;
  }

  void propose_rules() {
    for (std::size_t number = 0; number < base().numbers.size(); ++number) {
      const Series wanted = varying(&TraceSummary::numbers, number);
      if (wanted.empty()) continue;
      const std::size_t node = base().places[number].node;
      std::vector<Series> known;
      for (const Trace::Extent& extent : base().trace.extents) {
        known.push_back(extent.was_read && extent.node < node ? varying(&TraceSummary::extents, known.size())
                                                              : Series());
      }
      const std::optional<SizeRule> rule = SizeRule::fitting(wanted, known);
      if (!rule)
        fail_on_input(base().trace.graph.nodes[node].op->name(),
                      ": a size or a number follows the dynamic axes by a rule that was not recognised");
      rules_.emplace(number, *rule);
    }
  }

  // Where axes vary that will not be checked, each read must be shown to be what it was in the checked runs.
  bool propose_guards() {
    std::vector<Series> known(input_extents_.size());
    for (std::size_t axis = 0; axis < axes_.size(); ++axis) {
      if (is_read_[axis]) known[first_extent_[axis]] = varying(&TraceSummary::extents, first_extent_[axis]);
    }
    for (std::size_t extent = 0; extent < base().extents.size(); ++extent) {
      const Series wanted = varying(&TraceSummary::extents, extent);
      if (!base().trace.extents[extent].was_read || wanted.empty()) continue;
      const std::optional<SizeRule> rule = SizeRule::fitting(wanted, known);
      if (!rule) return false;
      read_rules_.emplace(extent, *rule);
    }
    return true;
  }

  // The range that is narrowest for its example doubles, for as long as all can be checked.
  void choose_ranges(std::int64_t most_sizes) {
    constexpr std::int64_t kOpsForASize = 64;
    const auto ops = static_cast<std::int64_t>(base().trace.graph.nodes.size());
    std::int64_t allowed = most_sizes * kOpsForASize / std::max(ops, kOpsForASize);
    Sizes widths(axes_.size(), 2);
    std::vector<std::size_t> free;
    for (std::size_t axis = 0; axis < axes_.size(); ++axis) {
      if (is_read_[axis] && !axes_[axis].range) free.push_back(axis);
    }
    for (allowed >>= std::min<std::size_t>(free.size(), 62); allowed > 1 && !free.empty(); allowed /= 2) {
      const auto is_narrower = [&](std::size_t a, std::size_t b) {
        return widths[a] * start_[b] < widths[b] * start_[a];
      };
      widths[*std::min_element(free.begin(), free.end(), is_narrower)] *= 2;
    }
    for (std::size_t axis = 0; axis < axes_.size(); ++axis) {
      const std::int64_t lo = std::max<std::int64_t>(start_[axis] - widths[axis] / 2, 1);
      ranges_.push_back(is_read_[axis] ? axes_[axis].range.value_or(std::pair(lo, lo + widths[axis] - 1))
                                       : std::pair(start_[axis], start_[axis]));
    }
  }

  // Where the function itself fails there is no result to contradict.
  bool holds_at(const Sizes& sizes) const {
    std::optional<TraceSummary> found;
    if (failure_of([&] { found.emplace(trace_at(sizes)); }) || !found) return true;
    if (found->structure != base().structure || !found->has_constants_of(base())) return false;
    const auto is_as_proposed = [&](const std::map<std::size_t, SizeRule>& rules,
                                    std::vector<double> TraceSummary::*list, std::size_t index) {
      const auto rule = rules.find(index);
      return ((*found).*list)[index] ==
             (rule != rules.end() ? rule->second.value_for(found->extents) : (base().*list)[index]);
    };
    for (std::size_t number = 0; number < found->numbers.size(); ++number) {
      if (!is_as_proposed(rules_, &TraceSummary::numbers, number)) return false;
    }
    for (std::size_t extent = 0; guards_reads_ && extent < found->extents.size(); ++extent) {
      if (found->trace.extents[extent].was_read && !is_as_proposed(read_rules_, &TraceSummary::extents, extent))
        return false;
    }
    return true;
  }

  // Cuts the range of the axis on which these sizes lie farthest from the example.
  void exclude(const Sizes& sizes) {
    const auto distance = [&](std::size_t axis) {
      return std::abs(std::log(static_cast<double>(sizes[axis]) / static_cast<double>(start_[axis])));
    };
    std::size_t axis = 0;
    for (std::size_t other = 0; other < sizes.size(); ++other) axis = distance(other) > distance(axis) ? other : axis;
    if (sizes[axis] == start_[axis]) fail_on_input("the model does not run the same ops each time that it is called");
    if (axes_[axis].range || sizes[axis] == axes_[axis].example) {
      refuse(axis, "at ", sizes[axis], " the model does not follow the rules that it follows at ", start_[axis]);
    }
    (sizes[axis] > start_[axis] ? ranges_[axis].second : ranges_[axis].first) =
        sizes[axis] + (sizes[axis] > start_[axis] ? -1 : 1);
  }

  // Every size of the ranges. Each axis goes from the example outwards, so that the nearest failure is met first.
  void check_ranges(std::size_t axis, Sizes& sizes) {
    if (axis == axes_.size()) {
      if (!holds_at(sizes)) exclude(sizes);
      return;
    }
    const auto is_inside = [&] {
      for (std::size_t each = 0; each <= axis; ++each) {
        if (sizes[each] < ranges_[each].first || sizes[each] > ranges_[each].second) return false;
      }
      return true;
    };
    const std::int64_t middle = std::clamp(start_[axis], ranges_[axis].first, ranges_[axis].second);
    for (sizes[axis] = middle; is_inside(); ++sizes[axis]) check_ranges(axis + 1, sizes);
    for (sizes[axis] = middle - 1; is_inside(); --sizes[axis]) check_ranges(axis + 1, sizes);
  }

  void check_ranges() {
    Sizes sizes = start_;
    if (std::count(is_read_.begin(), is_read_.end(), true) != 0) check_ranges(0, sizes);
  }

  Graph guarded_graph() const {
    Graph graph = base().trace.graph;
    std::vector<Node> nodes = std::exchange(graph.nodes, {});
    std::vector<Slot> slots;
    for (const Trace::Extent& extent : base().trace.extents) slots.push_back(nodes[extent.node].outputs[0]);
    const auto guard = [&](Slot size, Slot lo, Slot hi, const std::string& of, const Module* module) {
      graph.nodes.push_back(standard_node(":guard", {size, lo, hi}, {}, {Attribute::of_string("of", of)}));
      graph.nodes.back().module = module;
    };
    std::size_t next = 0, extent = 0;
    for (; next < input_extents_.size(); ++next) graph.nodes.push_back(nodes[next]);
    for (std::size_t axis = 0; axis < axes_.size(); ++axis) {
      if (!is_read_[axis]) continue;
      const std::string of = "the axis \"" + axes_[axis].name + '"';
      const Slot size = slots[first_extent_[axis]];
      guard(size, graph.add_number(ranges_[axis].first), graph.add_number(ranges_[axis].second), of, nullptr);
      for (std::size_t place = 1; place < axes_[axis].places.size(); ++place)
        guard(slots[first_extent_[axis] + place], size, size, of, nullptr);
      if (axes_[axis].range) continue;
      warn(text(ErrorSubject::prefix(), "forward() reads ", of,
                " as a plain number, so the file takes the sizes that were checked, from ", ranges_[axis].first, " to ",
                ranges_[axis].second, "; size_ranges asks for others"));
    }
    for (auto rule = rules_.begin(); next <= nodes.size(); ++next) {
      for (; extent < slots.size() && base().trace.extents[extent].node < next; ++extent) {
        const Trace::Extent& read = base().trace.extents[extent];
        if (!guards_reads_ || !read.was_read) continue;
        const auto own = read_rules_.find(extent);
        const Slot expected = own != read_rules_.end() ? own->second.write(graph, slots) : graph.add_number(read.value);
        const Node& shape = base().trace.graph.nodes[read.node];
        if (expected != slots[extent])
          guard(slots[extent], expected, expected, text("axis ", shape.integer_or("start", 0), " of a tensor"),
                shape.module);
      }
      if (next == nodes.size()) break;
      for (; rule != rules_.end() && base().places[rule->first].node == next; ++rule) {
        const TraceSummary::Place& place = base().places[rule->first];
        nodes[next].sizes.push_back({place.attribute->name, place.element, rule->second.write(graph, slots)});
      }
      graph.nodes.push_back(std::move(nodes[next]));
    }
    return graph;
  }

  CapturedFunction function_;
  const std::vector<ValueType>& examples_;
  Device device_;
  const std::vector<DynamicAxis>& axes_;
  std::vector<std::pair<std::size_t, int>> input_extents_;  // the first of each trace's extents
  std::vector<std::size_t> first_extent_;                   // of each axis, among those
  Sizes start_;
  std::vector<TraceSummary> probes_;
  std::vector<std::vector<ValueType>> tried_;
  std::vector<bool> is_read_;                           // for each axis: whether a read follows it
  std::map<std::size_t, SizeRule> rules_, read_rules_;  // for the numbers, and the reads, that vary
  bool guards_reads_ = false;
  std::vector<std::pair<std::int64_t, std::int64_t>> ranges_;
};

}  // namespace

SizeProof prove_sizes(CapturedFunction function, const std::vector<ValueType>& examples, Device device,
                      const std::vector<DynamicAxis>& axes, bool others_vary, std::int64_t most_sizes) {
  return SizeProver(function, examples, device, axes).prove(others_vary, most_sizes);
}

}  // namespace torshq::detail
