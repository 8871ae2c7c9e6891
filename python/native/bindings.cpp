// What the Python package needs beyond the C interface. python/torshq/_native.py mirrors it, and nothing else may.
#include <memory>
#include <optional>
#include <string>
#include <torshq.hpp>
#include <utility>
#include <vector>

using namespace torshq;

extern "C" {

struct torshq_python_batch {
  const torshq_tensor* tensors;
  size_t count;
};

struct torshq_python_link {
  const char *output, *input;
};

struct torshq_python_axis {
  const char* name;
  int32_t axis;  // negative for none
};

// A function of Python's sets `done` unless it raised. A negative limit is absent, and so is a null pointer.
struct torshq_python_job {
  const torshq_model* model;
  const torshq_python_batch *data, *calibration;
  const torshq_python_link* state;  // null for what the model declares
  const torshq_python_axis* sample_axes;
  size_t data_count, calibration_count, state_count, sample_axis_count;
  int64_t batch_size, max_bytes, max_workspace_bytes;
  double max_drop, max_milliseconds;
  const char *recipe, *metric, *mask;
  int32_t higher_is_better, estimate, steps;
  void (*score)(const torshq_tensor* output, const torshq_tensor* target, torshq_tensor* values, int32_t* done);
  void (*progress)(const char* stage, int64_t steps_done, int64_t total, int32_t* done);
  void (*give)(const char* text);  // the report as text, JSON and HTML, in turn
};
}

namespace {

// Not a std::exception, which a search would take for one failed trial.
struct PythonRaised {};
struct ScoresWholeBatches {};

Tensor tensor_from(const torshq_tensor& given) {
  return from_memory(given.data, std::vector<std::int64_t>(given.shape, given.shape + given.rank),
                     static_cast<DType>(given.dtype));
}

class HostCopy {
 public:
  explicit HostCopy(const Tensor& tensor)
      : shape_(tensor.shape()), words_(static_cast<std::size_t>(tensor.numel()) + 1) {
    tensor.copy_to(words_.data());
    view = {nullptr, static_cast<torshq_dtype>(tensor.dtype()), shape_.rank(), shape_.begin(), words_.data()};
  }
  HostCopy(const HostCopy&) = delete;
  HostCopy& operator=(const HostCopy&) = delete;

  torshq_tensor view{};

 private:
  Shape shape_;
  std::vector<std::int64_t> words_;
};

std::vector<std::pair<std::string, std::string>> state_from(const torshq_python_job& job) {
  std::vector<std::pair<std::string, std::string>> state;
  for (std::size_t link = 0; link < job.state_count; ++link)
    state.emplace_back(job.state[link].output, job.state[link].input);
  GraphModel& model = *job.model->model;
  for (const StateLink& link : job.state == nullptr ? declared_state(model) : std::vector<StateLink>())
    state.emplace_back(model.outputs()[link.output].name, model.inputs()[link.input].name);
  return state;
}

Dataset dataset_from(const torshq_python_job& job, const torshq_python_batch* batches, std::size_t count) {
  std::vector<DataPart> parts(count);
  for (std::size_t number = 0; number < count; ++number) {
    parts[number].name = "batch " + std::to_string(number);
    for (std::size_t place = 0; place < batches[number].count; ++place)
      parts[number].tensors[batches[number].tensors[place].name] = tensor_from(batches[number].tensors[place]);
  }
  DataOptions options;
  if (job.batch_size >= 0) options.batch_size = job.batch_size;
  options.state = state_from(job);
  options.steps = static_cast<DataOptions::Steps>(job.steps);
  if (job.steps != 0 && options.state.empty()) throw Error("steps needs state");
  if (job.mask != nullptr) options.mask = job.mask;
  for (std::size_t entry = 0; entry < job.sample_axis_count; ++entry) {
    const torshq_python_axis& told = job.sample_axes[entry];
    options.sample_axes[told.name] = told.axis < 0 ? std::nullopt : std::optional<int>(told.axis);
  }
  return dataset_for(*job.model->model, parts, options);
}

Tensor python_scores(const torshq_python_job& job, const Tensor& output, const Batch& batch) {
  std::optional<HostCopy> target;
  if (batch.target.defined()) target.emplace(batch.target);
  torshq_tensor values{};
  std::int32_t done = 0;
  const HostCopy scored(output);
  job.score(&scored.view, target ? &target->view : nullptr, &values, &done);
  if (done == 0) throw PythonRaised();
  return tensor_from(values);
}

// An output may have several rows for each sample, such as one for each token, and each of them may be scored.
Tensor sample_scores(const torshq_python_job& job, const Dataset& data, const Tensor& output, const Batch& batch) {
  Tensor values = python_scores(job, output, batch);
  if (values.rank() == 0 || (output.rank() > 0 && values.size(0) == output.size(0))) return values;
  const std::int64_t samples = count_samples(*job.model->model, data.take(1).map([&](const Batch&) { return batch; }));
  if (values.size(0) == samples) return values;
  throw Error(std::string("the metric ") + job.metric + " gave scores of shape " + values.shape().str() + " for " +
              std::to_string(samples) + " samples; give one for each sample along the first axis, or a single number");
}

// A function's first result shows whether it scores samples or whole batches.
Metric metric_from(const torshq_python_job& job, const Dataset& data) {
  if (job.score == nullptr)
    return job.metric != nullptr ? Metric::parse(job.metric) : Metric::suited_to(*job.model->model, data);
  const Metric::Better better = job.higher_is_better != 0 ? Metric::Better::higher : Metric::Better::lower;
  try {
    check_metric(*job.model->model, data,
                 Metric::per_sample(job.metric, better, [&](const Tensor& y, const Batch& batch) {
                   Tensor values = sample_scores(job, data, y, batch);
                   if (values.rank() == 0) throw ScoresWholeBatches();
                   return values;
                 }));
  } catch (const ScoresWholeBatches&) {
    return Metric::per_batch(job.metric, better, [&job](const Tensor& y, const Batch& batch) {
      return python_scores(job, y, batch).item<double>();
    });
  }
  return Metric::per_sample(job.metric, better, [&job, data](const Tensor& y, const Batch& batch) {
    return sample_scores(job, data, y, batch);
  });
}

// Each kind of options has these members.
template <class Options>
Options options_from(const torshq_python_job& job) {
  Options options;
  if (job.recipe != nullptr) options.recipe = Recipe::from_json(job.recipe);
  if (job.calibration != nullptr) options.calibration = dataset_from(job, job.calibration, job.calibration_count);
  options.on_progress = [&job](const Progress& now) {
    std::int32_t done = 0;
    job.progress(now.stage.c_str(), now.done, now.total, &done);
    if (done == 0) throw PythonRaised();
  };
  return options;
}

template <class Report>
torshq_status give_report(const torshq_python_job& job, const Report& report) {
  for (const std::string& text : {report.str(), report.json(), report.html()}) job.give(text.c_str());
  return TORSHQ_OK;
}

QuantizeResult quantized(const torshq_python_job& job) {
  const Dataset data = dataset_from(job, job.data, job.data_count);
  const Metric metric = metric_from(job, data);
  Budget budget;
  if (job.max_drop >= 0) budget.max_drop(job.max_drop);
  if (job.max_bytes >= 0) budget.max_bytes(static_cast<std::size_t>(job.max_bytes));
  if (job.max_workspace_bytes >= 0) budget.max_workspace_bytes(static_cast<std::size_t>(job.max_workspace_bytes));
  if (job.max_milliseconds >= 0) budget.max_milliseconds(job.max_milliseconds);
  if (budget.max_drop() || budget.max_bytes() || budget.max_workspace_bytes() || budget.max_milliseconds())
    return quantize_model(job.model->model, data, metric, budget, options_from<QuantizeOptions>(job));
  auto options = options_from<AutoOptions>(job);
  options.metric = metric;
  return quantize_model(job.model->model, data, options);
}

}  // namespace

extern "C" {

void torshq_python_set_warner(void (*warn)(const char* message)) {
  set_log_sink([warn](const std::string& message) { warn(message.c_str()); });
}

torshq_status torshq_python_analyze(const torshq_python_job* job) {
  return detail::c_call([&] {
    const Dataset data = dataset_from(*job, job->data, job->data_count);
    auto options = options_from<SensitivityOptions>(*job);
    if (job->max_drop >= 0) options.max_drop = job->max_drop;
    const SensitivityAnalyzer analyzer(data, metric_from(*job, data), options);
    Module& model = *job->model->model;
    return give_report(*job, job->estimate != 0 ? analyzer.estimate(model) : analyzer.analyze(model));
  });
}

torshq_status torshq_python_quantize(const torshq_python_job* job, const char* path) {
  return detail::c_call([&] {
    const QuantizeResult result = quantized(*job);
    SaveModelOptions options;
    options.state = state_from(*job);
    save_model(path, *result.model, {}, options);
    return give_report(*job, result.report);
  });
}

torshq_status torshq_python_save(const torshq_model* model, const char* path, int32_t as_onnx) {
  return detail::c_call([&] {
    as_onnx != 0 ? save_onnx(path, *model->model, {}) : save_model(path, *model->model, {});
    return TORSHQ_OK;
  });
}
}
