// Compiled and never run: the core of the interface, used as programs use it. A change that breaks this file breaks
// them.
#include <type_traits>

#include "torshq.hpp"

namespace core_interface {

using namespace torshq;
using Counts = std::map<std::string, std::int64_t>;
using Names = std::vector<std::string>;

// The expression converts to Wanted without a cast.
template <class Wanted>
void gives(const Wanted& result);

template <class... Types>
constexpr bool kNeverCopied = ((!std::is_copy_constructible_v<Types> && !std::is_copy_assignable_v<Types>)&&...);

static_assert(kNeverCopied<Module, nn::Linear, QuantizedModel, OnnxModel, Optimizer, Adam, Tape, Pool>);
static_assert(kNeverCopied<ModeScope, PoolScope, NoGradScope, ShapesOnlyScope>);
static_assert(std::has_virtual_destructor_v<Module> && std::has_virtual_destructor_v<Optimizer>);
static_assert(std::is_base_of_v<std::runtime_error, Error> && std::is_constructible_v<Error, std::string>);

void basics(const std::vector<std::int64_t>& extents) {
  gives<std::vector<DType>>(
      {DType::f32, DType::f16, DType::bf16, DType::i8, DType::u8, DType::i32, DType::i64, DType::boolean});
  gives<bool>(Device::cpu() == Device::cuda() || Device::cuda(1) != Device::cuda_if_available());
  gives<bool>(Device::cuda_if_available(1).is_cuda());
  const Shape none, listed = {2, 3}, copied = extents;
  gives<bool>(none == listed || none != copied);
  gives<std::size_t>(listed.size());
  gives<std::int64_t>(listed[-1]);
  for (const std::int64_t extent : listed) gives<std::int64_t>(extent);
  manual_seed(std::uint64_t{1} << 40U);
  set_num_threads(1);
  gives<std::string>(cpu_isa());
}

void tensors(const Tensor& x, const void* memory, Device device) {
  gives<bool>(Tensor().defined() || x.is_computed());
  gives<Shape>(x.shape());
  gives<std::int64_t>(x.numel());
  gives<Tensors>({x.to(x.device()), x.to(x.dtype()), x.detach()});
  gives<std::vector<float>>(x.to_vector());
  gives<std::vector<std::int8_t>>(x.to_vector<std::int8_t>());
  gives<float>(x.item());
  gives<std::int64_t>(x.item<std::int64_t>());
  gives<std::optional<Tensor>>(x.grad());
  parameter(x).assign(x);

  gives<Tensors>({tensor({1, 2}, {2}), from_memory(memory, {2}, DType::u8), zeros({2}), ones({2, 3}), randn({})});
  gives<Tensors>({tensor({1}, {}, device), from_memory(memory, {2}, DType::u8, device), zeros({2}, device),
                  ones({2}, device), randn({2}, device)});
}

void ops(const Tensor& x, const Tensor& y, float number) {
  gives<Tensors>({x + y, x - y, x * y, x / y});
  gives<Tensors>({x + number, x - number, x * number, x / number, number + x, number - x, number * x, number / x});
  gives<Tensors>({matmul(x, y), linear(x, y), linear(x, y, y), relu(x), softmax(x), softmax(x, 0)});
  gives<Tensors>({dropout(x, 0.5F, true), max_pool2d(x, 2), sum(x), mean(x), variance(x)});
  gives<Tensors>({reshape(x, {-1}), flatten(x), flatten(x, 1), transpose(x, 0, 1), contiguous(x), concat({x, y}, 0)});
  gives<Tensors>({mse_loss(x, y), cross_entropy(x, y)});
}

void graph(Device device) {
  for (const Mode mode : {Mode::eager, Mode::deferred, Mode::checked}) const ModeScope scope(mode);
  drain();
  const LaunchStats stats = launch_stats();
  gives<Counts>(stats.by_site);
  gives<std::int64_t>(stats.last_nodes + stats.epoch + stats.uploads + stats.downloads);
  reset_launch_stats();
  Pool on_cpu(1024), elsewhere(1024, device);
  const PoolScope pooled(on_cpu);
  elsewhere.reset();
}

void gradients(const Tensor& loss) {
  Tape tape;
  const NoGradScope unrecorded;
  tape.stop();
  tape.clear();
  tape.backward(loss);
  gives<std::string>(tape.backward_path());
  const TapeMemory memory = tape.memory();
  gives<std::size_t>(memory.bytes_total + memory.bytes_inputs + memory.bytes_snapshots + memory.bytes_fields);
  const TapeMemory::Op& heaviest = memory.by_op.at(0);
  gives<std::int64_t>(memory.nodes + heaviest.nodes);
  gives<std::size_t>(heaviest.bytes);
  gives<Names>({heaviest.op, memory.str()});
  gives<Counts>(backward_fallbacks());
  gives<Counts>(backward_fallbacks(true));
  gives<bool>(set_backward_strict(true));
}

class OneInput : public Module {
 protected:
  Tensor forward(const Tensor& x) override { return norm_(conv_(x)) * gain_ + offset_; }

 private:
  nn::Conv2d& conv_ = add<nn::Conv2d>("conv", 1, 8, 3);
  nn::BatchNorm2d& norm_ = add<nn::BatchNorm2d>("norm", 8);
  Tensor gain_ = add_parameter("gain", ones({})), offset_ = add_buffer("offset", zeros({}));
};

class ManyInputs : public Module {
 protected:
  Tensors forward_many(const Tensors& inputs) override { return inner_.call(inputs); }

 private:
  Module& inner_ = adopt("inner", std::make_shared<OneInput>());
};

// Lookup by a module's type finds none of the library's internal functions, which would be the better match here.
void fail(const Module& model, const std::string& cause);
void text(const Module& model, const std::string& cause);

void modules(Module& model, const Tensor& x) {
  gives<Tensors>({model(x), model(Tensors{x}), model({x, x})});
  gives<Tensors>(model.call({x}));
  model.train();
  model.eval();
  gives<bool>(std::as_const(model).is_training());
  model.to(Device::cpu());
  gives<Tensors>(std::as_const(model).parameters());
  const std::map<std::string, Tensor> state = std::as_const(model).state();
  model.load_state(state);

  const ShapesOnlyScope without_memory;
  nn::Linear dense(4, 2), unbiased(4, 2, false);
  nn::Conv2d strided(1, 8, 3, 2, 1);
  fail(dense, "found by its own name alone");
  text(strided, "found by its own name alone");
  const nn::TftConfig config = {1, 2, 3, 8, 2, {0.5F}};
  gives<std::int64_t>(config.static_features + config.past_features + config.future_features + config.hidden +
                      config.heads);
  gives<std::vector<float>>(config.quantiles);
  gives<Module>(nn::TemporalFusionTransformer());
  gives<Module>(nn::TemporalFusionTransformer(config));
  gives<Module>(ManyInputs());
}

void training(Module& model, const Tensor& x, const void* const* inputs, void* const* outputs) {
  Adam adam(model.parameters(), 1e-3F);
  Optimizer& optimizer = adam;
  optimizer.step();
  optimizer.zero_grad();
  optimizer.set_learning_rate(1e-4F);

  const Batch batch = {{x}, x};
  const Dataset listed = std::vector<Batch>{batch}, sliced({x}, x, 8), paired({x, x}, Tensor(), 8);
  const Dataset streamed(3, [&](std::size_t index) { return listed[index]; });
  gives<std::size_t>(sliced.size() + paired.size());
  for (const Batch& each : streamed.shuffled(7)) gives<Tensors>({each.inputs[0], each.target});
  save_tensors("out.safetensors", load_tensors("in.npz"));

  Runner runner(model, {x});
  static_assert(noexcept(runner.run(inputs, outputs)));
  gives<bool>(runner.run(inputs, outputs));
}

void observers(const Tensor& x) {
  gives<std::vector<Scheme>>({Scheme::float32(), Scheme::per_tensor_affine(), Scheme::per_tensor_symmetric(),
                              Scheme::per_channel_affine(), Scheme::per_channel_symmetric(), Scheme::ternary()});
  gives<std::vector<Scheme>>({Scheme::per_tensor_affine(4), Scheme::per_tensor_symmetric(4), Scheme::per_group(4, 32),
                              Scheme::per_channel_affine(4), Scheme::per_channel_symmetric(4), Scheme::binary()});
  gives<std::vector<Range>>({Range::min_max, Range::moving_average, Range::percentile, Range::mse, Range::entropy});
  const ObserverConfig config = {Scheme::ternary(), Range::mse, 1, 2, 99.9F};
  gives<bool>(config.scheme == Scheme::binary() || config.range == Range::mse);
  gives<int>(config.scheme.bits() + config.axis + config.calibration_batches);
  gives<float>(config.percentile);
  gives<std::string>(config.scheme.name());

  Observer observer;
  const Observer other(config);
  observer.observe(x);
  observer.merge(other);
  gives<bool>(other.is_calibrated());
  gives<std::int64_t>(other.count() + other.non_finite());
  const QParams found = other.qparams();
  const FakeQuantize rounding(QParams{found.scale, found.zero_point, found.qmin, found.qmax, found.block});
  gives<Tensors>({rounding(x), FakeQuantize::from_observer(other)(x)});
}

void quantized_models(const std::shared_ptr<Module>& model, const Dataset& data, const void* bytes) {
  const Precision usual;
  const Precision spelled = {usual.weights, usual.activations, usual.dynamic, usual.pair_safe};
  gives<bool>(Precision::float32() == Precision::weight_only(Scheme::ternary()));
  gives<Names>(layer_names(*model, data[0].inputs));

  QuantizedModel plain(model), mixed(model, {spelled, {{"head", usual}}, Range::mse, Range::entropy});
  plain.calibrate(data);
  plain.convert();
  const QuantizedModel& finished = plain;
  const Recipe recipe = finished.recipe();
  gives<Recipe>({recipe.others, recipe.layers, recipe.weight_range, recipe.activation_range});
  gives<std::size_t>(finished.weight_bytes());
  gives<std::string>(finished.summary());
  finished.save("model.safetensors");
  mixed.load("model.safetensors");
  mixed.load(bytes, 100);
  gives<Module>(mixed);
}

void sensitivity(Module& model, const Dataset& data, const Names& names) {
  for (const Metric& metric : {Metric::accuracy(), Metric::cross_entropy(), Metric::mse(), Metric::divergence()}) {
    gives<double>(evaluate(model, data, metric));
  }
  const SensitivityOptions usual, options = {usual.candidates, usual.max_drop};
  const SensitivityAnalyzer plain(data), thorough(data, Metric::mse(), options);
  const auto score = [](const std::string& layer, const Precision& precision) {
    return layer.empty() || precision.dynamic ? 0.0 : 1.0;
  };
  gives<std::vector<SensitivityResults>>({thorough.estimate(model), analyze_layers(names, 1, score),
                                          analyze_layers(names, 1, score, options), guess_sensitivity(names)});

  const SensitivityResults results = plain.analyze(model);
  using Method = SensitivityResults::Method;
  gives<std::vector<Method>>({results.method, Method::measured, Method::estimated, Method::guessed});
  gives<std::optional<double>>(results.baseline);
  gives<Names>(results.most_sensitive(2));
  const LayerSensitivity& layer = results.layers.at(0);
  gives<Names>({results.str(), results.html(), layer.layer});
  gives<Precision>(layer.recommended);
  const LayerSensitivity::Trial& trial = layer.trials.at(0);
  gives<LayerSensitivity::Trial>({trial.precision, trial.score, trial.drop, trial.failure});
}

void search(Module& model, const Dataset& data, const Tensor& x, const Tensor& y) {
  gives<double>(match_rate(x, y) + match_rate(x, y, 0.1F) + mean_squared_error(x, y) + snr_db(x, y));
  gives<Recipe>(search_recipe(model, data, Metric::mse(), Budget().max_drop(0.1).max_bytes(1000).max_milliseconds(2)));
}

void interchange(const Tensor& x) {
  const std::shared_ptr<OnnxModel> model = load_onnx("in.onnx");
  gives<Names>(std::as_const(*model).input_names());
  gives<Names>(std::as_const(*model).output_names());
  gives<TensorMap>(model->run({{"input", x}}));
  save_onnx("out.onnx", *model, {x});
}

}  // namespace core_interface

// These have gained members since programs began to unpack them.
double unpacked(const torshq::Comparison& comparison, const torshq::OperatingPoint& point) {
  const auto [baseline, score, drop, interval] = comparison;
  const auto& [bytes, loss, result, range, milliseconds] = point;
  return baseline + score + drop + (interval && range ? 1 : 0) + static_cast<double>(bytes) + loss +
         result.value_or(0) + milliseconds.value_or(0);
}
