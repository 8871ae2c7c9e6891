// Builds the models of the importer's tests.
#pragma once
#include <doctest/doctest.h>

#include <algorithm>
#include <string>
#include <vector>

#include "graph/node_call.hpp"
#include "onnx/import/importer.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/creation.hpp"
#include "quant/save_model.hpp"
#include "support/devices.hpp"
#include "support/temporary_folder.hpp"

namespace torshq::detail::onnx::importing {

using Names = std::vector<std::string>;

class Builder {
 public:
  explicit Builder(std::int64_t opset = 21) { model.opsets = {{"", opset}}; }

  // An extent of -1 is dynamic.
  std::string input(const std::string& name, const Integers& extents, Element type = Element::f32) {
    ValueInfo& info = model.graph.inputs.emplace_back(ValueInfo{name, type, true});
    for (const std::int64_t extent : extents) {
      info.shape.push_back({extent, extent < 0 ? text("axis", info.shape.size()) : ""});
    }
    return name;
  }
  std::string stored(const std::string& name, const Tensor& values) {
    std::string bytes(static_cast<std::size_t>(values.numel()) * dtype_size(values.dtype()), '\0');
    values.copy_to(bytes.data());
    return stored(name, element_of_dtype(values.dtype()), values.shape(), bytes);
  }
  std::string nibbles(const std::string& name, Element type, const Tensor& codes) {
    const std::vector<int> values = codes.to_vector<int>();
    std::string bytes((values.size() + 1) / 2, '\0');
    for (std::size_t at = 0; at < values.size(); ++at) {
      bytes[at / 2] = static_cast<char>(bytes[at / 2] | (values[at] & 15) << (at % 2 * 4));
    }
    return stored(name, type, codes.shape(), bytes);
  }
  std::string number(Scalar value, DType dtype = DType::f32) { return stored(fresh(), full({}, value, dtype)); }
  std::string list(const Integers& values) {
    return op("Constant", {}, {AttributeProto::of_integers("value_ints", values)});
  }

  std::string op(const std::string& type, Names inputs, std::vector<AttributeProto> attributes = {},
                 std::string name = {}) {
    model.graph.nodes.push_back({type, std::move(inputs), {fresh()}, std::move(attributes), std::move(name)});
    return model.graph.nodes.back().outputs[0];
  }
  Names ops(const std::string& type, Names inputs, std::size_t outputs, std::vector<AttributeProto> attributes = {}) {
    op(type, std::move(inputs), std::move(attributes));
    Names& given = model.graph.nodes.back().outputs;
    while (given.size() < outputs) given.push_back(fresh());
    return given;
  }
  // The nodes that `write` adds, as a graph of their own, whose outputs it gives.
  AttributeProto body(const char* name, const Names& inputs, FunctionRef<Names()> write) {
    GraphProto outer = std::exchange(model.graph, {});
    for (const std::string& given : inputs) model.graph.inputs.push_back({given});
    for (const std::string& result : write()) output(result);
    return AttributeProto::of_graph(name, std::exchange(model.graph, std::move(outer)));
  }
  Builder& output(const std::string& name, Element type = Element::f32) {
    model.graph.outputs.push_back({name, type});
    return *this;
  }

  std::shared_ptr<OnnxModel> load() const {
    const std::string bytes = serialize(model);
    std::shared_ptr<OnnxModel> loaded = load_onnx(bytes.data(), bytes.size());
    loaded->to(testing::test_device());
    return loaded;
  }

  ModelProto model{10};

 private:
  std::string fresh() { return text("val_", count_++); }
  std::string stored(const std::string& name, Element type, const Shape& shape, const std::string& bytes) {
    model.graph.initializers.push_back(
        make_tensor(name, type, {shape.begin(), shape.end()}, bytes.data(), bytes.size()));
    return name;
  }

  int count_ = 0;
};

inline AttributeProto whole(const char* name, std::int64_t value) { return AttributeProto::of_integer(name, value); }
inline AttributeProto wholes(const char* name, const Integers& values) {
  return AttributeProto::of_integers(name, values);
}
inline Tensor placed(const Tensor& x) { return x.to(testing::test_device()); }

inline void check_close(const Tensor& given, const Tensor& expected, double tolerance = 1e-5) {
  REQUIRE(given.shape() == expected.shape());
  const Tensor truth = expected.to(Device::cpu()).to(DType::f32);
  const Tensor error = amax(torshq::abs(given.to(Device::cpu()).to(DType::f32) - truth));
  CHECK(error.item<double>() <= tolerance * amax(torshq::abs(truth)).item<double>());
}

// The model's outputs, which a copy that has been saved and loaded must give too.
inline Tensors outputs_of(const Builder& graph, Tensors inputs) {
  for (Tensor& input : inputs) input = placed(input);
  const auto model = graph.load();
  Tensors outputs = model->call(inputs);
  const testing::TemporaryFolder folder;
  save_model(folder / "model.safetensors", *model, {});
  const auto loaded = load_model(folder / "model.safetensors");
  loaded->to(testing::test_device());
  const Tensors again = loaded->call(inputs);
  CHECK(std::equal(outputs.begin(), outputs.end(), again.begin(), again.end(), torshq::equal));
  return outputs;
}

// The ops that are left to run.
inline Names steps_of(const OnnxModel& model) {
  Names ops;
  graph_in(model).visit_nodes([&](const Node& node) {
    if (node.branches.empty()) ops.push_back(node.standard->name + std::string(node.layers.empty() ? "" : " integer"));
  });
  return ops;
}

// In the parts, an apostrophe stands for a quotation mark too.
inline void check_refused(FunctionRef<void()> action, const Names& parts) {
  try {
    action();
    FAIL("it was not refused: ", parts[0]);
  } catch (const Error& error) {
    std::string message = error.what();
    std::replace(message.begin(), message.end(), '"', '\'');
    for (const std::string& part : parts)
      CHECK_MESSAGE(message.find(part) != std::string::npos, part, " in: ", message);
  }
}

}  // namespace torshq::detail::onnx::importing
