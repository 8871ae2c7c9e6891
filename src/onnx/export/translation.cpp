#include "onnx/export/translation.hpp"

#include <algorithm>
#include <map>

#include "onnx/export/ports.hpp"
#include "quant/quantized_model.hpp"

namespace torshq::detail::onnx::exporting {
namespace {

constexpr const char* kUnfollowedSize = "a size or a number follows the dynamic axes by a rule that was not recognised";

std::vector<bool> calls_that_matter(const Capture& captured) {
  std::vector<bool> needed(captured.tensors.size()), matters(captured.calls.size());
  for (const std::size_t output : captured.outputs) needed[output] = true;
  for (std::size_t number = captured.calls.size(); number-- > 0;) {
    const Capture::Call& call = captured.calls[number];
    for (const std::size_t result : call.results) matters[number] = matters[number] || needed[result];
    for (const std::size_t input : call.inputs) {
      if (matters[number] && input != Capture::kAbsent) needed[input] = true;
    }
  }
  return matters;
}

class CaptureExporter {
 public:
  CaptureExporter(Module& model, const Traces& traces, GraphProto& graph, Findings& widened)
      : captured_(traces.first()),
        graph_(graph),
        out_(graph),
        shared_{traces, out_, {out_, widened}, SizeSolver(out_), std::vector<Wire>(captured_.tensors.size())} {
    for (const NamedTensors& state : {model.named_parameters(), model.named_buffers()}) {
      for (const auto& [name, tensor] : state) state_names_[TensorAccess::identity(tensor)] = name;
    }
    for (const auto& [path, module] : float_model_of(model).named_modules()) paths_[module] = path;
  }

  void run() {
    for (std::size_t input = 0; input < captured_.inputs.size(); ++input) {
      define(captured_.inputs[input], out_.existing(graph_.inputs[input].name, graph_.inputs[input].type));
    }
    const std::vector<bool> matters = calls_that_matter(captured_);
    for (std::size_t call = 0; call < matters.size(); ++call) {
      if (matters[call]) translate(call);
    }
    for (std::size_t output = 0; output < captured_.outputs.size(); ++output) give(output);
    shared_.refused.throw_if_any();
  }

 private:
  void define(std::size_t tensor, const Wire& wire) {
    shared_.wires[tensor] = wire;
    for (int axis = 0; axis < captured_.tensors[tensor].shape.rank(); ++axis) {
      shared_.sizes.learn(shared_.traces.extents(tensor, axis), wire, axis);
    }
  }

  void write_if_constant(std::size_t tensor, const std::string& path) {
    if (tensor == Capture::kAbsent || shared_.wires[tensor].present()) return;
    if (!shared_.traces.is_same_constant(tensor)) {
      shared_.refused.add("a tensor from host values changes with the dynamic axes; make it with arange() or full()",
                          path);
    }
    const Tensor& constant = captured_.tensors[tensor].constant;
    const auto named = state_names_.find(TensorAccess::identity(constant));
    shared_.wires[tensor] = out_.constant(named != state_names_.end() ? named->second : "constant", constant);
  }

  void translate(std::size_t number) {
    const Capture::Call& captured = captured_.calls[number];
    Call call(shared_, number, paths_[captured.module]);
    out_.set_scope(call.path);
    for (const std::size_t input : captured.inputs) write_if_constant(input, call.path);
    std::vector<Wire> results;
    for (const auto family : {translate_arithmetic, translate_arrangement, translate_layer}) {
      if (results.empty()) results = family(call);
    }
    if (results.empty()) results = {call.refuse("ONNX has no such op")};
    results.resize(captured.results.size(), Wire(results[0]));  // a refusal stands for all
    for (std::size_t place = 0; place < results.size(); ++place) define(captured.results[place], results[place]);
  }

  Dimension dimension_of(const Series& extents, const std::string& fallback_name) const {
    if (is_steady(extents)) return {static_cast<std::int64_t>(extents[0])};
    for (std::size_t input = 0; input < captured_.inputs.size(); ++input) {
      const std::vector<Dimension>& shape = graph_.inputs[input].shape;
      for (std::size_t axis = 0; axis < shape.size(); ++axis) {
        if (shared_.traces.extents(captured_.inputs[input], static_cast<int>(axis)) == extents) return shape[axis];
      }
    }
    return {-1, fallback_name};
  }

  void give(std::size_t output) {
    const std::size_t tensor = captured_.outputs[output];
    ValueInfo& declared = graph_.outputs[output];
    out_.set_scope("");
    write_if_constant(tensor, "");
    const Wire value = out_.cast(shared_.wires[tensor], declared.type);
    out_.alias(value, declared.name);
    for (int axis = 0; axis < captured_.tensors[tensor].shape.rank(); ++axis) {
      declared.shape.push_back(dimension_of(shared_.traces.extents(tensor, axis), text(declared.name, "_axis", axis)));
    }
  }

  const Capture& captured_;
  GraphProto& graph_;
  Writer out_;
  Translation shared_;
  std::map<const Handle*, std::string> state_names_;
  std::map<const Module*, std::string> paths_;
};

}  // namespace

Element lane_of(DType dtype) {
  return is_floating(dtype) ? Element::f32 : dtype == DType::boolean ? Element::boolean : Element::i64;
}

Call::Call(Translation& translation, std::size_t number, std::string module_path)
    : out(translation.out),
      qdq(translation.qdq),
      path(std::move(module_path)),
      shared_(translation),
      number_(number),
      call_(translation.traces.first().calls[number]) {}

Wire Call::input(std::size_t position) const {
  return has(position) ? out.cast(shared_.wires[tensor(position)], lane_of(entry(position).dtype)) : Wire();
}

Wire Call::numbers(std::size_t position) const {
  return input(position, is_floating(entry(position).dtype) ? Element::f32 : Element::i64);
}

std::vector<Series> Call::extents(std::size_t position) const {
  std::vector<Series> all;
  for (int axis = 0; axis < rank(position); ++axis) all.push_back(extents(position, axis));
  return all;
}

Series Call::series_of(FunctionRef<double(const Op&)> get) const {
  Series values;
  for (const Capture& each : shared_.traces.all()) values.push_back(get(*each.calls[number_].op));
  return values;
}

Wire Call::sizes(Span<Series> list) {
  std::vector<std::int64_t> steady;
  std::vector<Wire> parts;
  for (const Series& series : list) {
    if (is_steady(series)) steady.push_back(static_cast<std::int64_t>(series[0]));
    parts.push_back(shared_.sizes.solve(series));
    if (!parts.back().present()) return refuse(kUnfollowedSize);
  }
  if (steady.size() == list.size()) return out.integers(steady);
  return parts.size() == 1 ? parts[0] : out.node("Concat", parts, {{"axis", 0}});
}

Wire Call::scalar(const Series& series, Element type) {
  return is_steady(series) ? out.number(series[0], type) : out.cast(out.node("Squeeze", {sizes({series})}), type);
}

void Call::require_steady(const Series& series, const char* what) {
  if (!is_steady(series)) refuse(text("its ", what, " changes with the dynamic axes"));
}

Wire Call::refuse(const std::string& cause) {
  shared_.refused.add(text(op().name(), ": ", cause), path);
  return out.number(0);
}

Wire counting_to(Call& call, const Series& count) {
  return call.out.formula("Range(0, a, 1)", {call.scalar(count, Element::i64)});
}

GraphProto graph_from_capture(Module& model, const Tensors& inputs, const SaveOnnxOptions& options, Findings& widened) {
  GraphProto graph{"torshq"};
  const std::vector<std::string> input_names = port_names("input", options.input_names, inputs.size());
  for (std::size_t input = 0; input < inputs.size(); ++input) {
    if (!inputs[input].defined()) fail("save_onnx: example input ", input, " is undefined");
    ValueInfo declared{input_names[input], element_for(inputs[input].dtype()), true};
    for (const std::int64_t extent : inputs[input].shape()) declared.shape.push_back({extent});
    graph.inputs.push_back(std::move(declared));
  }
  const Traces traces(model, inputs, make_axes_dynamic(graph.inputs, options));

  const Capture& captured = traces.first();
  if (captured.outputs.empty()) fail("save_onnx: the model has no output");
  for (const std::string& name : port_names("output", options.output_names, captured.outputs.size())) {
    const std::size_t tensor = captured.outputs[graph.outputs.size()];
    if (tensor == Capture::kAbsent) fail("save_onnx: the model's output ", graph.outputs.size(), " is undefined");
    graph.outputs.push_back({name, element_for(captured.tensors[tensor].dtype), true});
  }
  require_distinct_ports(graph);
  CaptureExporter(model, traces, graph, widened).run();
  remove_unused(graph);
  return graph;
}

}  // namespace torshq::detail::onnx::exporting
