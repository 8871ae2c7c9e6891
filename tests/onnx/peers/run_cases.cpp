// Runs every case of a folder that one of the scripts beside it wrote, and prints a line for each.
//   onnx_cases FOLDER LEAST_PASSED
// It fails if any case gives a wrong result, or too few pass. A case with a file `layers` must have those layers,
// and one with a file `integer_layers` that many on the integer kernels. Saved and loaded, each gives the same bits.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <set>

#include "base/out_of_memory.hpp"
#include "io/file.hpp"
#include "io/tensor_file.hpp"
#include "onnx/import/importer.hpp"
#include "quant/quantized_model.hpp"
#include "quant/save_model.hpp"

namespace {

using namespace torshq;
using std::filesystem::path;

// A TensorProto is parsed as the one initializer of a model.
std::string as_field(char tag, const std::string& message) {
  std::string field(1, tag);
  std::size_t size = message.size();
  for (; size >= 0x80; size >>= 7U) field += static_cast<char>(size | 0x80U);
  return field + static_cast<char>(size) + message;
}

Tensors read_tensors(const path& folder, const std::string& kind) {
  Tensors tensors;
  for (path file; exists(file = folder / (kind + '_' + std::to_string(tensors.size()) + ".pb"));) {
    const auto bytes =
        std::make_shared<std::string>(as_field(7 << 3 | 2, as_field(5 << 3 | 2, detail::read_file(file))));
    detail::Bytes owned = detail::Bytes::borrowed(bytes->data(), bytes->size());
    owned.owner = bytes;
    tensors.push_back(detail::onnx::constant_value(detail::onnx::parse(owned).graph.initializers[0]).tensor);
  }
  return tensors;
}

// Empty if they agree. `worst` is the largest difference over the largest expected magnitude.
std::string difference(const Tensor& given, const Tensor& expected, double rtol, double atol, double& worst) {
  if (given.shape() != expected.shape() || given.dtype() != expected.dtype()) {
    return detail::text(given.dtype(), given.shape(), " for ", expected.dtype(), expected.shape());
  }
  if (!is_floating(given.dtype()))
    return given.to_vector<std::int64_t>() == expected.to_vector<std::int64_t>() ? "" : "other integers";
  // Two units in the last place, which is what ONNX's own runner allows bf16.
  if (given.dtype() != DType::f32) rtol = std::max(rtol, given.dtype() == DType::f16 ? 0x1p-9 : 0x1p-6);
  const std::vector<double> ours = given.to_vector<double>(), theirs = expected.to_vector<double>();
  double largest = 0, error = 0;
  for (std::size_t index = 0; index < ours.size(); ++index) {
    const double a = ours[index], b = theirs[index];
    if (a == b || (std::isnan(a) && std::isnan(b))) continue;
    if (std::isinf(b) || !(std::fabs(a - b) <= atol + rtol * std::fabs(b)))
      return detail::text(a, " for ", b, " at ", index);
    error = std::max(error, std::fabs(a - b));
  }
  for (const double value : theirs) largest = std::max(largest, std::fabs(value));
  if (error > 0) worst = std::max(worst, error / largest);
  return {};
}

std::string missing_layers(const path& file, Module& model, const Tensors& inputs) {
  std::ifstream stream(file);
  const std::vector<std::string> names = layer_names(model, inputs);
  std::string found;
  for (const std::string& name : names) found += ' ' + name;
  for (std::string wanted; stream >> wanted;) {
    if (std::count(names.begin(), names.end(), wanted) == 0) return "no layer " + wanted + " among" + found;
  }
  return {};
}

std::string fault_when_saved(const path& file, Module& model, const Tensors& inputs, const Tensors& outputs) {
  Tensors again;
  const auto failure = detail::failure_of([&] {
    save_model(file, model, {});
    again = load_model(file)->call(inputs);
  });
  remove(file);
  const auto same = [](const Tensor& a, const Tensor& b) {
    return detail::bytes_of(a).view() == detail::bytes_of(b).view();
  };
  const bool agrees = std::equal(outputs.begin(), outputs.end(), again.begin(), again.end(), same);
  return failure.value_or(agrees ? "" : "other bits once it is saved and loaded");
}

struct Outcome {
  std::string verdict, note;
};

Outcome run_case(const path& folder) {
  std::shared_ptr<OnnxModel> model;
  Tensors inputs, outputs;
  try {
    model = load_onnx(folder / "model.onnx");
    inputs = read_tensors(folder, "input");
    outputs = model->call(inputs);
  } catch (const Error& error) {
    std::string cause = error.what();
    std::replace(cause.begin(), cause.end(), '\n', ' ');
    return {"refused", cause};
  }
  double rtol = 0, atol = 0, worst = 0;
  std::ifstream(folder / "tolerance") >> rtol >> atol;
  const Tensors expected = read_tensors(folder, "output");
  std::string wrong = outputs.size() == expected.size() ? "" : "another number of outputs";
  for (std::size_t index = 0; wrong.empty() && index < outputs.size(); ++index) {
    wrong = difference(outputs[index], expected[index], rtol, atol, worst);
  }
  if (wrong.empty() && exists(folder / "layers")) wrong = missing_layers(folder / "layers", *model, inputs);
  const std::size_t integer_layers = detail::graph_in(*model).layers().size();
  if (std::size_t wanted = 0; std::ifstream(folder / "integer_layers") >> wanted && wanted != integer_layers)
    wrong += detail::text(" ", integer_layers, " integer layers, not ", wanted);
  if (wrong.empty()) wrong = fault_when_saved(folder / "saved.safetensors", *model, inputs, outputs);
  return wrong.empty() ? Outcome{"passed", detail::text("relative error ", worst)} : Outcome{"WRONG", wrong};
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 3) {
    std::fputs("usage: onnx_cases FOLDER LEAST_PASSED\n", stderr);
    return 2;
  }
  std::map<std::string, int> tally;
  const std::filesystem::directory_iterator listing(arguments[1]);
  for (const path& folder : std::set<path>(begin(listing), end(listing))) {
    const Outcome outcome = run_case(folder);
    ++tally[outcome.verdict];
    std::printf("%s %s: %s\n", outcome.verdict.c_str(), folder.filename().c_str(), outcome.note.c_str());
    std::fflush(stdout);
  }
  std::printf("%d passed, %d refused, %d wrong\n", tally["passed"], tally["refused"], tally["WRONG"]);
  return tally["WRONG"] == 0 && tally["passed"] >= std::stoi(arguments[2]) ? 0 : 1;
}
