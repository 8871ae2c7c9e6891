#include "embedding/job.hpp"

#include "io/file.hpp"

namespace torshq::testing {
namespace {

const Tensor& input_of(const Batch& batch) { return batch.inputs[0]; }

void train_one_step(Module& model, const Dataset& data) {
  Adam optimizer(model.parameters(), 0.01F);
  fit(model, data, Loss::cross_entropy(), optimizer);
}

void train(Job& job) {
  const std::shared_ptr<Module> model = tiny_network();
  train_one_step(*model, job.data);
  job.calibrated = std::make_shared<QuantizedModel>(model);
  job.trained = model;
}

void analyze(Job& job) {
  job.sensitivity = SensitivityAnalyzer(job.data, Metric::cross_entropy(), {{Precision{}}}).analyze(*job.trained);
}

void search(Job& job) {
  job.recipe = search_recipe(*job.trained, job.data, Metric::divergence(), Budget().max_drop(1),
                             {{Precision{}}, Recipe{}, job.data});
}

void fine_tune(Job& job) {
  const auto model = std::make_shared<QuantizedModel>(job.trained, job.recipe);
  model->calibrate(job.data);
  train_one_step(*model, job.data);
  job.tuned = model;
}

void freeze_and_run(Job& job) {
  const Tensor input = input_of(job.data[0]);
  Runner runner(*job.loaded, {input});
  const std::vector<float> given = input.to_vector();
  std::vector<float> taken(job.output.size());
  const void* source = given.data();
  void* target = taken.data();
  if (!runner.run(&source, &target)) throw std::logic_error("the runner failed");
  job.runner_output = std::move(taken);
}

void through_tensor_files(Job& job) {
  save_tensors(job.path + ".npz", job.trained->state());
  job.tensors = load_tensors(job.path + ".npz");
}

void through_checkpoint(Job& job) {
  Adam optimizer(job.calibrated->parameters(), 0.01F);
  save_checkpoint(job.path + ".checkpoint", *job.calibrated, optimizer);
  load_checkpoint(job.path + ".checkpoint", *job.calibrated, optimizer);
}

void through_onnx(Job& job) {
  save_onnx(job.path + ".onnx", *job.loaded, job.data[0].inputs);
  job.onnx_output = (*load_onnx(job.path + ".onnx"))(job.data[0].inputs).to_vector();
}

}  // namespace

std::shared_ptr<Module> tiny_network() {
  manual_seed(1);
  auto model = std::make_shared<nn::Sequential>();
  model->append<nn::Conv2d>(1, 4, 3);
  model->append<nn::ReLU>();
  model->append<nn::Flatten>();
  model->append<nn::Linear>(16, 3);
  return model;
}

Dataset tiny_data() {
  manual_seed(2);
  return {{randn({6, 1, 4, 4})}, index_tensor({0, 1, 2, 2, 1, 0}, {6}), 6};
}

std::shared_ptr<QuantizedModel> converted(std::shared_ptr<Module> model, const Tensor& input, const Recipe& recipe) {
  auto quantized = std::make_shared<QuantizedModel>(std::move(model), recipe);
  quantized->calibrate(std::vector<Batch>{{{input}, {}}});
  quantized->convert();
  return quantized;
}

std::string bits_of(const Tensor& tensor) {
  std::string bytes(static_cast<std::size_t>(tensor.numel()) * dtype_size(tensor.dtype()), '\0');
  tensor.copy_to(bytes.data());
  return bytes;
}

std::string bits_of(const Module& model) {
  std::string bits = model.is_training() ? "train" : "eval";
  for (const auto& entry : model.named_parameters()) bits += entry.first;
  for (const auto& [name, tensor] : model.state()) bits += name + bits_of(tensor);
  return bits;
}

std::vector<Job::Step> Job::steps() {
  return {{"train", train},
          {"calibrate", [](Job& job) { job.calibrated->calibrate(job.data); }, true},
          {"learn steps", [](Job& job) { job.calibrated->learn_steps(); }},
          {"analyze", analyze},
          {"search", search, false, true},
          {"fine-tune", fine_tune},
          {"convert", [](Job& job) { job.tuned->convert(); }, true},
          {"save", [](Job& job) { job.tuned->save(job.path); }, true},
          {"load", [](Job& job) { job.loaded->load(job.path); }, true},
          {"run", [](Job& job) { job.output = (*job.loaded)(input_of(job.data[0])).to_vector(); }},
          {"freeze", freeze_and_run},
          {"tensor files", through_tensor_files, false, true},
          {"checkpoint", through_checkpoint, false, true},
          {"onnx", through_onnx, false, true}};
}

Job::Job(std::string file) : path(std::move(file)) { detail::write_file(path, "the old file"); }

Job& Job::run_all() {
  for (const Step& step : steps()) step.run(*this);
  return *this;
}

std::string Job::bits() const {
  std::string all = detail::read_file(path) + sensitivity.json() + recipe.json();
  for (const Module* model :
       std::initializer_list<const Module*>{trained.get(), calibrated.get(), tuned.get(), loaded.get()}) {
    if (model != nullptr) all += bits_of(*model);
  }
  for (const std::vector<float>* values : {&output, &runner_output, &onnx_output}) {
    all.append(reinterpret_cast<const char*>(values->data()), values->size() * sizeof(float));
  }
  for (const auto& [name, tensor] : tensors) all += name + bits_of(tensor);
  return all;
}

}  // namespace torshq::testing
