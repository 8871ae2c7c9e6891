// State that a Runner and generated C keep from call to call.
#include "codegen/c_program.hpp"
#include "codegen/compiled.hpp"
#include "codegen/streaming_models.hpp"
#include "support/kernel_harness.hpp"

namespace torshq::testing {
namespace {

using streaming_models::Convolutions;
using streaming_models::links_of;
using streaming_models::Lstm;
using RunBlock = std::function<bool(const void* const* inputs, void* const* outputs, std::size_t calls)>;

// As an audio host would, in blocks whose sizes change, and of which some are empty.
Tensor in_blocks(const RunBlock& run, const Tensor& signal, const std::vector<std::size_t>& sizes) {
  const std::vector<float> samples = signal.to_vector();
  std::vector<float> results(samples.size());
  for (std::size_t at = 0, turn = 0; at < samples.size(); ++turn) {
    const std::size_t size = std::min(sizes[turn % sizes.size()], samples.size() - at);
    const void* inputs[] = {size == 0 ? nullptr : &samples[at]};
    void* outputs[] = {size == 0 ? nullptr : &results[at]};
    REQUIRE(run(inputs, outputs, size));
    at += size;
  }
  return tensor(results, signal.shape());
}

const Recipe kWideInputs = {{Scheme::per_channel_symmetric(), Scheme::per_tensor_affine(16), false, false}};

struct Stream {
  std::string name;
  std::shared_ptr<Module> model;
  Tensors whole;  // the signal, and the first state
  bool is_as_whole = true;

  Tensors step() const {
    Tensors inputs = whole;
    inputs[0] = zeros({1, 1, 1});
    return inputs;
  }
};

std::shared_ptr<Module> quantized_on(const Stream& stream, const Recipe& recipe) {
  auto quantized = std::make_shared<QuantizedModel>(stream.model, recipe);
  quantized->calibrate(std::vector<Batch>{{stream.whole, {}}});
  quantized->eval();
  return quantized;
}

TEST_CASE("any block size gives the bits of the whole signal, in a Runner and in C") {
  manual_seed(2);
  const Tensor signal = randn({150});
  const auto stack = std::make_shared<Convolutions>(1);
  std::vector<Stream> streams = {{"lstm", std::make_shared<Lstm>(), Lstm::inputs(signal)},
                                 {"convolutions", stack, stack->inputs(signal)}};
  for (std::size_t state = 1; state < 7; state += 2) streams[1].whole[state] = randn(streams[1].whole[state].shape());
  Recipe smoothed;
  smoothed.repairs.smoothing = true;
  const Precision dynamic{Scheme::per_channel_symmetric(), Scheme::per_tensor_affine(), true};
  streams.push_back({"int8_lstm", quantized_on(streams[0], {}), streams[0].whole});
  streams.push_back({"int8", quantized_on(streams[1], {}), streams[1].whole});
  streams.push_back({"smoothed", quantized_on(streams[1], smoothed), streams[1].whole});
  streams.push_back({"wide", quantized_on(streams[1], kWideInputs), streams[1].whole});
  streams.push_back({"dynamic", quantized_on(streams[1], {dynamic}), streams[1].whole, false});

  Compiled compiled;
  for (const Stream& stream : streams)
    compiled.add(stream.name, *stream.model, stream.step(), {links_of(stream.whole)});
  compiled.build(c_compilers()[0] + " -std=c99");
  for (const Stream& stream : streams) {
    INFO(stream.name);
    // A dynamic range spans what one call sees, so there the model's own calls are the measure.
    Tensors inputs = stream.whole, samples;
    for (const Tensor& part : stream.is_as_whole ? Tensors{inputs[0]} : split(inputs[0], 1, 2)) {
      const ExactScope exact;
      inputs[0] = part;
      inputs = stream.model->call(inputs);
      samples.push_back(flatten(inputs[0]));
    }
    const Tensor expected = concat(samples, 0);
    Runner runner(*stream.model, stream.step(), links_of(stream.whole));
    CHECK((runner.inputs().size() == 1 && runner.outputs().size() == 1));
    for (const std::vector<std::size_t>& sizes : {std::vector<std::size_t>{1}, {7, 0, 1, 64, 0, 13}, {150}}) {
      const auto in_runner = [&](auto... arguments) { return runner.run_block(arguments...); };
      const auto in_c = [&](auto... arguments) { return compiled.run_block(stream.name, arguments...) == 0; };
      compiled.reset(stream.name);
      CHECK(same_bits(in_blocks(in_runner, signal, sizes), expected));
      CHECK(same_bits(in_blocks(in_c, signal, sizes), expected));
      runner.reset();
    }
  }
}

// A causal convolution, an LSTM and a GRU in a row, all of one width. The signal is [time, 1, 1].
class Cells : public Module {
 public:
  Cells(std::int64_t width, std::int64_t groups) : width_(width), groups_(groups) {}
  Tensors inputs(const Tensor& signal) const {
    return {reshape(signal, {-1, 1, 1}), randn({1, width_, 4}), randn({1, 1, width_}), randn({1, 1, width_}),
            randn({1, 1, width_})};
  }

 private:
  Tensors forward_many(const Tensors& given) override {
    const Tensor frames = permute(stem_(given[0]), {1, 2, 0}), window = concat({given[1], frames}, 2);
    const Tensors first = lstm_.call({permute(relu(taps_(window) + frames), {2, 0, 1}), given[2], given[3]});
    const Tensors second = gru_.call({first[0], given[4]});
    return {head_(second[0]), narrow(window, 2, given[0].size(0), 4), first[1], first[2], second[1]};
  }

  std::int64_t width_, groups_;
  Module& stem_ = add<nn::Linear>("stem", 1, width_);
  Module& taps_ = add<nn::Conv1d>("taps", width_, width_, 3, 1, 0, 2, groups_);
  Module& lstm_ = add<nn::LSTM>("lstm", width_, width_);
  Module& gru_ = add<nn::GRU>("gru", width_, width_);
  Module& head_ = add<nn::Linear>("head", width_, 1);
};

TEST_CASE("cells of whole and partial vectors keep their bits, on each instruction set and as optimized C") {
  manual_seed(5);
  const Tensor signal = randn({12});
  for (const std::int64_t width : {3, 16, 20, 31, 40, 64, 70}) {
    CAPTURE(width);
    Cells model(width, width == 3 ? 3 : 1);
    const Stream stream{"", {}, model.inputs(signal)};
    const ExactScope exact;
    const Tensor expected = flatten(model.call(stream.whole)[0]);
    harness::for_each_isa([&] {
      Runner runner(model, stream.step(), links_of(stream.whole));
      CHECK(same_bits(in_blocks([&](auto... all) { return runner.run_block(all...); }, signal, {5}), expected));
    });
    if (width != 3 && width != 20) continue;
    Compiled compiled;
    compiled.add("cells", model, stream.step(), {links_of(stream.whole)});
    for (const std::string& compiler : c_compilers()) {
      compiled.build(compiler + " -O3 -march=native -ffp-contract=fast");
      compiled.reset("cells");
      const auto in_c = [&](auto... all) { return compiled.run_block("cells", all...) == 0; };
      CHECK(same_bits(in_blocks(in_c, signal, {5}), expected));
    }
  }
}

TEST_CASE("a convolution that reads rows of its state in place still checks their indices") {
  manual_seed(6);
  nn::Conv1d taps(4, 4, 2);
  Function model([&](const Tensors& in, const Tensors&) {
    const Tensor rows = reshape(index_select(in[1], 0, in[2]), {1, 2, 4});
    return Tensors{sum(taps(permute(rows, {0, 2, 1})), 1), in[1] + reshape(in[0], {1}), in[2] + ones_like(in[2])};
  });
  const Tensors inputs = {ones({1, 1, 1}), randn({3, 4}), arange(2).to(DType::i32)};
  const auto forward = [&](const Tensors& given) { return model.call(given); };
  const detail::FrozenDraft frozen = detail::freeze_model("test", model, forward, inputs, links_of(inputs), {}).frozen;
  REQUIRE(frozen.gathers_taps(0));
  Runner runner(model, inputs, links_of(inputs));
  Compiled compiled;
  compiled.add("rows", model, inputs, {links_of(inputs)});
  compiled.build(c_compilers()[0]);
  compiled.reset("rows");
  float sample = 1, result = 0;
  const void* from[] = {&sample};
  void* to[] = {&result};
  for (const bool is_in_range : {true, true, false}) {
    CHECK(runner.run(from, to) == is_in_range);
    CHECK((compiled.run_block("rows", from, to, 1) == 0) == is_in_range);
  }
}

// The elements that one call's kernels read or write, with a ring counted by the frames that are touched.
std::int64_t work_of_call(Module& model, const Tensors& inputs) {
  const detail::FrozenDraft frozen =
      detail::freeze_model("test", model, [&](const Tensors& given) { return model.call(given); }, inputs,
                           links_of(inputs), {})
          .frozen;
  std::int64_t work = 0;
  for (const detail::FrozenDraft::Carry& carry : frozen.carries) work += static_cast<std::int64_t>(carry.bytes);
  for (const detail::DraftStep& step : frozen.draft.steps) {
    const bool pastes = std::holds_alternative<detail::Paste>(step.kernel);
    if (!pastes) work += step.result_shape().numel();
    if (std::holds_alternative<detail::Gather>(step.kernel)) continue;
    for (const detail::SlotUse& input : step.inputs) work += input.present() ? input.layout.numel() : 0;
  }
  return work;
}

TEST_CASE("a call's work does not depend on the dilation") {
  Recipe smoothed;
  smoothed.repairs.smoothing = true;
  std::map<std::int64_t, std::vector<std::int64_t>> work;
  for (const std::int64_t dilation : {2, 32}) {
    const auto stack = std::make_shared<Convolutions>(dilation);
    const Stream stream{"", stack, stack->inputs(randn({40}))};
    for (const auto& model :
         {stream.model, quantized_on(stream, {}), quantized_on(stream, smoothed), quantized_on(stream, kWideInputs)})
      work[dilation].push_back(work_of_call(*model, stream.step()));
  }
  CHECK(work[2] == work[32]);
}

TEST_CASE("state that is no plain history is kept too") {
  // Two states that swap, a history of which a part of each frame is read, and one that takes two samples at a time.
  Function model([](const Tensors& in, const Tensors&) {
    const Tensor pairs = concat({in[3], concat({in[0], -in[0] * 3}, 0)}, 0), rows = concat({in[0], in[4]}, 0);
    const Tensor y = in[1] - in[2] + narrow(pairs, 0, 1, 1) + narrow(rows, 0, 3, 1);
    return Tensors{y, in[2], in[1] + in[0], narrow(pairs, 0, 2, 3), narrow(rows, 0, 0, 3)};
  });
  Tensors inputs = {zeros({1}), randn({1}), randn({1}), randn({3}), randn({3})}, expected;
  Runner runner(model, inputs, links_of(inputs));
  Compiled compiled;
  compiled.add("mixed", model, inputs, {links_of(inputs)});
  compiled.build(c_compilers()[0]);
  compiled.reset("mixed");
  const Tensor signal = randn({20});
  for (const Tensor& sample : split(signal, 1, 0)) {
    inputs[0] = sample;
    inputs = model.call(inputs);
    expected.push_back(inputs[0]);
  }
  CHECK(same_bits(in_blocks([&](auto... all) { return runner.run_block(all...); }, signal, {3}), concat(expected, 0)));
  CHECK(same_bits(in_blocks([&](auto... all) { return compiled.run_block("mixed", all...) == 0; }, signal, {3}),
                  concat(expected, 0)));
}

TEST_CASE("a file declares its state, which outlasts renaming, quantizing and ONNX") {
  const auto model = std::make_shared<Lstm>();
  const Tensors step = Lstm::inputs(zeros({1}));
  SaveModelOptions options{{"x", "h", "c"}, {"y", "next_h", "next_c"}, {{"x", {}}}};
  options.state = {{"next_c", "c"}, {"next_h", "h"}};
  const TemporaryFolder folder;
  save_onnx(folder / "lstm.onnx", *model, step, options);
  const Tensor signal = randn({30});
  const Stream stream{"", load_onnx(folder / "lstm.onnx"), Lstm::inputs(randn({1}))};
  save_model(folder / "lstm.safetensors", *quantized_on(stream, {}), {}, {{"a", "b", "d"}});
  for (const auto& loaded : {stream.model, std::shared_ptr<Module>(load_model(folder / "lstm.safetensors"))}) {
    const std::vector<StateLink> links = declared_state(*loaded);
    REQUIRE(links.size() == 2);
    CHECK((links[0].output == 2 && links[0].input == 2 && links[1].output == 1 && links[1].input == 1));
    Runner declared(*loaded, step), told(*loaded, step, links_of(step));
    CHECK(same_bits(in_blocks([&](auto... all) { return declared.run_block(all...); }, signal, {4}),
                    in_blocks([&](auto... all) { return told.run_block(all...); }, signal, {5})));
    CHECK(Runner(*loaded, step, {}).inputs().size() == 3);
  }
  options.state = {{"next_c", "cell"}};
  CHECK_ERROR_SAYS(save_model(folder / "bad.safetensors", *model, step, options), "\"cell\", which the model lacks");
  CHECK_ERROR_SAYS(Runner(*model, step, {{0, 1}}), "[1, 1, 32]");
  CHECK_ERROR_SAYS(Runner(*model, step, {{3, 1}}), "3 outputs");
  CHECK_ERROR_SAYS(Runner(*model, step, {{1, 1}, {2, 1}}), "linked already");
}

}  // namespace
}  // namespace torshq::testing
