// On the CPU a recurrent layer plans one turn and repeats it. Checked mode still issues every turn, and is the
// reference.
#include <thread>

#include "autograd/tape.hpp"
#include "cpu/cpu_isa.hpp"
#include "graph/saved.hpp"
#include "nn/recurrent.hpp"
#include "onnx/builder.hpp"
#include "plan/plan_cache.hpp"
#include "plan/queue.hpp"
#include "support/kernel_harness.hpp"

namespace torshq::detail::onnx::importing {
namespace {

using testing::same_bits;

constexpr std::int64_t kIn = 5, kLength = 17;  // fewer than 16 turns are never repeated

struct Cell {
  const char* type;
  std::int64_t gates;
  bool varies;  // an LSTM then has peepholes, a GRU resets last, and an RNN rectifies
};
constexpr Cell kCells[] = {{"RNN", 1, false}, {"RNN", 1, true},   {"GRU", 3, false},
                           {"GRU", 3, true},  {"LSTM", 4, false}, {"LSTM", 4, true}};

struct Layer {
  Cell cell;
  std::int64_t width = 6;
  std::string direction = "forward";
  bool takes_lengths = false, takes_state = false, batch_first = false;
  std::size_t first_output = 0;
  DType dtype = DType::f32;

  std::int64_t directions() const { return direction == "bidirectional" ? 2 : 1; }
  std::size_t states() const { return cell.gates == 4 ? 2 : 1; }

  std::shared_ptr<OnnxModel> load() const {
    Builder g;
    const Element element = element_of_dtype(dtype);
    const auto weight = [&](const char* name, const Shape& shape) {
      return g.stored(name, (randn(joined({directions()}, shape)) / 4).to(dtype));
    };
    Names operands = {g.input("x", {-1, -1, kIn}, element), weight("W", {cell.gates * width, kIn}),
                      weight("R", {cell.gates * width, width}), weight("B", {2 * cell.gates * width}),
                      takes_lengths ? g.input("lengths", {-1}, Element::i32) : ""};
    for (std::size_t part = 0; part < states(); ++part)
      operands.push_back(takes_state ? g.input(text("state", part), {-1, -1, width}, element) : "");
    for (ValueInfo& input : g.model.graph.inputs) {
      for (auto& extent : input.shape) extent.name.clear();
    }
    std::vector<AttributeProto> attributes = {whole("hidden_size", width), whole("layout", batch_first ? 1 : 0),
                                              AttributeProto::of_string("direction", direction)};
    if (cell.varies && cell.gates == 4) operands.push_back(weight("P", {3 * width}));
    if (cell.varies && cell.gates == 3) attributes.push_back(whole("linear_before_reset", 1));
    if (cell.varies && cell.gates == 1) {
      Attribute& activations = attributes.emplace_back(AttributeProto::of_string("activations", "Relu"));
      activations.kind = Attribute::Kind::strings;
      activations.strings.push_back("Relu");
    }
    const Names outputs = g.ops(cell.type, operands, 1 + states(), attributes);
    for (std::size_t output = first_output; output < outputs.size(); ++output) g.output(outputs[output], element);
    auto model = g.load();
    model->to(Device::cpu());
    return model;
  }

  Tensors inputs(std::int64_t length, std::int64_t batch) const {
    Tensors given = {randn(batch_first ? Shape{batch, length, kIn} : Shape{length, batch, kIn}).to(dtype)};
    if (takes_lengths) given.push_back(randint(0, length + 1, {batch}).to(DType::i32));
    for (std::size_t part = 0; takes_state && part < states(); ++part)
      given.push_back(
          randn(batch_first ? Shape{batch, directions(), width} : Shape{directions(), batch, width}).to(dtype));
    return given;
  }
};

struct Outcome {
  Tensors outputs;
  std::uint64_t nodes;
};

Outcome called(Module& model, const Tensors& inputs, Mode mode) {
  const ModeScope scope(mode);
  const std::uint64_t before = graph_thread().nodes_issued;
  Tensors outputs = model.call(inputs);
  drain();
  return {std::move(outputs), graph_thread().nodes_issued - before};
}

// A loaded model issues its ops at the first call, records them at the second, and replays them at the third.
void check_repeats_with_same_bits(Module& model, const Tensors& inputs) {
  const Outcome each_turn = called(model, inputs, Mode::checked);
  for (const Mode mode : {Mode::deferred, Mode::eager, Mode::eager, Mode::eager}) {
    const Outcome repeated = called(model, inputs, mode);
    CHECK(repeated.nodes < each_turn.nodes / 2);
    CHECK(std::equal(repeated.outputs.begin(), repeated.outputs.end(), each_turn.outputs.begin(),
                     each_turn.outputs.end(), same_bits));
  }
}

std::vector<Precision> integer_precisions() {
  Precision dynamic, wide;
  dynamic.dynamic = true;
  wide.activations = Scheme::per_tensor_affine(12);
  return {Precision(), dynamic, wide, Precision::weight_only(Scheme::per_group(4, 4))};
}

TEST_CASE("time loop: an imported layer has the bits of its single turns, on every instruction set") {
  manual_seed(1);
  for (const Cell& cell : kCells) {
    for (const std::int64_t width : {1, 6, 70}) {
      const Layer layer{cell, width, "bidirectional", width == 6, width != 1};
      const auto model = layer.load();
      for (const std::int64_t batch : {1, 9}) {
        INFO(std::string(cell.type), cell.varies, " of width ", width, " at batch ", batch);
        const Tensors inputs = layer.inputs(kLength, batch);
        harness::for_each_isa([&] { check_repeats_with_same_bits(*model, inputs); });
      }
    }
  }
}

TEST_CASE("time loop: directions, lengths, layouts, halves and unread outputs") {
  manual_seed(2);
  for (const Cell& cell : kCells) {
    for (unsigned options = 0; options < 16; ++options) {
      INFO(std::string(cell.type), cell.varies, " with options ", options);
      Layer layer{cell, 20, (options & 1U) != 0 ? "reverse" : "forward", (options & 2U) != 0, (options & 4U) != 0};
      layer.first_output = options >> 3U;
      layer.batch_first = options % 3 == 0;
      layer.dtype = options % 5 == 0 ? DType::f16 : DType::f32;
      check_repeats_with_same_bits(*layer.load(), layer.inputs(kLength - options / 2 % 2, 1 + options % 3));
    }
  }
}

TEST_CASE("time loop: a first state of any strides, and a batch that threads share") {
  manual_seed(3);
  for (const Cell& cell : kCells) {
    const Layer layer{cell, 96, "bidirectional", false, true};
    const auto model = layer.load();
    Tensors inputs = layer.inputs(kLength, 2);
    for (const Tensor& state : {transpose(randn({2, 96, 2}), 1, 2), expand(randn({2, 2, 1}), {2, 2, 96}),
                                expand(randn({2, 1, 96}), {2, 2, 96})}) {
      std::fill(inputs.begin() + 1, inputs.end(), state);
      check_repeats_with_same_bits(*model, inputs);
    }
  }
  const Layer wide{kCells[4], 128};
  harness::for_each_thread_count([&] { check_repeats_with_same_bits(*wide.load(), wide.inputs(kLength, 64)); });
}

TEST_CASE("time loop: quantized layers, imported and our own, wrapped and loaded") {
  manual_seed(4);
  const auto check_quantized = [](const std::function<std::shared_ptr<Module>()>& make, const Tensors& inputs) {
    for (const Precision& precision : integer_precisions()) {
      INFO(precision.name());
      QuantizedModel quantized(make(), {precision});
      quantized.calibrate(std::vector<Batch>{{inputs, {}}});
      quantized.convert();
      harness::for_each_isa([&] { check_repeats_with_same_bits(quantized, inputs); });
      const std::string bytes = testing::saved_bytes(quantized, inputs);
      const auto loaded = load_model(bytes.data(), bytes.size());
      check_repeats_with_same_bits(*loaded, inputs);
      CHECK(same_bits(loaded->call(inputs)[0], quantized.call(inputs)[0]));
    }
  };
  for (const Cell& cell : {kCells[0], kCells[2], kCells[5]}) {
    const Layer layer{cell, 12, "bidirectional", cell.gates == 3, true};
    check_quantized([&] { return layer.load(); }, layer.inputs(kLength, cell.gates));
  }
  const nn::RecurrentOptions options{2, true, false, 0, true};
  check_quantized([&] { return std::make_shared<nn::LSTM>(kIn, 12, options); }, {randn({kLength, 1, kIn})});
  check_quantized([&] { return std::make_shared<nn::GRU>(kIn, 12, options); }, {randn({kLength, 5, kIn})});
}

TEST_CASE("time loop: nn::LSTM and nn::GRU repeat a turn, unless a tape must see each") {
  manual_seed(5);
  nn::LSTM lstm(kIn, 33, {2, true, true, 0, true});
  nn::GRU gru(kIn, 16, {1, false});
  const Tensor x = randn({kLength, 3, kIn});
  harness::for_each_isa([&] {
    check_repeats_with_same_bits(lstm, {transpose(x, 0, 1), randn({4, 3, 33}), randn({4, 3, 33})});
    check_repeats_with_same_bits(gru, {select(x, 1, 0)});
  });

  const auto gradient_in = [&](Mode mode) {
    const ModeScope scope(mode);
    const Tensor input = parameter(x);
    Tape tape;
    tape.backward(sum(gru.call({input})[1]));
    return input.grad().value();
  };
  const Tensor gradient = gradient_in(Mode::eager);
  CHECK(amax(torshq::abs(select(gradient, 0, 0))).item() > 0);
  CHECK(same_bits(gradient, gradient_in(Mode::checked)));
}

TEST_CASE("time loop: a length adds no ops and no kernels, and its plans are small and can be released") {
  manual_seed(6);
  const Layer layer{kCells[4], 16, "bidirectional"};
  const auto model = layer.load();
  const auto cost_at = [&](std::int64_t length) {
    const Tensors inputs = layer.inputs(length, 2);
    const std::size_t before = cached_plan_bytes();
    const std::uint64_t nodes = called(*model, inputs, Mode::eager).nodes;
    for (int call = 0; call < 2; ++call) model->call(inputs);
    return std::make_tuple(nodes, launch_stats().last_kernels, cached_plan_bytes() - before);
  };
  release_cached_memory();
  cost_at(20);
  CHECK(cost_at(3000) == cost_at(2000));
  CHECK(std::get<0>(cost_at(21)) == std::get<0>(cost_at(3001)));
  CHECK(cached_plan_bytes() < kMostCachedPlanBytes / 16);
  release_cached_memory();
  CHECK(cached_plan_bytes() == 0);
  CHECK(memory_stats().bytes_cached == 0);
  check_repeats_with_same_bits(*model, layer.inputs(20, 2));
}

TEST_CASE("time loop: sequence lengths must fit the batch") {
  manual_seed(7);
  const Layer layer{kCells[2], 6, "forward", true};
  const Tensors inputs = {layer.inputs(kLength, 1)[0], full({3}, 2, DType::i32)};
  check_refused([&] { layer.load()->call(inputs); }, {"sequence lengths of shape [3] do not fit a batch of 1"});
}

#ifndef TORSHQ_NO_THREADS
TEST_CASE("time loop: several threads repeat one turn at once") {
  manual_seed(8);
  const Layer layer{kCells[4], 40};
  const auto model = layer.load();
  const Tensors inputs = layer.inputs(40, 8);
  const Tensor expected = called(*model, inputs, Mode::checked).outputs[0];
  std::atomic<int> right{0};
  std::vector<std::thread> threads;
  for (std::int64_t length = 38; length <= 40; ++length) {
    threads.emplace_back([&, length] {
      for (int call = 0; call < 5; ++call)
        right += same_bits(model->call({narrow(inputs[0], 0, 0, length)})[0], narrow(expected, 0, 0, length)) ? 1 : 0;
    });
  }
  for (std::thread& thread : threads) thread.join();
  CHECK(right == 15);
}
#endif

}  // namespace
}  // namespace torshq::detail::onnx::importing
