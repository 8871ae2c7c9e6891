#include <cmath>
#include <limits>

#include "search/models.hpp"

namespace torshq::testing {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

Tensor on_device(const std::vector<float>& values, const Shape& shape) { return tensor(values, shape, test_device()); }

// Gives its input plus a constant, on the test device.
class Shift : public Module {
 public:
  explicit Shift(const Tensor& amount = zeros({1})) : amount_(add_buffer("amount", amount)) { to(test_device()); }
  Tensor forward(const Tensor& x) override { return is_training() ? x * 0 : x + amount_; }

 private:
  Tensor amount_;
};

double score_of(const Tensor& outputs, const Tensor& targets, const Metric& metric, std::int64_t batch_size = 2) {
  Shift model;
  return evaluate(model, Dataset(outputs, targets, batch_size), metric);
}

TEST_CASE("tensors are compared by match rate, squared error and SNR") {
  const Tensor a = on_device({1, 2, 3, 4}, {4}), b = on_device({1, 2, 3, 5}, {4});
  CHECK(match_rate(a, b) == 0.75);
  CHECK(match_rate(a, b, 1) == 1);
  CHECK(mean_squared_error(a, b) == 0.25);
  CHECK(snr_db(a, b) == doctest::Approx(14.771).epsilon(1e-4));
  CHECK(snr_db(a, a) == kInfinity);
  CHECK(snr_db(zeros({2}), zeros({2})) == kInfinity);
  CHECK(mean_squared_error(on_device({-kInfinity, 3e30F}, {2}), on_device({-kInfinity, 0}, {2})) ==
        doctest::Approx(4.5e60));
  CHECK_FAILS_WITH(match_rate(a, reshape(b, {2, 2})), "[4] and [2, 2]");
  CHECK_FAILS_WITH(mean_squared_error(a, zeros({3})), "differ");
  CHECK_FAILS_WITH(snr_db(zeros({0, 3}), zeros({0, 3})), "no elements");
}

TEST_CASE("every sample counts the same, whatever its batch's size") {
  const Tensor logits = tensor({2, 1, 0, 0, 3, 1, 0, 1, 2}, {3, 3}), labels = index_tensor({0, 1, 1}, {3});
  for (const std::int64_t batch_size : {1, 2, 3}) {
    CHECK(score_of(logits, labels, Metric::accuracy(), batch_size) == doctest::Approx(2.0 / 3));
    CHECK(score_of(logits, labels, Metric::accuracy(2), batch_size) == 1);
    CHECK(score_of(logits, labels, Metric::cross_entropy(), batch_size) ==
          doctest::Approx(cross_entropy(logits, labels).item()));
    CHECK(score_of(logits, logits + tensor({0, 0, 3}, {3, 1}), Metric::mse(), batch_size) == 3);
    CHECK(score_of(logits, logits + tensor({0, 0, 3}, {3, 1}), Metric::mae(), batch_size) == 1);
    const auto mean_of = [](const Tensor& output, const Batch&) { return mean(output); };
    const auto number_of = [](const Tensor& output, const Batch&) { return mean(output).item<double>(); };
    CHECK(score_of(logits, {}, Metric::per_sample("mean", Metric::Better::lower, mean_of), batch_size) ==
          doctest::Approx(10.0 / 9));
    CHECK(score_of(logits, {}, Metric::per_batch("mean", Metric::Better::lower, number_of), batch_size) ==
          doctest::Approx(10.0 / 9));
  }
}

TEST_CASE("sequences are scored token by token, without their padding") {
  manual_seed(3);
  const Tensor logits = randn({3, 4, 5});
  const Tensor labels = index_tensor({0, 1, 2, 3, 4, -100, -100, -100, 1, 1, -100, -100}, {3, 4});
  const double loss = cross_entropy(reshape(logits, {12, 5}), flatten(labels)).item();
  CHECK(score_of(logits, labels, Metric::cross_entropy()) == doctest::Approx(loss));
  CHECK(score_of(logits, labels, Metric::perplexity()) == doctest::Approx(std::exp(loss)));
  CHECK(score_of(logits, labels, Metric::accuracy()) == doctest::Approx(sum(argmax(logits, -1) == labels).item() / 7));
}

TEST_CASE("ties go to the first class, and NaN logits are wrong") {
  CHECK(score_of(zeros({3, 4}), index_tensor({0, 1, 3}, {3}).to(DType::u8), Metric::accuracy()) ==
        doctest::Approx(1.0 / 3));
  CHECK(score_of(tensor({NAN, 0, 0, 9, 0, NAN}, {2, 3}), index_tensor({0, 0}, {2}), Metric::accuracy()) == 0);
}

TEST_CASE("data that a metric cannot score is refused") {
  const Tensor logits = zeros({2, 3});
  CHECK_FAILS_WITH(score_of(logits, {}, Metric::accuracy()), "no targets");
  CHECK_FAILS_WITH(score_of(logits, full({2}, 0.5), Metric::accuracy()), "integer labels");
  CHECK_FAILS_WITH(score_of(logits, index_tensor({0, 3}, {2}), Metric::accuracy()), "label 3");
  CHECK_FAILS_WITH(score_of(logits, index_tensor({-100, -100}, {2}), Metric::cross_entropy()), "nothing to score");
  CHECK_FAILS_WITH(score_of(zeros({2, 1}), index_tensor({0, 0}, {2}), Metric::accuracy()), "two classes");
  CHECK_FAILS_WITH(score_of(logits, zeros({2, 1}), Metric::mse()), "[2, 3]");
  CHECK(score_of(zeros({2, 1}), ones({2}), Metric::mse()) == 1);
  Shift model;
  CHECK_FAILS_WITH(evaluate(model, Dataset(std::vector<Batch>()), Metric::mse()), "no batches");
  CHECK_FAILS_WITH(Metric::parse("f1"), "\"perplexity\"");
  CHECK(Metric::parse("top5").better() == Metric::Better::higher);
}

TEST_CASE("evaluating leaves the mode and the caller's tape alone") {
  const auto model = seeded_model<SmallClassifier>();
  const Dataset data = classifier_data(*model, 50);
  model->submodule("head").eval();
  Tape tape;
  const double first = evaluate(*model, data, Metric::cross_entropy());
  CHECK(evaluate(*model, data, Metric::cross_entropy()) == first);
  CHECK(tape.memory().nodes == 0);
  CHECK(model->is_training());
  CHECK_FALSE(model->submodule("head").is_training());
  CHECK(current_mode() == Mode::eager);
}

TEST_CASE("metrics without labels compare with the float outputs") {
  Shift original, shifted(tensor({0, std::log(3.0F), 0}, {3}));
  const Dataset data(tensor({1, 1, -kInfinity, 3, 3, -kInfinity}, {2, 3}), {}, 1);
  CHECK(compare(original, shifted, data, Metric::kl_divergence()).drop == doctest::Approx(0.5 * std::log(4.0 / 3)));
  CHECK(compare(original, shifted, data, Metric::divergence()).drop ==
        doctest::Approx(2 * std::pow(std::log(3), 2) / 20));
  CHECK(compare(original, shifted, data, Metric::agreement()).drop == 1);
  CHECK(evaluate(original, data, Metric::divergence()) == 0);

  const auto model = seeded_model<SmallClassifier>();
  const Dataset unlabelled(randn({64, 12}), {}, 64);
  const auto quantized = calibrated(model, {{Scheme::ternary()}}, unlabelled);
  model->eval();
  const Tensor x = unlabelled[0].inputs[0].to(test_device());
  CHECK(-10 * std::log10(evaluate(*quantized, unlabelled, Metric::divergence())) ==
        doctest::Approx(snr_db((*model)(x), (*quantized)(x))));
}

TEST_CASE("a drop's interval comes from the paired differences") {
  // The absolute errors are 10, 20, 30, 40 and then 11, 21, 31, 39: differences with mean 0.5 and standard error 0.5.
  Shift original, shifted(ones({1}));
  const Comparison change =
      compare(original, shifted, Dataset(tensor({10, 20, 30, -40}, {4, 1}), zeros({4, 1}), 3), Metric::mae());
  CHECK(change.baseline == 25);
  CHECK(change.drop == 0.5);
  REQUIRE(change.interval);
  CHECK(change.interval->lo == doctest::Approx(0.5 - 0.98).epsilon(1e-4));
  CHECK(change.interval->hi == doctest::Approx(0.5 + 0.98).epsilon(1e-4));
  CHECK_FALSE(compare(original, shifted, Dataset(ones({1, 1}), zeros({1, 1}), 1), Metric::mae()).interval);
}

}  // namespace
}  // namespace torshq::testing
