#include "data.hpp"

#include <algorithm>
#include <set>

#include "model_file.hpp"

namespace cli {
namespace {

using namespace torshq;

Device device_from(const Arguments& arguments) {
  const std::string name = arguments.text("--device").value_or("cpu");
  if (name == "cpu") return Device::cpu();
  if (name == "cuda") return Device::cuda();
  const bool is_numbered = name.rfind("cuda:", 0) == 0 && name.size() > 5 && name.size() < 9 &&
                           name.find_first_not_of("0123456789", 5) == std::string::npos;
  if (!is_numbered) arguments.refuse("--device", "cpu, cuda or cuda:N");
  return Device::cuda(std::stoi(name.substr(5)));
}

std::string quoted(const std::string& name) { return '"' + name + '"'; }

std::string dtype_and_shape(const Tensor& tensor) { return dtype_name(tensor.dtype()) + (' ' + tensor.shape().str()); }

std::string keys_of(const TensorMap& tensors) {
  constexpr std::size_t kShown = 8;
  std::vector<std::string> keys;
  for (const auto& entry : tensors) {
    if (keys.size() < kShown) keys.push_back(quoted(entry.first));
  }
  return keys.empty() ? "nothing" : joined(keys) + (tensors.size() > kShown ? " and more" : "");
}

[[noreturn]] void refuse_keys(const std::string& path, const TensorMap& tensors, const GraphModel& model) {
  std::vector<std::string> wanted;
  for (const ModelPort& input : model.inputs()) wanted.push_back(quoted(input.name) + " (" + type_of(input) + ")");
  throw Error(path + " holds " + (tensors.count("") != 0 ? "one array with no name" : keys_of(tensors)) +
              ", but the model takes " + joined(wanted) +
              "; save the tensors under those names, in .npz or safetensors");
}

// The first axis may hold any number of samples.
bool has_declared_shape(const Tensor& tensor, const ModelPort& input) {
  if (!input.has_shape) return true;
  if (tensor.shape().size() != input.shape.size()) return false;
  for (int axis = 1; axis < tensor.rank(); ++axis) {
    const std::int64_t extent = input.shape[static_cast<std::size_t>(axis)];
    if (extent >= 0 && extent != tensor.size(axis)) return false;
  }
  return true;
}

Tensor as_declared(const std::string& path, const Tensor& tensor, const ModelPort& input) {
  const auto refuse = [&](const std::string& advice) {
    throw Error(path + ": " + quoted(input.name) + " is " + dtype_and_shape(tensor) + ", but the model takes " +
                type_of(input) + advice);
  };
  if (!has_declared_shape(tensor, input)) {
    refuse(tensor.shape().size() + 1 == input.shape.size() ? "; samples go along a first axis" : "");
  }
  if (is_floating(tensor.dtype()) != is_floating(input.dtype)) {
    refuse(is_floating(input.dtype) ? "; convert and scale it as the model was trained" : "");
  }
  if (tensor.dtype() == input.dtype) return tensor;
  Tensor converted = tensor.to(input.dtype);
  if (!is_floating(input.dtype) && !equal(converted.to(tensor.dtype()), tensor))
    refuse(", which cannot hold its values");
  return converted;
}

}  // namespace

std::shared_ptr<GraphModel> open_model(const Arguments& arguments, ProgressLog& progress) {
  if (const auto threads = arguments.count("--threads")) {
    if (*threads > 1024) arguments.refuse("--threads", "at most 1024");
    set_num_threads(static_cast<int>(*threads));
  }
  const Device device = device_from(arguments);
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

Samples::Samples(const std::string& path, const GraphModel& model) : path_(path), names_(model.input_names()) {
  TensorMap tensors = load_tensors(path);
  if (names_.size() == 1 && tensors.size() == 1 && tensors.count("") != 0) tensors = {{names_[0], tensors.at("")}};
  for (const std::string& name : names_) {
    if (tensors.count(name) == 0) refuse_keys(path, tensors, model);
  }
  for (const ModelPort& input : model.inputs()) {
    all_.inputs.push_back(as_declared(path, tensors.extract(input.name).mapped(), input));
  }
  if (tensors.count("target") != 0) all_.target = tensors.extract("target").mapped();
  if (!tensors.empty()) {
    print_warning(path + ": the model has no use for " + keys_of(tensors) +
                  (all_.target.defined() ? "" : "; labels go under \"target\""));
  }
  if (names_.empty() || all_.inputs[0].rank() == 0) return;
  const ModelPort& first = model.inputs()[0];
  if (first.has_shape && first.shape[0] > 0) fixed_batch_ = first.shape[0];
}

void Samples::require_numbers() const {
  for (std::size_t index = 0; index <= names_.size(); ++index) {
    const Tensor& values = index < names_.size() ? all_.inputs[index] : all_.target;
    if (!values.defined() || !is_floating(values.dtype()) || values.rank() == 0 || values.numel() == 0) continue;
    const Tensor spoilt = any(reshape(isnan(values), {values.size(0), -1}), 1);
    if (!any(spoilt).item<bool>()) continue;
    throw Error(path_ + ": " + quoted(index < names_.size() ? names_[index] : "target") + " has a NaN in sample " +
                std::to_string(argmax(spoilt.to(DType::i32), 0).item<std::int64_t>()) + ", counting from 0");
  }
}

Dataset Samples::batches(std::optional<std::int64_t> size) const {
  if (names_.empty()) throw Error("the model has no input, so it cannot take " + path_);
  Tensors tensors = all_.inputs;
  if (all_.target.defined()) tensors.push_back(all_.target);
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    if (tensors[index].rank() > 0 && tensors[index].size(0) == tensors[0].size(0)) continue;
    throw Error(path_ + ": every tensor must have the samples along its first axis, but " + quoted(names_[0]) + " is " +
                tensors[0].shape().str() + " and " + quoted(index < names_.size() ? names_[index] : "target") + " is " +
                tensors[index].shape().str());
  }
  if (all_.samples() == 0) throw Error(path_ + " holds no samples");
  if (!fixed_batch_) return {all_.inputs, all_.target, size.value_or(32)};
  const std::string rule = "the model takes batches of exactly " + std::to_string(*fixed_batch_);
  if (size && size != fixed_batch_) throw Error(rule + "; leave out --batch-size");
  if (all_.samples() % *fixed_batch_ != 0) {
    throw Error(rule + ", and the " + std::to_string(all_.samples()) + " samples of " + path_ +
                " are not a multiple of that");
  }
  return {all_.inputs, all_.target, *fixed_batch_};
}

Tensors made_up_inputs(const GraphModel& model, const std::map<std::string, std::int64_t>& sizes) {
  constexpr std::int64_t kInnerExtent = 128;
  std::map<std::string, std::int64_t> chosen = sizes;
  std::set<std::string> names;
  Tensors inputs;
  for (const ModelPort& input : model.inputs()) {
    if (!input.has_shape)
      throw Error("the model declares no shape for " + quoted(input.name) + ", so none can be made up");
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
    throw Error("the model has no dynamic axis " + quoted(entry.first) +
                (names.empty() ? ", nor any other with a name" : "; it has " + joined({names.begin(), names.end()})));
  }
  return inputs;
}

}  // namespace cli
