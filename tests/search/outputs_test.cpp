// What the metrics make of each kind of output.
#include <cmath>
#include <limits>

#include "search/models.hpp"

namespace torshq::testing {
namespace {

doctest::Approx about(double value, double share = 1e-3) { return doctest::Approx(value).epsilon(share).scale(0); }

double score_of_output(const Tensor& output, const Tensor& target, const Metric& metric, std::int64_t batch_size = 16) {
  Mapping same;
  return evaluate(same, Dataset(output, target, batch_size), metric);
}

// Of two models that give these outputs. They take them packed into one axis, which tells nothing of the outputs' axes.
Comparison comparison_of(const Tensors& wanted, const Tensors& got, const Metric& metric, const Tensor& target = {},
                         std::int64_t batch_size = 16) {
  const auto giving = [](const Tensors& outputs) {
    return [outputs](const Tensors& inputs) {
      Tensors chosen;
      for (const Tensor& output : outputs) chosen.push_back(index_select(output.to(test_device()), 0, inputs[0]));
      return chosen;
    };
  };
  Mapping original(giving(wanted)), changed(giving(got));
  return compare(original, changed, Dataset(arange(wanted[0].size(0)), target, batch_size), metric);
}

double relative_error(const Tensor& wanted, const Tensor& got) { return std::pow(10.0, -snr_db(wanted, got) / 10); }
double share_equal(const Tensor& a, const Tensor& b) { return mean((a == b).to(DType::f32)).item(); }

struct Outputs {
  Outputs() { manual_seed(5); }
  const Metric divergence = Metric::divergence();
};

TEST_CASE_FIXTURE(Outputs, "each output counts against its own energy, and can be chosen or weighed") {
  const Tensor loud = 1000 * randn({32, 8}), quiet = randn({32, 3, 4}) / 1000;
  const Tensors wanted = {loud, quiet}, got = {loud * 1.01, quiet * 1.1};
  const Comparison both = comparison_of(wanted, got, divergence);
  CHECK(both.score == about(0.01));
  REQUIRE(both.outputs.size() == 2);
  CHECK(both.outputs[0].score == about(1e-4));
  CHECK(both.outputs[1].output == "output_1");
  CHECK(comparison_of(wanted, got, divergence.with_output(0)).score == about(1e-4));
  CHECK(comparison_of(wanted, got, divergence.with_output(0, 3).with_output(1)).score == about(0.0103 / 4));
  CHECK_FAILS_WITH(comparison_of(wanted, got, divergence.with_output(2)), "no output 2");
  CHECK_FAILS_WITH(comparison_of(wanted, got, divergence.with_output(1).with_output(1)), "twice");
  CHECK_FAILS_WITH(divergence.with_output(0, -1), "weight");
  CHECK_FAILS_WITH(comparison_of(wanted, {loud}, divergence), "no output 1");
  CHECK(comparison_of({loud, quiet * 0}, got, divergence).score == 1);
  CHECK(std::isnan(comparison_of(wanted, {loud, quiet * NAN}, divergence).score));

  const Tensor ids = arange(32) + 30000;
  CHECK(comparison_of({loud, ids}, {loud, where(ids < 30008, ids + 1, ids)}, divergence).score == 0.25);
}

TEST_CASE_FIXTURE(Outputs, "masked entries do not count") {
  const Tensor logits = randn({32, 12}), noisy = logits + 0.1 * randn({32, 12}), allowed = rand({32, 12}) < 0.6;
  const double expected = relative_error(where(allowed, logits, 0), where(allowed, noisy, 0));
  for (const float fill : {-std::numeric_limits<float>::infinity(), -3.4e38F, -1e9F, -65504.0F, -1e4F, -1e3F}) {
    CAPTURE(fill);
    CHECK(comparison_of({where(allowed, logits, fill)}, {where(allowed, noisy, fill)}, divergence).score ==
          about(expected));
    const Tensor added = where(allowed, 0, fill);
    if (fill < -1e3F) CHECK(comparison_of({logits + added}, {noisy + added}, divergence).score == about(expected));
  }
  const Tensor two_fills = where(allowed, 0, where(rand({32, 12}) < 0.5, -1e4, -1e9));
  CHECK(comparison_of({logits + two_fills}, {noisy + two_fills}, divergence).score == about(expected));
  CHECK(comparison_of({where(allowed, logits, 1e9)}, {where(allowed, noisy, 1e9)}, divergence).score ==
        about(expected));
  const Tensor later = unsqueeze(arange(32) >= 16, 1);
  CHECK(comparison_of({where(later, -1e9, logits)}, {where(later, -1e9, noisy)}, divergence).score ==
        about(relative_error(where(later, 0, logits), where(later, 0, noisy))));
  CHECK(comparison_of({logits * 1e5}, {noisy * 1e5}, divergence).score == about(relative_error(logits, noisy)));
}

TEST_CASE_FIXTURE(Outputs, "a loud channel or an offset does not hide the error of the rest") {
  for (const std::int64_t batch_size : {1, 32}) {
    for (const Shape& shape : {Shape{32}, Shape{32, 16}, Shape{32, 16, 20}}) {
      CAPTURE(batch_size);
      CAPTURE(shape.str());
      const Tensor values = randn(shape), error = 0.1 * randn(shape);
      const auto score_with = [&](const Tensor& swamp) {
        return comparison_of({values + swamp}, {values + swamp + error}, divergence, {}, batch_size).score;
      };
      CHECK(score_with(zeros({})) == about(relative_error(values, values + error)));
      CHECK(std::abs(std::log2(score_with(full({}, 500)) / 0.01)) < 1);
      for (int axis = 1; axis < shape.rank(); ++axis) {
        Tensor third = arange(shape[axis]) == 2;
        if (axis + 1 < shape.rank()) third = unsqueeze(third, 1);
        CHECK(score_with(where(third, 1000 * randn(shape), 0)) == about(0.01, 0.4));
        CHECK(score_with(where(third, -3000.5, 0)) == about(0.01, 0.4));
      }
    }
  }
  const Tensor gains = where(arange(16) == 2, 1000, 1), values = randn({32, 16}) * gains;
  CHECK(comparison_of({values}, {where(gains > 1, 0, values)}, divergence).score == about(1));
}

TEST_CASE_FIXTURE(Outputs, "loud samples do not hide the error of the rest, and quiet answers do not magnify it") {
  // Every output errs by 0.1. Where `expected` is 0, the score is the plain ratio of energies.
  const auto check = [&](const Tensor& inputs, const Tensor& outputs, double expected, std::int64_t batch_size = 16) {
    const auto giving = [](const Tensor& all) {
      return [all](const Tensors& x) { return Tensors{index_select(all.to(test_device()), 0, x[1])}; };
    };
    Mapping original(giving(outputs)), changed(giving(outputs + 0.1));
    const Dataset data(Tensors{inputs, arange(64)}, {}, batch_size);
    const double plain = relative_error(outputs, outputs + 0.1);
    CHECK(compare(original, changed, data, divergence).score == (expected > 0 ? about(expected, 0.5) : about(plain)));
  };
  const Tensor x = sign(randn({64, 16})), row = unsqueeze(arange(64), 1);
  for (const std::int64_t quiet : {16, 63}) {  // the loud ones come last
    const Tensor scaled = x * where(row < quiet, 1, 1000);
    for (const std::int64_t batch_size : {4, 64}) check(scaled, scaled, quiet == 16 ? 0.0008 : 0.01, batch_size);
  }
  const Tensor with_silence = x * where(row < 16, 1e-5, 1);
  check(with_silence, with_silence, 0);
  check(x, randn({64}), 0);
  check(x, x * where(row < 40, 1e-2, 1), 0);
  check(x * where(row < 40, 1e-2, 1), where(row < 40, 1e-3, rand({64, 1})), 0);
}

TEST_CASE_FIXTURE(Outputs, "flips of a sparse output count against what is not background") {
  const Tensor place = reshape(arange(1024), {32, 32}), found = place >= 1016;
  CHECK(comparison_of({found}, {place < 0}, divergence).score == about(1, 0.01));
  CHECK(comparison_of({where(found, place, 7)}, {where(place >= 1018, place, 7)}, divergence).score ==
        about(0.25, 0.01));
  CHECK(comparison_of({place < 512}, {place < 256}, divergence).score == 0.25);
  CHECK(contains(all_of(comparison_of({place < 0}, {place < 0}, divergence).doubts), "one label throughout"));
}

TEST_CASE_FIXTURE(Outputs, "labels may be whole floats, and an output may list the best classes") {
  const Tensor logits = randn({32, 6}), best = argmax(logits, 1), worst = argmax(-logits, 1);
  const Tensor labels = where(arange(32) < 8, worst, best), floats = labels.to(DType::f32);
  Mapping same;
  CHECK(Metric::suited_to(same, Dataset(logits, floats, 16)).name() == "accuracy");
  CHECK(score_of_output(logits, floats, Metric::accuracy()) == 0.75);
  CHECK_FAILS_WITH(score_of_output(logits, where(arange(32) < 30, floats, 0.5), Metric::accuracy()), "whole numbers");

  const Tensor listed = stack({best, worst}, 1);
  CHECK(score_of_output(listed, labels, Metric::accuracy()) == 0.75);
  CHECK(score_of_output(listed, labels, Metric::accuracy(2)) == 1);
  CHECK_FAILS_WITH(score_of_output(listed, labels, Metric::accuracy(3)), "lists the 2 best");
  const Tensors top = {gather(logits, 1, listed), listed};
  CHECK(comparison_of(top, top, Metric::accuracy(), labels).score == 0.75);
  CHECK(score_of_output((logits * 100).to(DType::i32), labels, Metric::accuracy()) == 0.75);
}

TEST_CASE_FIXTURE(Outputs, "padded positions do not count") {
  const Tensor real = arange(6) < randint(1, 6, {16, 1}), at_real = unsqueeze(real, 2), logits = randn({16, 6, 5});
  const Tensor labels = where(real, argmax(logits, -1), -1);
  const Dataset data = Dataset({logits, real.to(DType::i64)}, labels, 8).with_mask(1);
  const auto with_padding = [](float fill, float gain) {
    return [=](const Tensors& inputs) { return Tensors{where(unsqueeze(inputs[1], 2) == 1, inputs[0] * gain, fill)}; };
  };
  Mapping original(with_padding(50, 1)), changed(with_padding(NAN, 1.1F));
  CHECK(compare(original, changed, data, divergence).score == about(0.01));
  for (const Metric& metric : {Metric::accuracy(), Metric::agreement(), Metric::cosine_similarity()}) {
    CHECK(compare(original, changed, data, metric).score == about(1));
  }
  const auto itself = [](const Tensor& output, const Batch&) { return output; };
  CHECK(evaluate(original, data, Metric::per_sample("mean", Metric::Better::lower, itself)) ==
        about(sum(where(at_real, logits, 0)).item() / (5 * sum(real).item())));
}

TEST_CASE_FIXTURE(Outputs, "logits, probabilities, their logarithms and labels give the same scores") {
  const Tensor logits = 2 * randn({48, 5}), noisy = logits + randn({48, 5}), labels = argmax(noisy, 1);
  const double right = share_equal(argmax(logits, 1), labels), loss = cross_entropy(logits, labels).item();
  const double kl = mean(sum(softmax(logits) * (log_softmax(logits) - log_softmax(noisy)), 1)).item();
  using Form = Tensor (*)(const Tensor&);
  for (const Form form :
       std::initializer_list<Form>{[](const Tensor& x) { return x; }, [](const Tensor& x) { return softmax(x); },
                                   [](const Tensor& x) { return log_softmax(x); }}) {
    for (const Tensor& target : {labels, one_hot(labels, 5), one_hot(labels, 5, DType::f32)}) {
      CHECK(score_of_output(form(logits), target, Metric::accuracy()) == about(right));
      CHECK(score_of_output(form(logits), target, Metric::cross_entropy()) == about(loss));
      CHECK(score_of_output(argmax(logits, 1), target, Metric::accuracy()) == about(right));
    }
    CHECK(score_of_output(form(logits), softmax(noisy), Metric::accuracy()) == about(right));
    CHECK(score_of_output(form(logits), softmax(noisy), Metric::cross_entropy()) ==
          about(-mean(sum(softmax(noisy) * log_softmax(logits), 1)).item()));
    CHECK(comparison_of({form(logits)}, {form(noisy)}, Metric::kl_divergence()).score == about(kl));
  }
  for (const DType dtype : {DType::i64, DType::f32}) {
    CHECK(comparison_of({argmax(logits, 1).to(dtype)}, {labels.to(dtype)}, Metric::agreement()).score == about(right));
  }
  CHECK_FAILS_WITH(score_of_output(labels, labels, Metric::cross_entropy()), "holds labels");
  const Tensors both = {argmax(logits, 1), softmax(logits)};
  CHECK(comparison_of(both, both, Metric::cross_entropy(), labels).score == about(loss));
  CHECK_FAILS_WITH(comparison_of({labels, logits, noisy}, {labels, logits, noisy}, Metric::cross_entropy(), labels),
                   "choose one");
}

TEST_CASE_FIXTURE(Outputs, "one sigmoid is a choice between two classes") {
  for (const Shape& shape : {Shape{32}, Shape{32, 1}, Shape{32, 4}}) {
    CAPTURE(shape.str());
    const Tensor logit = 2 * randn(shape), noisy = logit + randn(shape), labels = (noisy > 0).to(DType::f32);
    const double right = share_equal(logit > 0, noisy > 0);
    for (const Tensor& output : {logit, sigmoid(logit)}) {
      CHECK(score_of_output(output, labels, Metric::accuracy(), 1) == about(right));
      CHECK(score_of_output(output, squeeze(labels).to(DType::i64), Metric::cross_entropy()) ==
            about(binary_cross_entropy_with_logits(logit, labels).item()));
    }
    CHECK_FAILS_WITH(score_of_output(logit, labels * 2, Metric::accuracy()), "from 0 to 1");
    if (logit.numel() > 32) continue;
    CHECK(comparison_of({logit}, {noisy}, Metric::agreement()).score == about(right));
    CHECK(comparison_of({sigmoid(logit)}, {sigmoid(noisy)}, Metric::agreement()).score == about(right));
  }
  const Tensor small = tensor({0.2F, 0.9F}, {2}), ones_only = index_tensor({1, 1}, {2});
  CHECK_FAILS_WITH(score_of_output(small, ones_only, Metric::accuracy()), "with_output_kind");
  CHECK(score_of_output(small, ones_only, Metric::accuracy().with_output_kind(Metric::OutputKind::logits)) == 1);
  CHECK(score_of_output(small, ones_only, Metric::accuracy().with_output_kind(Metric::OutputKind::probabilities)) ==
        0.5);
  CHECK_FAILS_WITH(score_of_output(concat({rand({16}), 3 * randn({16})}, 0), zeros({32}), Metric::accuracy()),
                   "does not stay");
}

TEST_CASE_FIXTURE(Outputs, "the class axis is found, told, or asked for") {
  const Tensor cube = randn({16, 4, 4, 4}), noisy = cube + randn(cube.shape());
  const Metric agreement = Metric::agreement();
  for (const int axis : {1, 2, 3}) {
    const double same = share_equal(argmax(cube, axis), argmax(noisy, axis));
    CHECK(score_of_output(cube, argmax(cube, axis), Metric::accuracy()) == 1);
    CHECK(score_of_output(cube, softmax(cube, axis), Metric::accuracy()) == 1);
    CHECK(comparison_of({softmax(cube, axis)}, {softmax(noisy, axis)}, agreement).score == about(same));
    CHECK(comparison_of({cube}, {noisy}, agreement.with_class_axis(axis - 4)).score == about(same));
  }
  CHECK_FAILS_WITH(comparison_of({cube}, {noisy}, agreement), "with_class_axis");
  CHECK_FAILS_WITH(comparison_of({cube}, {noisy}, agreement.with_class_axis(4)), "no axis 4");
  CHECK_FAILS_WITH(divergence.with_class_axis(1), "no class axis");
  CHECK(contains(all_of(comparison_of({sum(cube, 1)}, {sum(noisy, 1)}, agreement).doubts), "last axis was taken"));

  CHECK(contains(all_of(comparison_of({flatten(cube, 1), cube}, {flatten(cube, 1), noisy}, agreement).doubts),
                 "cannot be told"));
  const Tensor frames = reshape(cube, {16, 64, 1}), noisy_frames = reshape(noisy, {16, 64, 1});
  CHECK_FAILS_WITH(comparison_of({frames}, {noisy_frames}, agreement), "with_class_axis");
  CHECK(comparison_of({frames}, {noisy_frames}, agreement.with_class_axis(2)).score ==
        about(share_equal(cube > 0, noisy > 0)));
  CHECK(score_of_output(cube, argmax(noisy, 1), Metric::accuracy()) ==
        about(share_equal(argmax(cube, 1), argmax(noisy, 1))));

  // Rows and columns follow the image's size, and the classes do not.
  const Tensor images = randn({16, 6, 4, 4});
  for (const std::int64_t classes : {1, 3}) {
    Mapping original([&](const Tensors& x) { return Tensors{narrow(x[0], 1, 0, classes)}; });
    Mapping changed(
        [&](const Tensors& x) { return Tensors{narrow(x[0], 1, 0, classes) + narrow(x[0], 1, 3, classes)}; });
    const Tensor a = narrow(images, 1, 0, classes), b = a + narrow(images, 1, 3, classes);
    CHECK(compare(original, changed, Dataset(images, {}, 8), agreement).score ==
          about(classes == 1 ? share_equal(a > 0, b > 0) : share_equal(argmax(a, 1), argmax(b, 1))));
  }
}

TEST_CASE_FIXTURE(Outputs, "cosine similarity is the mean over the vectors, whatever their lengths") {
  const Tensor a = randn({16, 3, 8}), b = a + randn(a.shape());
  const auto cosine_along = [&](int axis) { return mean(sum(a * b, axis) / (norm(a, axis) * norm(b, axis))).item(); };
  const Comparison change = comparison_of({a}, {b * 7}, Metric::parse("cosine_similarity"));
  CHECK(change.baseline == 1);
  CHECK(change.drop == about(1 - cosine_along(2)));
  CHECK(comparison_of({a}, {b}, Metric::cosine_similarity().with_class_axis(1)).score == about(cosine_along(1)));
  CHECK(comparison_of({a}, {a * 0}, Metric::cosine_similarity()).score == 0);
  CHECK_FAILS_WITH(comparison_of({randn({16})}, {randn({16})}, Metric::cosine_similarity()), "no vectors");
}

TEST_CASE_FIXTURE(Outputs, "float labels choose accuracy, and other float targets mse") {
  Mapping same;
  const Tensor logits = 4 * randn({32, 5});
  const auto name_for = [&](const Tensor& target) {
    return Metric::suited_to(same, Dataset(logits, target, 2)).name();
  };
  CHECK(name_for({}) == "divergence");
  CHECK(name_for(argmax(logits, 1)) == "accuracy");
  CHECK(name_for(one_hot(argmax(logits, 1), 5, DType::f32)) == "accuracy");
  CHECK(name_for(softmax(logits)) == "accuracy");
  CHECK(name_for((logits > 0).to(DType::f32)) == "accuracy");
  CHECK(name_for(logits + 1) == "mse");
  CHECK_FAILS_WITH(name_for(sigmoid(logits)), "choose a metric");
}

}  // namespace
}  // namespace torshq::testing
