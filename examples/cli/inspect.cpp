// The commands that leave a model as it is: info, run and bench.
#include <algorithm>
#include <chrono>

#include "commands.hpp"
#include "data.hpp"
#include "interrupts.hpp"

namespace cli {
namespace {

using namespace torshq;

const Option kAxesOption = {"--axes", "NAME=N,...", "sizes of dynamic axes; default: 1 for a first axis, else 128"};

// Adds a row for each, and gives them as JSON.
Json describe(const char* kind, const std::vector<ModelPort>& values, Table& rows) {
  std::vector<Json> described;
  for (const ModelPort& value : values) {
    std::vector<Json> shape;
    for (std::size_t axis = 0; axis < value.shape.size(); ++axis) {
      const std::string& name = value.axis_names[axis];
      shape.push_back(value.shape[axis] >= 0 ? Json::integer(value.shape[axis])
                      : name.empty()         ? Json()
                                             : Json::string(name));
    }
    rows.push_back({kind, value.name + ": " + type_of(value)});
    described.push_back(Json::object({{"name", Json::string(value.name)},
                                      {"dtype", Json::string(dtype_name(value.dtype))},
                                      {"shape", value.has_shape ? Json::array(shape) : Json()}}));
  }
  return Json::array(described);
}

Json describe(const char* kind, const std::vector<std::string>& names, const Tensors& tensors, Table& rows) {
  std::vector<ModelPort> values;
  for (std::size_t index = 0; index < names.size(); ++index) {
    const Shape shape = tensors[index].shape();
    values.push_back({names[index],
                      tensors[index].dtype(),
                      true,
                      {shape.begin(), shape.end()},
                      std::vector<std::string>(shape.size())});
  }
  return describe(kind, values, rows);
}

// The names of the inputs' dynamic axes, each once.
std::vector<std::string> dynamic_axes(const GraphModel& model) {
  std::vector<std::string> names;
  for (const ModelPort& input : model.inputs()) {
    for (std::size_t axis = 0; axis < input.shape.size(); ++axis) {
      if (input.shape[axis] >= 0) continue;
      const std::string& given = input.axis_names[axis];
      const std::string name = given.empty() ? input.name + '[' + std::to_string(axis) + ']' : given;
      if (std::find(names.begin(), names.end(), name) == names.end()) names.push_back(name);
    }
  }
  return names;
}

// A run tells which part of a weight is a layer where the inputs' shapes decide that. The graph has all the others.
std::vector<QuantizedLayerInfo> all_layers(QuantizedModel& listed, GraphModel& model, const Arguments& arguments) {
  try {
    listed.eval();
    const ModeScope unread(Mode::deferred);
    listed.call(made_up_inputs(model, arguments.sizes("--axes")));
  } catch (const Error&) {
    if (arguments.has("--axes")) throw;
  }
  std::vector<QuantizedLayerInfo> layers = listed.layers();
  const auto seen = static_cast<std::ptrdiff_t>(layers.size());
  for (const QuantizedLayerInfo& layer : graph_layers(model)) {
    const auto covers_it = [&](const QuantizedLayerInfo& other) {
      return other.name == layer.name || other.name.rfind(layer.name + '[', 0) == 0;
    };
    if (std::none_of(layers.begin(), layers.begin() + seen, covers_it)) layers.push_back(layer);
  }
  return layers;
}

Json describe(const std::vector<QuantizedLayerInfo>& layers, Table& rows) {
  std::vector<Json> described;
  for (const QuantizedLayerInfo& layer : layers) {
    std::vector<Json> shape;
    for (const std::int64_t extent : layer.weight_shape) shape.push_back(Json::integer(extent));
    const Scheme& weights = layer.precision.weights;
    const auto count = static_cast<std::size_t>(std::max<std::int64_t>(layer.weight_shape.numel(), 1));
    // A float layer's scheme does not tell f16 from f32.
    const int bits = weights.is_float() && layer.bytes == 2 * count ? 16 : weights.bits();
    const std::string precision = bits == 16 ? "float16" : layer.precision.name();
    rows.push_back({layer.name, layer.weight_shape.str(), precision, std::to_string(bits), byte_size(layer.bytes)});
    described.push_back(Json::object({{"name", Json::string(layer.name)},
                                      {"shape", Json::array(shape)},
                                      {"precision", Json::string(precision)},
                                      {"bits", Json::integer(bits)},
                                      {"bytes", Json::integer(layer.bytes)}}));
  }
  return Json::array(described);
}

void info(const Arguments& arguments) {
  arguments.sizes("--axes");
  ProgressLog progress(arguments);
  const std::shared_ptr<GraphModel> model = open_model(arguments, progress);
  const auto* onnx = dynamic_cast<const OnnxModel*>(model.get());
  const char* format = onnx != nullptr ? "onnx" : "safetensors";
  Table rows = {{"format", format}};
  if (onnx != nullptr) rows.push_back({"opset", std::to_string(onnx->opset())});
  const Json inputs = describe("input", model->inputs(), rows);
  const Json outputs = describe("output", model->outputs(), rows);
  const std::vector<std::string> axis_names = dynamic_axes(*model);
  std::vector<Json> axes;
  for (const std::string& name : axis_names) axes.push_back(Json::string(name));
  rows.push_back({"dynamic axes", axes.empty() ? "none" : joined(axis_names)});

  std::uint64_t bytes = 0;
  for (const Tensor& parameter : model->parameters())
    bytes += static_cast<std::uint64_t>(parameter.numel()) * dtype_size(parameter.dtype());
  rows.push_back({"float parameters", std::to_string(model->parameter_count()) + " (" + byte_size(bytes) + ")"});
  QuantizedModel listed(model, Recipe{Precision::float32()});
  const std::vector<QuantizedLayerInfo> found = all_layers(listed, *model, arguments);
  rows.push_back({"all weights", byte_size(listed.weight_bytes())});
  Table layer_rows = {{"layer", "weight", "precision", "bits", "bytes"}};
  const Json layers = describe(found, layer_rows);
  std::vector<Json> products;
  for (const QuantizedLayerInfo& product : listed.attention()) {
    const std::string precision = product.precision.name();
    layer_rows.push_back(
        {product.name, "(attention)", precision, std::to_string(product.precision.weights.bits()), ""});
    products.push_back(Json::object({{"name", Json::string(product.name)}, {"precision", Json::string(precision)}}));
  }
  const bool any_layer = layer_rows.size() > 1;
  print_result(arguments, aligned(rows) + (any_layer ? '\n' + aligned(layer_rows) : ""),
               Json::object({{"format", Json::string(format)},
                             {"opset", onnx != nullptr ? Json::integer(onnx->opset()) : Json()},
                             {"inputs", inputs},
                             {"outputs", outputs},
                             {"dynamic_axes", Json::array(axes)},
                             {"parameters", Json::integer(model->parameter_count())},
                             {"parameter_bytes", Json::integer(bytes)},
                             {"weight_bytes", Json::integer(listed.weight_bytes())},
                             {"layers", layers},
                             {"attention", Json::array(products)}}));
}

Tensors computed_outputs(Module& model, const Tensors& inputs) {
  const ModeScope fused(Mode::deferred);
  Tensors outputs = model.call(inputs);
  drain();
  return outputs;
}

void run(const Arguments& arguments) {
  data_options(arguments);  // refused before the model is read
  const std::string path = *arguments.text("--output");
  const std::string extension = extension_of(path);
  if (!holds_tensors(path)) {
    arguments.refuse("--output", "a name that ends in .safetensors, .npz or .npy");
  }
  check_destination(path, {arguments.operand(0), arguments.operand(1)});
  ProgressLog progress(arguments);
  const std::shared_ptr<GraphModel> model = open_model(arguments, progress);
  const std::vector<std::string> names = model->output_names();
  if (extension == ".npy" && names.size() != 1) {
    throw Error("a .npy file holds one tensor, but the model gives " + joined(names) + "; write .npz or .safetensors");
  }
  DataOptions options = data_options(arguments, *model);
  options.only_to_run = true;
  const Dataset data = read_data({arguments.operand(1)}, *model, options);
  const Tensors outputs = predict(*model, data.with_progress([&](std::size_t index, std::size_t batches) {
    progress.report("running", static_cast<std::int64_t>(index), static_cast<std::int64_t>(batches));
  }));
  TensorMap named;
  for (std::size_t output = 0; output < names.size(); ++output) named[names[output]] = outputs[output];
  write_uninterrupted([&] { save_tensors(path, named); });
  Table rows = {{"wrote", path}};
  const Json described = describe("output", names, outputs, rows);
  print_result(arguments, aligned(rows), Json::object({{"path", Json::string(path)}, {"outputs", described}}));
}

// In milliseconds, from the least. Reading the first output waits for the device.
std::vector<double> time_runs(Module& model, const Tensors& inputs, double seconds) {
  using Clock = std::chrono::steady_clock;
  constexpr std::size_t kWarmUp = 2, kLeastRuns = 5;
  std::vector<double> times;
  for (double spent = 0; times.size() < kWarmUp + kLeastRuns || spent < seconds * 1000;) {
    const auto start = Clock::now();
    const Tensors outputs = computed_outputs(model, inputs);
    if (!model.device().is_cpu()) outputs[0].to(Device::cpu()).to_vector();
    times.push_back(std::chrono::duration<double, std::milli>(Clock::now() - start).count());
    if (times.size() > kWarmUp) spent += times.back();
  }
  times.erase(times.begin(), times.begin() + kWarmUp);
  std::sort(times.begin(), times.end());
  return times;
}

void bench(const Arguments& arguments) {
  const double seconds = arguments.positive("--seconds").value_or(2);
  const auto sizes = arguments.sizes("--axes");
  if (arguments.has("--axes") && arguments.has("--inputs"))
    throw Misuse("--inputs has its own sizes, so leave out --axes");
  ProgressLog progress(arguments);
  const std::shared_ptr<GraphModel> model = open_model(arguments, progress);
  DataOptions whole;
  whole.only_to_run = true;
  const Tensors inputs = arguments.has("--inputs")
                             ? read_data(arguments.texts("--inputs"), *model, whole)[0].to(model->device()).inputs
                             : made_up_inputs(*model, sizes);
  progress.report("timing");
  const std::vector<double> times = time_runs(*model, inputs, seconds);
  const double median = times[times.size() / 2];
  const double slow = times[times.size() * 9 / 10];
  const std::string device = model->device().str();
  const std::string precision = arguments.text("--precision").value_or("f32");
  Table rows;
  const Json described = describe("input", model->input_names(), inputs, rows);
  rows.insert(rows.end(), {{"device", device},
                           {"precision", precision},
                           {"threads", std::to_string(num_threads())},
                           {"runs", std::to_string(times.size())},
                           {"median", figure(median) + " ms"},
                           {"fastest", figure(times[0]) + " ms"},
                           {"90th percentile", figure(slow) + " ms"}});
  print_result(arguments, aligned(rows),
               Json::object({{"inputs", described},
                             {"device", Json::string(device)},
                             {"precision", Json::string(precision)},
                             {"threads", Json::integer(num_threads())},
                             {"runs", Json::integer(times.size())},
                             {"median_ms", Json::real(median)},
                             {"min_ms", Json::real(times[0])},
                             {"p90_ms", Json::real(slow)}}));
}

}  // namespace

Command info_command() {
  return {"info",
          {"MODEL"},
          "Describe a model's inputs, outputs and layers",
          "Layers are listed with their bits and bytes, under the names that recipes and reports use.",
          {kAxesOption},
          info};
}

Command run_command() {
  return {"run",
          {"MODEL", "INPUTS"},
          "Run a model on the tensors in a file",
          "INPUTS is a safetensors, .npz or .npy file, keyed by the model's input names, or a folder of them.",
          with_layout_options({{"--output", "OUTPUTS", "the .safetensors, .npz or .npy file to write", true, "-o"},
                               {"--batch-size", "N", "samples to run at a time; default: all"}}),
          run};
}

Command bench_command() {
  return {"bench",
          {"MODEL"},
          "Time a model's forward pass",
          "Unless --inputs is given, float inputs are random and the others are ones.",
          {kAxesOption,
           {"--inputs", "INPUTS", "time it on the tensors in this file"},
           {"--seconds", "S", "how long to go on timing; default: 2"}},
          bench};
}

}  // namespace cli
