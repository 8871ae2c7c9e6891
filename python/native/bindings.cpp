// What the Python package needs beyond the C interface. python/torshq/_native.py mirrors it, and nothing else may.
#include <memory>
#include <optional>
#include <string>
#include <torshq.hpp>
#include <vector>

using namespace torshq;

extern "C" {

struct torshq_python_batch {
  const torshq_tensor* tensors;
  size_t count;
};

// A function of Python's sets `done` unless it raised. A negative limit is absent, and so is a null pointer.
struct torshq_python_job {
  const torshq_model* model;
  const torshq_python_batch *data, *calibration;
  size_t data_count, calibration_count;
  int64_t batch_size, max_bytes, max_workspace_bytes;
  double max_drop, max_milliseconds;
  const char *recipe, *metric;
  int32_t higher_is_better, estimate;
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

Dataset dataset_from(const torshq_python_job& job, const torshq_python_batch* batches, std::size_t count) {
  std::vector<DataPart> parts(count);
  for (std::size_t number = 0; number < count; ++number) {
    parts[number].name = "batch " + std::to_string(number);
    for (std::size_t place = 0; place < batches[number].count; ++place)
      parts[number].tensors[batches[number].tensors[place].name] = tensor_from(batches[number].tensors[place]);
  }
  DataOptions options;
  if (job.batch_size >= 0) options.batch_size = job.batch_size;
  GraphModel& model = *job.model->model;
  for (const StateLink& link : declared_state(model))
    options.state.emplace_back(model.outputs()[link.output].name, model.inputs()[link.input].name);
  return dataset_for(model, parts, options);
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

// A function's first result shows whether it scores samples or whole batches.
Metric metric_from(const torshq_python_job& job, const Dataset& data) {
  if (job.score == nullptr)
    return job.metric != nullptr ? Metric::parse(job.metric) : Metric::suited_to(*job.model->model, data);
  const Metric::Better better = job.higher_is_better != 0 ? Metric::Better::higher : Metric::Better::lower;
  try {
    check_metric(*job.model->model, data,
                 Metric::per_sample(job.metric, better, [&](const Tensor& y, const Batch& batch) {
                   Tensor values = python_scores(job, y, batch);
                   if (values.rank() == 0) throw ScoresWholeBatches();
                   return values;
                 }));
  } catch (const ScoresWholeBatches&) {
    return Metric::per_batch(job.metric, better, [&job](const Tensor& y, const Batch& batch) {
      return python_scores(job, y, batch).item<double>();
    });
  }
  return Metric::per_sample(job.metric, better,
                            [&job](const Tensor& y, const Batch& batch) { return python_scores(job, y, batch); });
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
    save_model(path, *result.model, {});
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
