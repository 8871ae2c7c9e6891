#include "base/bytes.hpp"
#include "base/host.hpp"
#include "io/file.hpp"
#include "onnx/export/translation.hpp"
#include "onnx/onnx.hpp"
#include "quant/model_graph.hpp"

namespace torshq {

void save_onnx(const std::string& path, Module& model, const Tensors& example_inputs, const SaveOnnxOptions& options) {
  detail::require_extension_of(".onnx", path);
  detail::AtomicFile file(path);
  detail::onnx::exporting::Findings widened;
  {
    const detail::ErrorSubject subject("save_onnx");
    const detail::Graph graph = detail::graph_of(model, example_inputs, {options});
    if (const std::vector<std::string> products = detail::integer_products_in(graph); !products.empty()) {
      detail::fail_on_input(
          "ONNX has no attention on integers, so these products cannot be written: ", detail::quoted_list(products),
          ". Leave \"attention\" out of the recipe, or save as .safetensors");
    }
    const detail::AsideScope aside;
    detail::onnx::exporting::write_model_file(
        detail::onnx::exporting::GraphExport(graph, example_inputs, widened).model(), path, file);
  }
  for (const std::string& line : widened.lines()) detail::warn("save_onnx: " + line);
}

}  // namespace torshq
