#include "onnx/export/trace.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <optional>

#include "base/out_of_memory.hpp"
#include "ops/shape/creation.hpp"
#include "plan/modes.hpp"

namespace torshq::detail::onnx::exporting {
namespace {

using AxisSizes = std::map<std::string, std::int64_t>;

// Reading one throws, so that no value is taken for a constant.
Tensor unreadable_input(const Shape& shape, const Tensor& example) {
  const ModeScope at_once(Mode::eager);
  Tensor input = full(shape, 0, example.dtype(), example.device());
  value_of(input).buffer->symbolic = true;
  return input;
}

Capture capture_at(Module& model, const Tensors& examples, const AxisNames& dynamic_axes, const AxisSizes& sizes) {
  Tensors inputs;
  for (std::size_t input = 0; input < examples.size(); ++input) {
    Shape shape = examples[input].shape();
    for (const auto& [axis, name] : dynamic_axes[input]) shape[axis] = sizes.at(name);
    inputs.push_back(unreadable_input(shape, examples[input]));
  }
  const ModeScope deferred(Mode::deferred);
  return capture([&](const Tensors& given) { return model.call(given); }, inputs);
}

// The message of the Error that `work` throws, if it does.
std::optional<std::string> failure_of(FunctionRef<void()> work) {
#if defined(__cpp_exceptions) || defined(_CPPUNWIND)
  try {
    work();
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error& error) {
    return error.what();
  }
#else
  work();
#endif
  return std::nullopt;
}

// An extent of 1 broadcasts and is squeezed, so a model is looked at with 2 instead.
AxisSizes starting_sizes(const Tensors& inputs, const AxisNames& dynamic_axes) {
  AxisSizes sizes;
  for (std::size_t input = 0; input < inputs.size(); ++input) {
    for (const auto& [axis, name] : dynamic_axes[input]) {
      const std::int64_t extent = inputs[input].size(axis);
      const std::int64_t earlier = sizes.emplace(name, extent).first->second;
      if (earlier != extent) {
        fail("save_onnx: the axes named \"", name, "\" are of two sizes in the example, ", earlier, " and ", extent);
      }
    }
  }
  for (auto& entry : sizes) entry.second = std::max<std::int64_t>(entry.second, 2);
  return sizes;
}

bool have_same_calls(const Capture& a, const Capture& b) {
  const auto same_call = [](const Capture::Call& x, const Capture::Call& y) {
    return std::strcmp(x.op->name(), y.op->name()) == 0 && x.inputs == y.inputs && x.results == y.results &&
           x.module == y.module;
  };
  const auto same_kind = [](const Capture::Entry& x, const Capture::Entry& y) {
    return x.dtype == y.dtype && x.shape.rank() == y.shape.rank();
  };
  return a.outputs == b.outputs &&
         std::equal(a.calls.begin(), a.calls.end(), b.calls.begin(), b.calls.end(), same_call) &&
         std::equal(a.tensors.begin(), a.tensors.end(), b.tensors.begin(), b.tensors.end(), same_kind);
}

}  // namespace

bool is_steady(const Series& series) {
  const auto same = [&](double value) { return value == series[0] || (std::isnan(value) && std::isnan(series[0])); };
  return std::all_of(series.begin(), series.end(), same);
}

// Each axis takes two more sizes: one gives the rule by which other sizes follow it, and the other tests that.
Traces::Traces(Module& model, const Tensors& inputs, const AxisNames& dynamic_axes) {
  AxisSizes sizes = starting_sizes(inputs, dynamic_axes);
  captures_.push_back(capture_at(model, inputs, dynamic_axes, sizes));
  for (auto& entry : sizes) {
    const std::int64_t start = entry.second;
    std::vector<std::int64_t> working = {start};
    std::string refusal;
    for (const std::int64_t size :
         {2 * start + 1, 3 * start, 2 * start, start + 1, start + 2, start / 2, start - 1, start - 2, start / 4}) {
      if (working.size() == 3 || size < 2 || std::count(working.begin(), working.end(), size) != 0) continue;
      entry.second = size;
      if (const auto failure =
              failure_of([&] { captures_.push_back(capture_at(model, inputs, dynamic_axes, sizes)); })) {
        if (refusal.empty()) refusal = text("at ", size, " the model fails: ", *failure);
        continue;
      }
      if (!have_same_calls(captures_[0], captures_.back())) {
        fail("save_onnx: the axis \"", entry.first, "\" cannot be dynamic: the model runs other ops at ", size,
             " than at ", start, ", as a loop over the axis does");
      }
      working.push_back(size);
    }
    if (working.size() < 3) fail("save_onnx: the axis \"", entry.first, "\" cannot be dynamic: ", refusal);
    entry.second = working.back();
  }
}

Series Traces::extents(std::size_t tensor, int axis) const {
  Series series;
  for (const Capture& each : captures_) series.push_back(static_cast<double>(each.tensors[tensor].shape[axis]));
  return series;
}

bool Traces::is_same_constant(std::size_t tensor) const {
  const Tensor& one = first().tensors[tensor].constant;
  const Element type = element_for(one.dtype());
  return std::all_of(captures_.begin(), captures_.end(), [&](const Capture& each) {
    const Tensor& other = each.tensors[tensor].constant;
    return other.is_same(one) ||
           (other.shape() == one.shape() && bytes_as(other, type).view() == bytes_as(one, type).view());
  });
}

void SizeSolver::learn(const Series& extents, const Wire& tensor, int axis) {
  const auto is_it = [&](const Known& known) { return known.extents == extents; };
  if (!is_steady(extents) && std::none_of(known_.begin(), known_.end(), is_it))
    known_.push_back({extents, tensor, axis});
}

Wire SizeSolver::read(const Known& known) {
  return out_.node("Shape", {known.tensor}, {{"start", known.axis}, {"end", known.axis + 1}});
}

// wanted = (basis * rise + offset) / run, with nothing left over.
Wire SizeSolver::follow(const Series& wanted, const Series& basis, FunctionRef<Wire()> write_basis) {
  std::size_t other = 0;
  while (other < basis.size() && basis[other] == basis[0]) ++other;
  if (other == basis.size()) return {};
  double rise = wanted[other] - wanted[0];
  double run = basis[other] - basis[0];
  const auto common = static_cast<double>(std::gcd(static_cast<std::int64_t>(rise), static_cast<std::int64_t>(run)));
  rise /= std::copysign(common, run);
  run /= std::copysign(common, run);
  const double offset = wanted[0] * run - basis[0] * rise;
  for (std::size_t index = 0; index < basis.size(); ++index) {
    if (wanted[index] * run != basis[index] * rise + offset) return {};
  }
  // A fraction is believed only of a plain multiple: with an offset it may be a division that rounds.
  if (run != 1 && offset != 0) return {};
  Wire size = write_basis();
  if (rise != 1) size = out_.node("Mul", {size, out_.number(rise, Element::i64)});
  if (offset != 0) size = out_.node("Add", {size, out_.number(offset, Element::i64)});
  return run == 1 ? size : out_.node("Div", {size, out_.number(run, Element::i64)});
}

Wire SizeSolver::solve(const Series& series) {
  const auto is_whole = [](double value) { return std::abs(value) < 0x1p53 && value == std::floor(value); };
  if (!std::all_of(series.begin(), series.end(), is_whole)) return {};
  if (is_steady(series)) return out_.integers({static_cast<std::int64_t>(series[0])});
  for (const Known& known : known_) {
    if (known.extents == series) return read(known);
  }
  for (const Known& known : known_) {
    Wire size = follow(series, known.extents, [&] { return read(known); });
    if (size.present()) return size;
  }
  for (const char* op : {"Mul", "Add", "Sub"}) {
    for (std::size_t first = 0; first < known_.size(); ++first) {
      for (std::size_t second = first; second < known_.size(); ++second) {
        Series both = known_[first].extents;
        for (std::size_t index = 0; index < both.size(); ++index) {
          const double term = known_[second].extents[index];
          both[index] = op[0] == 'M' ? both[index] * term : both[index] + (op[0] == 'A' ? term : -term);
        }
        Wire size = follow(series, both, [&] { return out_.node(op, {read(known_[first]), read(known_[second])}); });
        if (size.present()) return size;
      }
    }
  }
  return {};
}

}  // namespace torshq::detail::onnx::exporting
