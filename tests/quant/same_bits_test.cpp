// A quantized model's result depends on nothing but the model and the sample. See docs/arithmetic.md.
#include "io/file.hpp"
#include "portability/exact_models.hpp"
#include "support/graph_checks.hpp"
#include "support/kernel_harness.hpp"
#include "support/temporary_folder.hpp"

namespace exact_models {
namespace {

using testing::test_device;

TEST_CASE("four quantized models have their recorded hashes on each instruction set and device, in any batch") {
  for (const Case& each : cases()) {
    CAPTURE(std::string(each.name));
    const auto model = each.calibrated();
    model->to(test_device());
    const Tensor input = each.input.to(test_device());
    {
      const Tape tape;  // under which attention is three kernels
      CHECK(hash_of((*model)(input)) == each.hash);
    }
    model->convert();
    harness::for_each_isa([&] { CHECK(hash_of((*model)(input)) == each.hash); });
    harness::for_each_thread_count([&] { CHECK(hash_of((*model)(input)) == each.hash); });
    CHECK(hash_of(sample_by_sample(*model, input)) == each.hash);
  }
}

TEST_CASE("under an ExactScope each instruction set calibrates to the same file, whose graph keeps the hash") {
  const testing::TemporaryFolder folder;
  const std::string path = folder / "model.safetensors";
  for (const Case& each : cases()) {
    CAPTURE(std::string(each.name));
    std::vector<std::string> files;
    harness::for_each_isa([&] {
      save_model(path, *each.calibrated(), {each.input}, {{}, {}, {{"input", {}}}});
      const detail::Bytes bytes = detail::map_file(path);
      files.emplace_back(bytes.view());
      CHECK((files.back() == files.front()));
    });
    const auto loaded = load_model(path);
    loaded->to(test_device());
    CHECK(hash_of((*loaded)(each.input.to(test_device()))) == each.hash);
  }
}

TEST_CASE("masked padding before and after a sequence changes no bit") {
  for (const Case& transformer : {cases()[0], cases()[3]}) {
    const auto model = transformer.calibrated();
    model->to(test_device());
    for (const std::int64_t before : {0, 5})
      CHECK(hash_of((*model)(pad(transformer.input, {before, 23}).to(test_device()))) == transformer.hash);
  }
}

TEST_CASE("a recurrent layer gives the same bits at once and step by step") {
  const auto lstm = std::make_shared<nn::LSTM>(40, 24);
  QuantizedModel model(lstm,
                       {Precision::weight_only(Scheme::per_group(4, 16)), {{":weight_hh_l0", Precision::float32()}}});
  model.to(test_device());
  model.eval();
  const Tensor x = randn({9, 2, 40}, test_device());
  Tensors state, steps;
  for (const Tensor& step : split(x, 1, 0)) {
    state = model.call(state.empty() ? Tensors{step} : Tensors{step, state[1], state[2]});
    steps.push_back(state[0]);
  }
  CHECK(hash_of(concat(steps, 0)) == hash_of(model(x)));
}

TEST_CASE("an ExactScope makes float ops give the CPU's bits in any layout, and ends with its block") {
  const Tensor x = randn({2, 5, 6, 70}) * exp(randn({2, 5, 6, 70}) * 9), weight = randn({3, 70});
  const auto hashes = [&](const Tensor& given) {
    const Tensor halves = linear(clamp(given, -9, 9).to(DType::f16), weight.to(given.device()).to(DType::f16));
    std::vector<std::uint64_t> all;
    for (const Tensor& result : {linear(given, weight.to(given.device())), halves, cumsum(given, 3),
                                 sum(concat({given, -given}, 1), {1, 2}), variance(given, 3), amax(given * 0, 3)}) {
      all.push_back(hash_of(result));
    }
    return all;
  };
  const std::vector<std::uint64_t> free = hashes(x);
  {
    const ExactScope exact;
    const ExactScope unwanted(false);
    const Tensor channels_last = permute(contiguous(permute(x, {0, 2, 3, 1})), {0, 3, 1, 2});
    CHECK(hashes(channels_last.to(test_device())) == hashes(x));
    CHECK(hashes(x) != free);
  }
  CHECK(hashes(x) == free);
}

}  // namespace
}  // namespace exact_models
