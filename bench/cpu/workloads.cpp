// torshq's side of compare.py, through the public interface.
//
//   workloads FILE KIND [WORD...]
//
// FILE holds the inputs and the weights. The work is done once and its result saved as FILE.out. Then each line read is
// a number of calls, and each line written is the milliseconds of one call and the peak bytes of tensor memory.
#include <algorithm>
#include <chrono>
#include <functional>
#include <iostream>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "../networks.hpp"

namespace {

using namespace torshq;
using Work = std::function<Tensor()>;

struct Request {
  TensorMap tensors;
  std::vector<std::string> words;

  bool says(const char* word) const { return std::count(words.begin(), words.end(), word) > 0; }
  // A copy, so that nothing is timed on a mapped file.
  Tensor operator[](const char* name) const { return contiguous(tensors.at(name)); }

  std::shared_ptr<Module> network() const {
    const std::string& name = words.at(1);
    if (name == "tower") return std::make_shared<networks::Tower>(std::stoi(words.at(2)), says("checkpointed"));
    std::shared_ptr<Module> model;
    if (name == "linear") model = std::make_shared<nn::Linear>(tensors.at("model.weight"));
    if (name == "mlp") model = std::make_shared<networks::Mlp>();
    if (name == "cnn") model = std::make_shared<networks::Cnn>();
    if (name == "resnet18") model = std::make_shared<networks::ResNet18>();
    if (name == "distilbert") model = std::make_shared<networks::DistilBert>();
    if (!model) throw Error("there is no network " + name);
    TensorMap state;
    for (const auto& [key, value] : tensors) {
      if (key.rfind("model.", 0) == 0) state[key.substr(6)] = contiguous(value);
    }
    model->load_state(state);
    return model;
  }
};

Work tiny_add(const Request& request) {
  return [a = request["a"], b = request["b"]] { return a + b; };
}

Work float_matmul(const Request& request) {
  return [a = request["a"], b = request["b"]] { return matmul(a, b); };
}

Work fake_quantization(const Request& request) {
  const FakeQuantize fake(QParams{{0.02F}, {128}});
  return [fake, x = parameter(request["x"]), upstream = request["upstream"]] {
    const ModeScope deferred(Mode::deferred);
    Tape tape;
    const Tensor y = fake(x);
    drain();  // the forward result is written out, as PyTorch's is
    Tensor gradient = tape.gradients(sum(y * upstream), {x})[0];
    drain();
    return gradient;
  };
}

Work histogram(const Request& request) {
  ObserverConfig config;
  config.range = Range::mse;
  return [observer = Observer(config), x = request["x"], first = true]() mutable {
    observer.observe(x);
    return std::exchange(first, false) ? tensor(observer.qparams().scale, {}) : Tensor();
  };
}

// Forward, cross-entropy, backward and Adam, once for each batch.
Work training(const Request& request) {
  std::shared_ptr<Module> model = request.network();
  if (request.says("quantized")) {
    Recipe recipe;
    recipe.activation_range = Range::moving_average;
    model = std::make_shared<QuantizedModel>(model, recipe);
  }
  const auto samples = [&](const char* name) {
    const Tensor& all = request.tensors.at(name);
    return contiguous(narrow(all, 0, 0, all.size(0) / (request.says("tenth") ? 10 : 1)));
  };
  const Dataset data(samples("x"), samples("labels"), request.tensors.at("batch_size").item<std::int64_t>());
  const auto optimizer = std::make_shared<Adam>(model->parameters(), 1e-3F);
  return [=, mode = request.says("eager") ? Mode::eager : Mode::deferred] {
    const ModeScope scope(mode);
    Tensor loss;
    for (const Batch& batch : data) loss = networks::train_on(batch, *model, *optimizer);
    return loss;
  };
}

Work inference(const Request& request) {
  std::shared_ptr<Module> model = request.network();
  model->eval();
  const Tensor x = request["x"];
  if (!request.says("float")) {
    Recipe recipe;
    recipe.others.pair_safe = !request.says("any_codes");
    recipe.others.dynamic = request.says("dynamic");
    if (request.says("int4")) recipe.others.weights = Scheme::per_channel_symmetric(4);
    if (request.says("int4_groups")) recipe.others.weights = Scheme::per_group(4, 32);
    const auto quantized = std::make_shared<QuantizedModel>(std::exchange(model, nullptr), recipe);
    quantized->calibrate(Dataset({Batch{{x}, {}}}));
    quantized->convert();
    model = quantized;
  }
  if (request.says("runner")) {
    const auto runner = std::make_shared<Runner>(*model, Tensors{x});
    const auto output = std::make_shared<std::vector<float>>(runner->outputs()[0].bytes / sizeof(float));
    return [runner, output, input = x.to_vector(),
            y = wrap_memory(output->data(), runner->outputs()[0].shape, DType::f32)] {
      const void* from = input.data();
      void* to = output->data();
      if (!runner->run(&from, &to)) throw Error("the runner refused its buffers");
      return y;
    };
  }
  return [=] {
    const ModeScope deferred(Mode::deferred);
    Tensor y = (*model)(x);
    drain();
    return y;
  };
}

// The accuracy with each layer alone at each of five weight schemes.
Work sweep(const Request& request) {
  SensitivityOptions options;
  for (const Scheme& weights : {Scheme::per_tensor_symmetric(8), Scheme::per_channel_symmetric(8),
                                Scheme::per_tensor_symmetric(4), Scheme::per_channel_symmetric(4), Scheme::binary()}) {
    options.candidates.push_back({weights});
  }
  const SensitivityAnalyzer analyzer(Dataset(request["x"], request["labels"], 125), Metric::accuracy(), options);
  return [analyzer, model = request.network()] {
    std::vector<float> scores;
    for (const LayerSensitivity& layer : analyzer.analyze(*model).layers) {
      for (const auto& trial : layer.trials) scores.push_back(static_cast<float>(trial.score.value()));
    }
    return tensor(scores, {static_cast<std::int64_t>(scores.size())});
  };
}

Work prepare(const Request& request) {
  const std::map<std::string, Work (*)(const Request&)> kinds = {
      {"add", tiny_add},        {"matmul", float_matmul}, {"fake_quantize", fake_quantization},
      {"histogram", histogram}, {"train", training},      {"infer", inference},
      {"sweep", sweep}};
  return kinds.at(request.words.at(0))(request);
}

}  // namespace

int main(int count, char** arguments) try {
  if (count < 3) throw Error("usage: workloads FILE KIND [WORD...]");
  const std::string file = arguments[1];
  const Request request{load_tensors(file), {arguments + 2, arguments + count}};
  const Work work = prepare(request);
  save_tensors(file + ".out", {{"result", work()}});
  if (request.says("profile")) {
    work();
    const Profiler profiler;
    for (int call = 0; call < 10; ++call) work();
    std::cerr << "10 calls:\n" << profiler.str();
  }
  std::cout << cpu_isa() << std::endl;

  for (int calls = 0; std::cin >> calls;) {
    reset_peak_memory();
    const auto start = std::chrono::steady_clock::now();
    for (int call = 0; call < calls; ++call) work();
    const std::chrono::duration<double, std::milli> time = std::chrono::steady_clock::now() - start;
    std::cout << time.count() / calls << ' ' << memory_stats().bytes_peak << std::endl;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
