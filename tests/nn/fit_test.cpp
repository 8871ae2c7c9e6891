#include "nn/helpers.hpp"
#include "plan/memory.hpp"
#include "train/progress_bar.hpp"

namespace torshq {
namespace {

TEST_CASE("fit learns, validates in eval(), and leaves the model's mode and the rate as they were") {
  manual_seed(3);
  const auto model = small_network();
  const auto [training, held_out] = three_classes(400, 32).split(0.75);
  Adam optimizer(model->parameters(), 0.02F);
  FitOptions options{8};
  options.schedule = Schedule::cosine();
  options.validation = held_out;
  model->eval();
  const FitResult result = fit(*model, training, Loss::cross_entropy(), optimizer, options);
  REQUIRE(result.epochs.size() == 8);
  CHECK(result.steps == 80);
  CHECK(result.epochs.back().loss < result.epochs[0].loss / 2);
  CHECK_FALSE(model->is_training());
  CHECK(optimizer.learning_rate() == 0.02F);
  CHECK(model->parameters()[0].is_computed());
  CHECK_FALSE(model->parameters()[0].grad().has_value());
  const Batch all = held_out.rebatched(100)[0].to(test_device());
  check_near(cross_entropy((*model)(all.inputs), all.target), Doubles{*result.epochs.back().validation_loss});
}

TEST_CASE("fit gives the bits of an eager loop written by hand") {
  const Dataset data = three_classes(50, 8).to(test_device());
  const auto fitted = small_network(), by_hand = small_network();
  by_hand->load_state(fitted->state());
  const FitOptions options{2, std::nullopt, Schedule::one_cycle(), 0.5F, 0.2F};
  AdamW first(fitted->parameters(), 0.25F), second(by_hand->parameters());
  manual_seed(5);
  fit(*fitted, data, Loss::cross_entropy(), first, options);
  manual_seed(5);
  for (std::size_t step = 0; step < 14; ++step) {
    Tape tape;
    tape.backward(cross_entropy((*by_hand)(data[step % 7].inputs), data[step % 7].target));
    clip_grad_value(by_hand->parameters(), 0.2F);
    clip_grad_norm(by_hand->parameters(), 0.5F);
    second.set_learning_rate(static_cast<float>(0.25 * options.schedule(static_cast<std::int64_t>(step), 14)));
    second.step();
    second.zero_grad();
  }
  CHECK(same_bits(fitted->state(), by_hand->state()));
}

TEST_CASE("a steady step is one launch of a cached plan, with no transfer and no new tensor memory") {
  const auto model = small_network();
  Adam optimizer(model->parameters());
  FitOptions options{1, 0, Schedule::cosine(), 1.0F};
  std::int64_t allocations = 0;
  options.on_step = [&](const StepReport& report) {
    if (report.step > 4) {
      CHECK(launches() == 1);
      CHECK(launch_stats().plans_built == 0);
      CHECK(launch_stats().uploads + launch_stats().downloads == 0);
      CHECK(memory_stats(test_device()).allocations == allocations);
    }
    reset_launch_stats();
    allocations = memory_stats(test_device()).allocations;
  };
  CHECK(fit(*model, three_classes(320, 32).to(test_device()), Loss::cross_entropy(), optimizer, options).steps == 10);
}

TEST_CASE("each epoch has an order of its own, and a loss can see the batch") {
  const auto model = on_device<nn::Linear>(1, 1);
  SGD optimizer(model->parameters(), 0);
  Floats seen;
  const auto loss = [&](const Tensor& output, const Batch& batch) {
    for (const float x : batch.inputs[0].to_vector()) seen.push_back(x);
    return sum(output) * 0 + mean(batch.inputs[0]);
  };
  const FitResult result = fit(*model, Dataset(reshape(arange(9.0), {9, 1}), {}, 4), loss, optimizer, {2});
  REQUIRE(seen.size() == 18);
  CHECK(std::is_permutation(seen.begin(), seen.begin() + 9, seen.begin() + 9));
  CHECK_FALSE(std::equal(seen.begin(), seen.begin() + 9, seen.begin() + 9));
  CHECK(result.epochs[1].loss == doctest::Approx(4));
}

TEST_CASE("a loss of the library can be given by its name") {
  const auto score = [](const Loss& loss, const Tensor& target) {
    return loss(values({3, 3}, {1, 2}), {{}, target}).item();
  };
  CHECK(score(l1_loss, values({1, 7}, {1, 2})) == 3);
  CHECK(score(cross_entropy, index_tensor({1}, {1}, test_device())) == doctest::Approx(std::log(2)));
}

TEST_CASE("the mean loss of a long epoch keeps its digits") {
  const auto model = on_device<nn::Linear>(1, 1, false);
  SGD optimizer(model->parameters(), 0);
  const auto loss = [](const Tensor& output, const Tensor& /*target*/) { return output * 0 + 0.1; };
  const FitResult result =
      fit(*model, Dataset(ones({5000, 1}, test_device()), {}, 1), loss, optimizer, {1, std::nullopt});
  CHECK(std::abs(result.epochs[0].loss - 0.1) < 2e-6);
}

TEST_CASE("callbacks see each step and epoch, and can change the rate or stop the run") {
  const auto model = small_network();
  SGD optimizer(model->parameters(), 0.5F);
  FitOptions options{5, 0, Schedule::step(2, 0.5)};
  Floats rates;
  options.on_step = [&](const StepReport& report) {
    rates.push_back(report.learning_rate);
    CHECK(report.total_steps == 15);
    CHECK(report.epoch == (report.step - 1) / 3);
    CHECK(report.loss.item() > 0);
  };
  options.on_epoch = [&](const EpochReport&) { optimizer.set_learning_rate(0.125F); };
  options.should_stop = [&] { return rates.size() == 5; };
  const FitResult result = fit(*model, three_classes(12, 4), Loss::cross_entropy(), optimizer, options);
  CHECK(rates == Floats{0.5F, 0.5F, 0.25F, 0.0625F, 0.03125F});
  CHECK(result.stopped);
  CHECK(result.steps == 5);
  CHECK(result.epochs.size() == 1);
}

TEST_CASE("a child that was put in eval() stays there while the rest trains") {
  const auto model = small_network();
  (*model)[1].eval();
  Adam optimizer(model->parameters());
  FitOptions options{2};
  options.validation = three_classes(4, 4);
  fit(*model, three_classes(8, 4), Loss::cross_entropy(), optimizer, options);
  CHECK(model->buffers()[0].to_vector() == Floats(20, 0));
}

TEST_CASE("fit names what is wrong, and leaves everything usable") {
  const auto model = small_network();
  const TensorMap before = model->state();
  const Dataset data = three_classes(8, 4);
  Adam optimizer(model->parameters()), of_another(small_network()->parameters());
  const auto unreduced = [](const Tensor& output, const Tensor&) { return output; };
  const auto not_a_number = [](const Tensor& output, const Tensor&) { return mean(output) * NAN; };
  check_error([&] { fit(*model, data.take(0), Loss::mse(), optimizer); }, {"empty"});
  check_error([&] { fit(*model, data, Loss::mse(), optimizer, {-1}); }, {"-1 epochs"});
  check_error([&] { fit(*model, data, unreduced, optimizer); }, {"one element", "[4, 3]"});
  check_error([&] { fit(*model, data, Loss::cross_entropy(), of_another); }, {"none of the optimizer's 6 parameters"});
  CHECK(equal(model->parameters()[0], before.at("0.weight")));
  CHECK(current_mode() == Mode::eager);
  CHECK(fit(*model, data, Loss::cross_entropy(), optimizer).steps == 2);
  check_error([&] { fit(*model, data, not_a_number, optimizer); }, {"the loss is", "NanCheckScope"});
}

TEST_CASE("the memory estimate runs nothing, changes nothing, and is what a step then takes") {
  nn::Sequential model;
  model.append<nn::Linear>(6, 200);
  model.append<nn::Dropout>();
  model.append<nn::Linear>(200, 6);
  model.append(small_network());
  model.to(test_device());
  const Dataset data = three_classes(512, 512).to(test_device());
  const FitOptions options{1, std::nullopt};
  Adam optimizer(model.parameters());
  for (const bool has_moments : {false, true}) {
    const TensorMap weights = model.state(), moments = optimizer.state();
    const std::uint64_t draws = random_state().draws;
    reset_launch_stats();
    const MemoryEstimate estimate = estimate_step_memory(model, data[0], Loss::cross_entropy(), optimizer);
    drain();
    CHECK(launches() == 0);
    CHECK(random_state().draws == draws);
    CHECK(same_bits(model.state(), weights));
    CHECK(same_bits(optimizer.state(), moments));
    CHECK(estimate.bytes_inputs >= static_cast<std::size_t>(model.parameter_count()) * (has_moments ? 12 : 4));
    fit(model, data, Loss::cross_entropy(), optimizer, options);
  }
  const MemoryEstimate estimate = estimate_step_memory(model, data[0], Loss::cross_entropy(), optimizer);
  release_cached_memory(test_device());
  reset_peak_memory(test_device());
  const std::size_t in_use = memory_stats(test_device()).bytes_in_use;
  fit(model, data, Loss::cross_entropy(), optimizer, options);
  CHECK(estimate.bytes_results < 1024);
  CHECK(static_cast<double>(memory_stats(test_device()).bytes_peak - in_use) ==
        doctest::Approx(static_cast<double>(estimate.bytes_temporaries)).epsilon(0.05));
}

TEST_CASE("a progress line shows the share done and the time, and an unwanted bar is never due") {
  CHECK(detail::progress_line("epoch 1/2", 10, 40, 67.4, "loss 0.5") ==
        "epoch 1/2 [=====>              ] 10/40  1:07  loss 0.5");
  CHECK(detail::progress_line("a", 3, 3, 0, "") == "a [====================] 3/3  0:00  ");
  CHECK_FALSE(detail::ProgressBar(false, "epoch", 0, 3).is_due(3));
}

}  // namespace
}  // namespace torshq
