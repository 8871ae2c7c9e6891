// A model that is a graph, and so needs no code of its own: one from load_model() or load_onnx().
#pragma once
#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "graph/port.hpp"
#include "runtime/module.hpp"

namespace torshq {

class GraphModel;

namespace detail {
struct Graph;
struct GraphAccess;
class GraphReplays;
const Graph& graph_in(const GraphModel& model);
}  // namespace detail

// It starts in eval(). Several threads may run one at once.
class GraphModel : public Module {
 public:
  ~GraphModel() override;

  // In the order of call()'s arguments and results.
  const std::vector<ModelPort>& inputs() const;
  const std::vector<ModelPort>& outputs() const;
  std::vector<std::string> input_names() const;
  std::vector<std::string> output_names() const;

  // Every output, by name. An input that is missing, or that the model does not have, throws.
  TensorMap run(const TensorMap& named_inputs);

  Device device() const override;

 protected:
  GraphModel();

 private:
  friend struct detail::GraphAccess;
  friend const detail::Graph& detail::graph_in(const GraphModel& model);

  Tensors forward_many(const Tensors& inputs) final;
  void after_move(Device device) final;
  const void* class_tag() const final { return &detail::module_class_tag<GraphModel>; }

  std::unique_ptr<detail::Graph> graph_;
  std::unique_ptr<detail::GraphReplays> replays_;
  std::vector<const Module*> layers_;
};

// A file from save_model() or QuantizedModel::save(), on the CPU. The file is checked whole and copied, so it may then
// be changed or deleted.
std::shared_ptr<GraphModel> load_model(const std::string& path);
std::shared_ptr<GraphModel> load_model(const void* bytes, std::size_t size);

}  // namespace torshq
