// Writes a module's captured ops as a graph.
//
// Between the graph's inputs and its outputs, floats travel as f32 and integers as i64, which every runtime has all
// of its kernels for.
#pragma once
#include <string>
#include <vector>

#include "onnx/export/qdq.hpp"
#include "onnx/export/trace.hpp"
#include "onnx/onnx.hpp"

namespace torshq::detail::onnx::exporting {

Element lane_of(DType dtype);

// What the calls of one graph share.
struct Translation {
  const Traces& traces;
  Writer& out;
  QdqWriter qdq;
  SizeSolver sizes;
  std::vector<Wire> wires;  // for each captured tensor
  Findings refused = {};
};

// One call, as its translation sees it.
class Call {
 public:
  static constexpr std::size_t kResult = ~std::size_t{0};  // in place of an input: the first result

  Call(Translation& translation, std::size_t number, std::string module_path);

  const Op& op() const { return *call_.op; }
  std::size_t input_count() const { return call_.inputs.size(); }
  bool has(std::size_t input) const { return input < input_count() && call_.inputs[input] != Capture::kAbsent; }
  // In its lane. Absent for an input that is left out.
  Wire input(std::size_t position) const;
  Wire input(std::size_t position, Element type) const { return out.cast(input(position), type); }
  // The same, but booleans are i64.
  Wire numbers(std::size_t position) const;
  const Capture::Entry& entry(std::size_t position) const { return shared_.traces.first().tensors[tensor(position)]; }
  int rank(std::size_t position) const { return entry(position).shape.rank(); }
  Series extents(std::size_t position, int axis) const { return shared_.traces.extents(tensor(position), axis); }
  std::vector<Series> extents(std::size_t position) const;

  // An attribute, in each capture.
  template <class Class, class Getter>
  Series series(const Class& /*op*/, const Getter& get) const {
    return series_of([&](const Op& each) { return static_cast<double>(get(static_cast<const Class&>(each))); });
  }
  bool can_compute(const Series& size) const { return shared_.sizes.solve(size).present(); }
  // These refuse the call if they cannot follow the dynamic axes.
  Wire sizes(Span<Series> list);                    // i64, of one axis
  Wire scalar(const Series& series, Element type);  // of no axis
  void require_steady(const Series& series, const char* what);
  // Notes the cause, and gives a stand-in so that later calls are looked at too.
  Wire refuse(const std::string& cause);

  Writer& out;
  QdqWriter& qdq;
  const std::string path;  // of the module that issued it

 private:
  std::size_t tensor(std::size_t position) const {
    return position == kResult ? call_.results[0] : call_.inputs[position];
  }
  Series series_of(FunctionRef<double(const Op&)> get) const;

  Translation& shared_;
  std::size_t number_;
  const Capture::Call& call_;
};

// Each gives the call's results, or nothing for an op that is not of its family.
std::vector<Wire> translate_arithmetic(Call& call);
std::vector<Wire> translate_arrangement(Call& call);
std::vector<Wire> translate_layer(Call& call);

// 0, 1, ... up to `count`, as i64.
Wire counting_to(Call& call, const Series& count);

GraphProto graph_from_capture(Module& model, const Tensors& inputs, const SaveOnnxOptions& options, Findings& widened);

}  // namespace torshq::detail::onnx::exporting
