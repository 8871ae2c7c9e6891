#include "data.hpp"

#include <algorithm>
#include <filesystem>
#include <set>
#include <sstream>

#include "model_file.hpp"

namespace cli {
namespace {

using namespace torshq;
namespace fs = std::filesystem;

Device device_from(const Arguments& arguments) {
  const std::string name = arguments.text("--device").value_or("cpu");
  if (name == "cpu") return Device::cpu();
  if (name == "cuda") return Device::cuda();
  const bool is_numbered = name.rfind("cuda:", 0) == 0 && name.size() > 5 && name.size() < 9 &&
                           name.find_first_not_of("0123456789", 5) == std::string::npos;
  if (!is_numbered) arguments.refuse("--device", "cpu, cuda or cuda:N");
  return Device::cuda(std::stoi(name.substr(5)));
}

MatmulPrecision precision_from(const Arguments& arguments, Device device) {
  const std::map<std::string, MatmulPrecision> known = {{"f32", MatmulPrecision::f32},
                                                        {"tf32", MatmulPrecision::tf32},
                                                        {"bf16", MatmulPrecision::bf16},
                                                        {"f16", MatmulPrecision::f16}};
  const auto found = known.find(arguments.text("--precision").value_or("f32"));
  if (found == known.end()) arguments.refuse("--precision", "f32, tf32, bf16 or f16");
  if (found->second != MatmulPrecision::f32 && device.is_cpu())
    throw Misuse("--precision " + found->first + " needs --device cuda: the CPU never rounds a product's operands");
  return found->second;
}

std::string in_quotes(const std::string& name) { return '"' + name + '"'; }

// With each run of digits padded to one length.
std::string sort_key(const std::string& name) {
  constexpr std::size_t kDigits = 20;
  std::string key;
  for (std::size_t start = 0; start < name.size();) {
    const std::size_t digits = std::min(name.find_first_not_of("0123456789", start), name.size()) - start;
    if (digits > 0) key.append(kDigits - std::min(digits, kDigits), '0');
    key += name.substr(start, std::max<std::size_t>(digits, 1));
    start += std::max<std::size_t>(digits, 1);
  }
  return key + '/' + name;
}

std::vector<std::string> files_in(const std::string& folder) {
  std::map<std::string, std::string> files;
  std::vector<std::string> others;
  for (const fs::directory_entry& entry : fs::directory_iterator(path_from(folder))) {
    const std::string name = name_of(entry.path().filename());
    if (name[0] == '.') continue;  // such as the ._ files of macOS
    if (!entry.is_directory() && holds_tensors(name)) {
      files.emplace(sort_key(name), name_of(entry.path()));
    } else {
      others.push_back(name);
    }
  }
  if (files.empty()) throw Error(folder + " holds no .npz, .npy or .safetensors file");
  if (!others.empty()) {
    print_warning(folder + ": " + in_quotes(*std::min_element(others.begin(), others.end())) +
                  (others.size() > 1 ? " and " + std::to_string(others.size() - 1) + " more are" : " is") +
                  " left out; only its own .npz, .npy and .safetensors files are read");
  }
  std::vector<std::string> paths;
  paths.reserve(files.size());
  for (const auto& entry : files) paths.push_back(entry.second);
  return paths;
}

}  // namespace

std::shared_ptr<GraphModel> open_model(const Arguments& arguments, ProgressLog& progress) {
  if (const auto threads = arguments.count("--threads")) {
    if (*threads > 1024) arguments.refuse("--threads", "at most 1024");
    set_num_threads(static_cast<int>(*threads));
  }
  const Device device = device_from(arguments);
  set_matmul_precision(precision_from(arguments, device));
  progress.report("loading " + arguments.operand(0));
  return read_model(arguments.operand(0), device);
}

std::string type_of(const ModelPort& value) {
  std::vector<std::string> axes;
  for (std::size_t axis = 0; axis < value.shape.size(); ++axis) {
    const std::string& name = value.axis_names[axis];
    axes.push_back(value.shape[axis] >= 0 ? std::to_string(value.shape[axis]) : name.empty() ? "?" : name);
  }
  return dtype_name(value.dtype) + (value.has_shape ? " [" + joined(axes) + ']' : " of any shape");
}

std::vector<Option> with_layout_options(std::vector<Option> own) {
  own.insert(own.end(), {{"--sample-axis", "[INPUT=]AXIS,...",
                          "the axis that holds the samples, or none; default: found", false, nullptr, true},
                         {"--state", "OUTPUT=INPUT,...",
                          "carry it to the next call's input, or none; default: as declared", false, nullptr, true},
                         {"--steps", "KIND", "with state, the consecutive calls: each file's samples, or the files"}});
  return own;
}

std::vector<std::pair<std::string, std::string>> pairs_of(const Arguments& arguments, const std::string& option) {
  std::vector<std::pair<std::string, std::string>> pairs;
  std::istringstream list(arguments.has(option) ? joined(arguments.texts(option), ",") + ',' : "");
  for (std::string entry; std::getline(list, entry, ',');) {
    const std::size_t sign = entry.rfind('=');
    pairs.emplace_back(sign == std::string::npos ? "" : entry.substr(0, sign), entry.substr(sign + 1));
  }
  return pairs;
}

DataOptions data_options(const Arguments& arguments) {
  DataOptions options;
  options.batch_size = arguments.count("--batch-size");
  for (const auto& [input, axis] : pairs_of(arguments, "--sample-axis")) {
    const bool is_digit = axis.size() == 1 && axis[0] >= '0' && axis[0] <= '9';
    if ((!is_digit && axis != "none") ||
        !options.sample_axes.emplace(input, is_digit ? std::optional(axis[0] - '0') : std::nullopt).second)
      arguments.refuse("--sample-axis", "an axis or none, for the first input or by name, as audio=1,lengths=none");
  }
  if (joined(arguments.texts("--state")) != "none") options.state = pairs_of(arguments, "--state");
  for (const auto& [output, input] : options.state) {
    if (output.empty() || input.empty()) arguments.refuse("--state", "an output and an input, as stateN=state");
  }
  if (const auto steps = arguments.text("--steps")) {
    if (*steps != "samples" && *steps != "files") arguments.refuse("--steps", "samples or files");
    options.steps = *steps == "samples" ? DataOptions::Steps::samples : DataOptions::Steps::parts;
  }
  if (const auto mask = arguments.text("--mask")) options.mask = *mask == "none" ? "" : *mask;
  return options;
}

DataOptions data_options(const Arguments& arguments, GraphModel& model) {
  DataOptions options = data_options(arguments);
  for (const StateLink& link : arguments.has("--state") ? std::vector<StateLink>() : declared_state(model))
    options.state.emplace_back(model.outputs()[link.output].name, model.inputs()[link.input].name);
  if (arguments.has("--steps") && options.state.empty()) throw Misuse("--steps needs --state");
  return options;
}

Dataset read_data(const std::vector<std::string>& paths, GraphModel& model, const DataOptions& options, Labels labels) {
  const std::vector<std::string> inputs = model.input_names();
  const bool drops_target = labels == Labels::dropped && std::count(inputs.begin(), inputs.end(), "target") == 0;
  std::vector<DataPart> parts;
  for (const std::string& path : paths) {
    std::error_code ignored;
    for (const std::string& file : fs::is_directory(path_from(path), ignored) ? files_in(path) : std::vector{path}) {
      parts.push_back({file, load_tensors(file)});
      if (drops_target) parts.back().tensors.erase("target");
    }
  }
  return dataset_for(model, parts, options);
}

Tensors made_up_inputs(const GraphModel& model, const std::map<std::string, std::int64_t>& sizes) {
  constexpr std::int64_t kInnerExtent = 128;
  std::map<std::string, std::int64_t> chosen = sizes;
  std::set<std::string> names;
  Tensors inputs;
  for (const ModelPort& input : model.inputs()) {
    if (!input.has_shape)
      throw Error("the model declares no shape for " + in_quotes(input.name) + ", so none can be made up");
    Shape shape;
    for (std::size_t axis = 0; axis < input.shape.size(); ++axis) {
      std::int64_t extent = input.shape[axis] >= 0 ? input.shape[axis] : axis == 0 ? 1 : kInnerExtent;
      if (const std::string& name = input.axis_names[axis]; !name.empty()) {
        extent = chosen.emplace(name, extent).first->second;
        names.insert(name);
      }
      shape.push_back(extent);
    }
    inputs.push_back((is_floating(input.dtype) ? randn(shape) : ones(shape)).to(input.dtype).to(model.device()));
  }
  for (const auto& entry : sizes) {
    if (names.count(entry.first) != 0) continue;
    throw Error("the model has no dynamic axis " + in_quotes(entry.first) +
                (names.empty() ? ", nor any other with a name" : "; it has " + joined({names.begin(), names.end()})));
  }
  return inputs;
}

}  // namespace cli
