#include "train/feed.hpp"

#include "nn/helpers.hpp"
#include "support/temporary_folder.hpp"

namespace torshq {
namespace {

using detail::Feed;
using Floats = std::vector<float>;

// (x, total) to (weight * (total + x), total + x), with a total of 0 where none is given.
class RunningTotal : public Module {
 public:
  Tensor weight = add_parameter("weight", ones({1}));

 protected:
  Tensors forward_many(const Tensors& inputs) override {
    const Tensor total = inputs.size() > 1 ? inputs[0] + inputs[1] : inputs[0];
    return {total * weight, total};
  }
};

Dataset steps(const Floats& values) {
  const Tensor x = tensor(values, {static_cast<std::int64_t>(values.size()), 1});
  return {x, zeros_like(x), 1};
}

Floats totals_of(const Dataset& data) {
  RunningTotal model;
  Feed feed(model, data);
  Floats totals;
  for (std::size_t index = 0; index < data.size(); ++index) {
    const Tensors outputs = model.call(feed.batch(index).inputs);
    feed.carry(outputs);
    totals.push_back(outputs[0].item());
  }
  return totals;
}

TEST_CASE("a feed carries state within each stream, through every method of a dataset") {
  const Dataset streams = Dataset::concatenated({steps({1, 2, 3}), steps({}), steps({10, 20})}).with_state(1, 1);
  const Floats all = {1, 3, 6, 10, 30};
  CHECK(totals_of(streams) == all);
  CHECK(totals_of(streams.to(Device::cpu()).without_mask().map([](const Batch& batch) { return batch; })) == all);
  CHECK(totals_of(streams.take(4)) == Floats{1, 3, 6, 10});
  CHECK(totals_of(streams.skip(1)) == Floats{2, 5, 10, 30});
  CHECK(totals_of(streams.split(0.4).second) == Floats{3, 10, 30});
  CHECK(totals_of(Dataset::concatenated({streams.skip(2), streams.take(2)})) == Floats{3, 10, 30, 1, 3});
  CHECK(totals_of(steps({1, 2, 3})) == Floats{1, 2, 3});
  std::vector<std::size_t> reports;
  const auto report = [&](std::size_t batch, std::size_t batches) { reports.push_back(10 * batch + batches); };
  CHECK(totals_of(streams.with_progress(report)) == all);
  CHECK(reports == std::vector<std::size_t>{5, 15, 25, 35, 45});

  CHECK_THROWS_WITH(streams.shuffled(0), doctest::Contains("carries state"));
  CHECK_THROWS_WITH(streams.rebatched(2), doctest::Contains("carries state"));
  CHECK_THROWS_WITH(Dataset::concatenated({streams, steps({1})}), doctest::Contains("part 1 differs"));
  CHECK_THROWS_WITH(totals_of(steps({1}).with_state(2, 1)), doctest::Contains("the model gives 2"));
  CHECK_THROWS_WITH(totals_of(steps({1}).with_state("next", "state")), doctest::Contains("give the position"));
}

TEST_CASE("fit carries state, and a checkpoint in mid-stream holds it") {
  const Dataset stream = steps({1, 2, 3}).with_state(1, 1);
  const testing::TemporaryFolder folder;
  FitOptions options;
  options.validation = stream;
  options.checkpoint_path = folder / "checkpoint.safetensors";
  const auto run = [&] {
    RunningTotal model;
    SGD optimizer(model.parameters(), 0);
    return fit(model, stream, Loss::mse(), optimizer, options);
  };
  int asked = 0;
  options.should_stop = [&] { return ++asked == 3; };
  REQUIRE(run().stopped);
  options.resume_from = options.checkpoint_path;
  const EpochReport epoch = run().epochs.at(0);
  CHECK(epoch.loss == doctest::Approx((1 + 9 + 36) / 3.0));
  CHECK(epoch.validation_loss == epoch.loss);
}

TEST_CASE("samples lie along any axis, or none") {
  const Tensor x = reshape(arange(10), {2, 5}).to(DType::f32), mask = lt(x, 8);
  const SampleAxes axes{{std::nullopt, 1, 1}};
  const Dataset data = Dataset({full({}, 7), x, mask}, arange(5), 2, axes).with_mask(2).to(Device::cpu());
  const RunningTotal model;
  const Feed feed(model, data);
  REQUIRE(data.size() == 3);
  CHECK(feed.batch(1).inputs[0].item() == 7);
  CHECK(feed.batch(1).inputs[1].to_vector() == Floats{2, 3, 7, 8});
  CHECK(feed.real_positions(feed.batch(1)).to_vector() == Floats{1, 1, 1, 0});
  CHECK(feed.samples(feed.batch(2)) == 1);
  CHECK(feed.output_sample_axis(feed.batch(0), 0, zeros({2, 2})) == 1);
  for (const Batch& batch : data.shuffled(1)) {
    CHECK(select(batch.inputs[1], 0, 0).to_vector() == batch.target.to_vector());
  }
  CHECK_FALSE(Feed(model, data.without_mask()).real_positions(data[0]).defined());
  const Tensor hidden = tensor({0, 0, 0, 0, 1, 1}, {2, 3});
  const Dataset keys({Batch{{hidden}, {}}});
  CHECK(equal(Feed(model, keys.with_padding_mask(0)).real_positions(keys[0]), eq(hidden, 0)));
  CHECK_THROWS_WITH(Feed(model, keys.with_mask(0)).real_positions(keys[0]), doctest::Contains("the other way round"));
  CHECK_THROWS_WITH(Feed(model, data.with_mask(1)).real_positions(data[0]), doctest::Contains("other values"));
  CHECK_THROWS_WITH(Dataset({x}, arange(2), 2, {{1}}),
                    doctest::Contains("the target has 2 samples, but input 0 has 5"));
}

}  // namespace
}  // namespace torshq
