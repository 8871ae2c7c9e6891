#include <algorithm>

#include "nn/helpers.hpp"

namespace torshq {
namespace {

using Numbers = std::vector<std::int64_t>;

// Sample i has inputs [i, i, i] and target i.
Batch numbered(const Numbers& samples) {
  const Tensor target = index_tensor(samples, {static_cast<std::int64_t>(samples.size())}, test_device());
  return {{repeat(unsqueeze(target, 1), {1, 3}).to(DType::f32)}, target};
}

Dataset ten_in_memory() {
  const Batch all = numbered({0, 1, 2, 3, 4, 5, 6, 7, 8, 9});
  return {all.inputs, all.target, 4};
}

Numbers order_of(const Dataset& data) {
  Numbers order;
  for (const Batch& batch : data) {
    CHECK(select(batch.inputs[0], 1, 2).to_vector() == batch.target.to_vector());
    for (const std::int64_t number : batch.target.to_vector<std::int64_t>()) order.push_back(number);
  }
  return order;
}

TEST_CASE("batches in memory are views, and the last may be short") {
  const Dataset data = ten_in_memory();
  reset_launch_stats();
  CHECK(data.size() == 3);
  CHECK(data[1].inputs[0].shape() == Shape{4, 3});
  CHECK(data[2].samples() == 2);
  CHECK(launches() == 0);
  CHECK(Dataset(ones({0, 3}), {}, 4).empty());
  CHECK_FALSE(Dataset({ones({5, 3})}, {}, 4).shuffled(1)[0].target.defined());
}

TEST_CASE("shuffling mixes samples, in an order that depends on the seed alone") {
  const Numbers expected = {9, 3, 6, 5, 4, 7, 1, 8, 2, 0};
  const std::uint64_t draws = random_state().draws;
  for (const Dataset& data : {ten_in_memory(), Dataset::from_samples(10, 4, numbered)}) {
    CHECK(order_of(data.shuffled(7)) == expected);
    CHECK(order_of(data.shuffled(8)) != expected);
    Numbers held_out = order_of(data.shuffled(7).skip(2).shuffled(3));
    CHECK(std::is_permutation(held_out.begin(), held_out.end(), expected.end() - 2, expected.end()));
  }
  CHECK(random_state().draws == draws);
}

TEST_CASE("shuffling puts every sample first about equally often") {
  const Dataset data = Dataset::from_samples(4, 1, numbered);
  std::vector<int> counts(4);
  for (std::uint64_t seed = 0; seed < 400; ++seed) ++counts[data.shuffled(seed)[0].target.item<std::size_t>()];
  for (const int count : counts) CHECK(std::abs(count - 100) < 30);
}

TEST_CASE("take, skip, split and rebatching go by samples where those are known") {
  const Dataset data = ten_in_memory();
  CHECK(order_of(data.take(1)) == Numbers{0, 1, 2, 3});
  CHECK(order_of(data.skip(1).skip(1)) == Numbers{8, 9});
  CHECK(data.take(SIZE_MAX).size() == 3);
  CHECK(data.skip(7).empty());
  CHECK(order_of(data.split(0.7).second) == Numbers{7, 8, 9});
  CHECK(data.split(0.7).first[1].samples() == 3);
  CHECK(order_of(data.rebatched(7).without_short_batch()) == Numbers{0, 1, 2, 3, 4, 5, 6});
}

TEST_CASE("a streamed dataset loads only what is asked for, and shuffles whole batches") {
  Numbers loaded;
  const Dataset data(5, [&](std::size_t index) {
    loaded.push_back(static_cast<std::int64_t>(index));
    return numbered({loaded.back(), loaded.back() + 100});
  });
  const Dataset part = data.shuffled(1).take(2).to(test_device());
  CHECK(loaded.empty());
  const Numbers order = order_of(part);
  CHECK(order == Numbers{loaded.at(0), loaded.at(0) + 100, loaded.at(1), loaded.at(1) + 100});
  CHECK(loaded.size() == 2);
  check_error([&] { data.rebatched(3); }, {"rebatched", "whole batches"});
}

TEST_CASE("a loader's ops have run when it returns, so it may reuse the memory that they read") {
  Floats buffer(6);
  const Dataset data(2, [&](std::size_t index) {
    buffer.assign(6, static_cast<float>(index + 1));
    return Batch{{wrap_memory(buffer.data(), {2, 3}, DType::f32) * 10}, {}};
  });
  const ModeScope deferred(Mode::deferred);
  const Batch first = data[0], second = data[1];
  CHECK(first.inputs[0].to_vector() == Floats(6, 10));
  CHECK(second.inputs[0].to_vector() == Floats(6, 20));
}

TEST_CASE("maps apply in order, after shuffling too, and leave the original alone") {
  const Dataset data = ten_in_memory().take(1);
  const auto affine = [](int factor, int offset) {
    return [=](const Batch& batch) {
      return Batch{{batch.inputs[0] * factor + offset}, batch.target * factor + offset};
    };
  };
  Numbers order = order_of(data.map(affine(1, 1)).map(affine(10, 0)).shuffled(2));
  std::sort(order.begin(), order.end());
  CHECK(order == Numbers{10, 20, 30, 40});
  CHECK(order_of(data) == Numbers{0, 1, 2, 3});
}

TEST_CASE("data in memory moves to a device once") {
  const Dataset on_host = ten_in_memory().to(Device::cpu());
  const Dataset batches(std::vector<Batch>(on_host.begin(), on_host.end()));
  for (const Dataset& data : {on_host, batches}) {
    const Dataset moved = data.to(test_device()).shuffled(5);
    reset_launch_stats();
    for (const Batch& batch : moved) CHECK(batch.inputs[0].device() == test_device());
    CHECK(launch_stats().uploads + launch_stats().downloads == 0);
    CHECK(order_of(moved) == order_of(data.shuffled(5)));
  }
}

TEST_CASE("a dataset keeps the values that it was given") {
  Tensor x = ones({2, 3});
  const Dataset samples(x, {}, 2), batches(std::vector<Batch>{{{x}, {}}});
  x.assign(zeros({2, 3}));
  CHECK(samples[0].inputs[0].to_vector() == Floats(6, 1));
  CHECK(batches[0].inputs[0].to_vector() == Floats(6, 1));
}

TEST_CASE("data that does not fit together is refused") {
  check_error([] { Dataset(ones({5, 3}), ones({4}), 2); }, {"the target has 4 samples", "input 0 has 5"});
  check_error([] { Dataset(ones({5, 3}), {}, 0); }, {"batch size", "0"});
  check_error([] { Dataset(ones({}), {}, 1); }, {"no axis"});
  check_error([] { Dataset(Tensors{}, {}, 1); }, {"no inputs"});
  check_error([] { ten_in_memory()[3]; }, {"no batch 3 among 3"});
  check_error([] { ten_in_memory().split(1.5); }, {"1.5"});
  check_error([] { Dataset(2, [](std::size_t) { return Batch{}; })[1]; }, {"batch 1 has no inputs"});
}

}  // namespace
}  // namespace torshq
