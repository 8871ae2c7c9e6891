#include "nn/recurrent.hpp"

#include "nn/helpers.hpp"

namespace torshq {
namespace {

double logistic(double x) { return 1 / (1 + std::exp(-x)); }

Doubles projection(const Module& layer, const std::string& suffix, const Doubles& x) {
  const Doubles weight = layer.get_parameter("weight_" + suffix).to_vector<double>();
  Doubles y = layer.get_parameter("bias_" + suffix).to_vector<double>();
  for (std::size_t index = 0; index < weight.size(); ++index)
    y[index / x.size()] += weight[index] * x[index % x.size()];
  return y;
}

void reference_step(const Module& layer, const std::string& cell, const Doubles& x, Doubles& h, Doubles& c) {
  const Doubles a = projection(layer, "ih_" + cell, x), b = projection(layer, "hh_" + cell, h);
  const std::size_t n = h.size();
  for (std::size_t unit = 0; unit < n; ++unit) {
    const auto gate = [&](std::size_t which) { return a[which * n + unit] + b[which * n + unit]; };
    if (a.size() == 4 * n) {
      c[unit] = logistic(gate(1)) * c[unit] + logistic(gate(0)) * std::tanh(gate(2));
      h[unit] = logistic(gate(3)) * std::tanh(c[unit]);
    } else {
      const double candidate = std::tanh(a[2 * n + unit] + logistic(gate(0)) * b[2 * n + unit]);
      h[unit] = (1 - logistic(gate(1))) * candidate + logistic(gate(1)) * h[unit];
    }
  }
}

// Two bidirectional layers, on one sample of a time-major batch.
void check_sample(const Module& layer, const Tensors& inputs, const Tensors& outputs, int sample) {
  const auto row = [&](const Tensor& x, std::size_t first) {
    return select(select(x, 0, static_cast<int>(first)), 0, sample);
  };
  const auto steps = static_cast<std::size_t>(inputs[0].size(0));
  std::vector<Doubles> sequence;
  for (std::size_t time = 0; time < steps; ++time) sequence.push_back(row(inputs[0], time).to_vector<double>());
  std::vector<Doubles> next(steps);
  for (std::size_t cell = 0; cell < 4; ++cell) {
    const bool reverse = cell % 2 == 1;
    Doubles h = row(inputs[1], cell).to_vector<double>(), c = row(inputs.back(), cell).to_vector<double>();
    for (std::size_t done = 0; done < steps; ++done) {
      const std::size_t time = reverse ? steps - 1 - done : done;
      reference_step(layer, detail::text("l", cell / 2, reverse ? "_reverse" : ""), sequence[time], h, c);
      next[time].insert(next[time].end(), h.begin(), h.end());
    }
    check_near(row(outputs[1], cell), h);
    if (outputs.size() == 3) check_near(row(outputs[2], cell), c);
    if (reverse) sequence = std::exchange(next, std::vector<Doubles>(steps));
  }
  for (std::size_t time = 0; time < steps; ++time) check_near(row(outputs[0], time), sequence[time]);
}

TEST_CASE("stacked bidirectional LSTMs and GRUs agree with a plain reference") {
  const nn::RecurrentOptions options{2, true, false, 0, true};
  const auto lstm = on_device<nn::LSTM>(3, 5, options);
  const auto gru = on_device<nn::GRU>(3, 5, options);
  const Tensors with_cell = {noise({6, 2, 3}), noise({4, 2, 5}), noise({4, 2, 5})};
  const Tensors without_cell = {with_cell[0], with_cell[1]};
  for (const Mode mode : {Mode::eager, Mode::deferred}) {
    const ModeScope scope(mode);
    check_sample(*lstm, with_cell, lstm->call(with_cell), 0);
    check_sample(*gru, without_cell, gru->call(without_cell), 1);
  }
}

TEST_CASE("a sequence gives the same outputs batch first, alone, or in two parts") {
  const auto time_major = on_device<nn::LSTM>(3, 5);
  const auto batch_major = on_device<nn::LSTM>(3, 5, nn::RecurrentOptions{1, true, true});
  batch_major->load_state(time_major->state());
  const Tensor x = noise({6, 2, 3});
  const Tensors whole = time_major->call({x});
  check_near(transpose((*batch_major)(transpose(x, 0, 1)), 0, 1), whole[0]);
  const Tensors alone = batch_major->call({select(x, 1, 1)});
  check_near(alone[0], select(whole[0], 1, 1));
  check_near(alone[2], select(whole[2], 1, 1));
  const Tensors head = time_major->call({slice(x, 0, 0, 4)});
  check_near((*time_major)({slice(x, 0, 4), head[1], head[2]}), slice(whole[0], 0, 4));
}

TEST_CASE("an LSTM's gradient through time agrees with finite differences") {
  const auto layer = on_device<nn::LSTM>(2, 3);
  const Tensor x = noise({5, 2, 2}), mix = noise({5, 2, 3});
  const auto loss = [&] { return sum((*layer)(x)*mix); };
  Tape tape;
  tape.backward(loss());
  for (Tensor& weight : layer->parameters()) {
    const Tensor start = weight.detach(), nudge = noise(weight.shape()) * 0.01;
    weight.assign(start + nudge);
    const Tensor above = loss();
    weight.assign(start - nudge);
    check_near((above - loss()) * 50, sum(*weight.grad() * nudge) * 100, 2e-3);
    weight.assign(start);
  }
}

TEST_CASE("recurrent layers have PyTorch's names, and drop out only between layers") {
  CHECK(names_of(nn::GRU(3, 5, {1, false, false, 0, true}).named_parameters()) ==
        Names{"weight_ih_l0", "weight_hh_l0", "weight_ih_l0_reverse", "weight_hh_l0_reverse"});
  const Tensor x = noise({4, 2, 3});
  const auto single = on_device<nn::GRU>(3, 5, nn::RecurrentOptions{1, true, false, 0.5F});
  const auto stacked = on_device<nn::GRU>(3, 5, nn::RecurrentOptions{2, true, false, 0.5F});
  CHECK(equal((*single)(x), (*single)(x)));
  CHECK_FALSE(equal((*stacked)(x), (*stacked)(x)));
  stacked->eval();
  CHECK(equal((*stacked)(x), (*stacked)(x)));
}

TEST_CASE("a recurrent layer names itself and the shapes that it refuses") {
  nn::Sequential model;
  model.add<nn::LSTM>("encoder", 3, 5);
  const Tensor x = ones({4, 2, 3}), state = ones({1, 2, 5});
  check_error([&] { model(ones({4, 2, 7})); }, {"LSTM 'encoder'", "[time, batch, 3]", "[4, 2, 7]"});
  check_error([&] { model({x, state}); }, {"3 with the state", "given 2"});
  check_error([&] { model({x, state, ones({2, 5})}); }, {"[1, 2, 5], not [2, 5]"});
  check_error([&] { model(ones({0, 2, 3})); }, {"no time step"});
}

}  // namespace
}  // namespace torshq
