// A module's ops at several sizes of its dynamic axes, and the sizes among them that the graph must compute.
#pragma once
#include <cstddef>
#include <map>
#include <string>
#include <vector>

#include "graph/capture.hpp"
#include "onnx/export/writer.hpp"
#include "runtime/module.hpp"

namespace torshq::detail::onnx::exporting {

// One number, as it was in each capture.
using Series = std::vector<double>;
bool is_steady(const Series& series);

// For each input, its dynamic axes and their names.
using AxisNames = std::vector<std::map<int, std::string>>;

// The captures have the same calls on the same tensors, and differ only in sizes and attributes.
class Traces {
 public:
  // Throws if the ops themselves depend on a dynamic axis, or on the inputs' values.
  Traces(Module& model, const Tensors& inputs, const AxisNames& dynamic_axes);

  const std::vector<Capture>& all() const { return captures_; }
  const Capture& first() const { return captures_[0]; }
  Series extents(std::size_t tensor, int axis) const;
  bool is_same_constant(std::size_t tensor) const;

 private:
  std::vector<Capture> captures_;
};

// Writes a series in terms of the extents that the graph has so far.
class SizeSolver {
 public:
  explicit SizeSolver(Writer& writer) : out_(writer) {}

  void learn(const Series& extents, const Wire& tensor, int axis);
  // i64 [1]: a fraction of one extent, or of the product, the sum or the difference of two, plus a constant. Absent if
  // the series is none of those.
  Wire solve(const Series& series);

 private:
  struct Known {
    Series extents;
    Wire tensor;
    std::int64_t axis;
  };
  Wire read(const Known& known);
  Wire follow(const Series& wanted, const Series& basis, FunctionRef<Wire()> write_basis);

  Writer& out_;
  std::vector<Known> known_;
};

}  // namespace torshq::detail::onnx::exporting
