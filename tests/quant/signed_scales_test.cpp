// The formats whose groups have signed scales.
#include <set>

#include "base/host.hpp"
#include "cpu/cpu_isa.hpp"
#include "formats/bit_packing.hpp"
#include "io/tensor_files.hpp"
#include "kernels/levels.hpp"
#include "onnx/onnx.hpp"
#include "quant/model_state.hpp"
#include "quant/models.hpp"
#include "quant/qat/distillation.hpp"
#include "quant/save_model.hpp"
#include "runtime/graph_model.hpp"
#include "search/search.hpp"
#include "support/temporary_folder.hpp"
#include "train/optimizers.hpp"

namespace torshq::testing {
namespace {

const Scheme kFourBits[] = {Scheme::signed_groups(4), Scheme::uneven_groups(4), Scheme::nested_groups(4),
                            Scheme::offset_groups(4)};

std::vector<std::int8_t> fields_of(const Tensor& packed, std::size_t count, int bits) {
  std::vector<std::int8_t> fields(count);
  detail::unpack_code_bits(packed.to_vector<std::uint8_t>().data(), count, bits, fields.data());
  return fields;
}

// What a layer multiplies by.
Tensor weights_of(Module& layer, std::int64_t depth) { return transpose(layer(eye(depth, layer.device())), 0, 1); }

double weight_decibels(const Tensor& weight, const Scheme& scheme) {
  const auto model = calibrated(linear_layer(weight), noise({1, weight.size(1)}), {Precision::weight_only(scheme)});
  return decibels(weight, weights_of(*model, weight.size(1)));
}

TEST_CASE("signed scales use every code, and a file's fields give the weights as documented") {
  const Tensor weight = noise({19, 72});
  for (int bits = 2; bits <= 6; ++bits) {
    for (const Scheme& scheme :
         {Scheme::signed_groups(bits, 16), Scheme::uneven_groups(bits, 16), Scheme::nested_groups(bits, 16),
          Scheme::nested_groups(bits, 24), Scheme::offset_groups(bits, 16)}) {
      CAPTURE(scheme.name());
      const auto model = calibrated(linear_layer(weight), noise({1, 72}), {Precision::weight_only(scheme)});
      model->convert();
      const TensorMap state = model->state();
      const auto size = static_cast<std::size_t>(scheme.group_size()), groups = (72 + size - 1) / size;
      const bool nested = state.count("fc/weight_multiples") != 0, even = scheme == Scheme::signed_groups(bits, 16);
      const std::vector<std::int8_t> codes = fields_of(state.at("fc/codes"), 19 * 72, bits);
      const auto multiples = nested ? fields_of(state.at("fc/weight_multiples"), 19 * groups, 6) : codes;
      const Floats scales = state.at("fc/weight_scale").to_vector();
      const Floats offsets = scheme == Scheme::offset_groups(bits, 16) ? state.at("fc/weight_group_offsets").to_vector()
                                                                       : Floats(19 * groups);
      CHECK(std::set(codes.begin(), codes.end()).size() == std::size_t{1} << bits);
      Floats expected;
      for (std::size_t at = 0; at < codes.size(); ++at) {
        const std::size_t group = at / 72 * groups + at % 72 / size;
        const float level = even ? codes[at] : detail::uneven_levels(bits)[codes[at] - scheme.qmin()];
        expected.push_back(nested
                               ? (std::floor(level * multiples[group] / 32 + 0.5F) + offsets[group]) * scales[at / 72]
                               : level * scales[group]);
      }
      CHECK(weights_of(*model, 72).to_vector() == expected);
    }
  }
}

TEST_CASE("signed scales beat min-max groups, uneven levels beat even ones, and each bit gains 5 dB") {
  manual_seed(3);
  const Tensor weight = noise({32, 256});
  const double plain = weight_decibels(weight, Scheme::per_group(4, 32)), even = weight_decibels(weight, kFourBits[0]);
  CHECK(even > plain + 1.2);
  CHECK(weight_decibels(weight, kFourBits[1]) > even + 0.4);
  CHECK(weight_decibels(weight, kFourBits[2]) > even + 0.2);
  for (int bits = 2; bits < 6; ++bits) {
    CHECK(weight_decibels(weight, Scheme::nested_groups(bits + 1)) >
          weight_decibels(weight, Scheme::nested_groups(bits)) + 5);
  }
  // Rows of zeros stay so, and nested groups have the whole range of f32.
  for (const Scheme& scheme : kFourBits) {
    const auto model = calibrated(linear_layer(weight * 0), noise({1, 256}), {Precision::weight_only(scheme)});
    CHECK(amax(abs(weights_of(*model, 256))).item() < 1e-7);
  }
  CHECK_FAILS_WITH(Observer({kFourBits[2]}), "nested_groups(4, 32) has no range");
  for (const double size : {1e-18, 1e15}) CHECK(weight_decibels(weight * size, kFourBits[2]) > 22);
}

TEST_CASE("offsets take out what a group's weights share, and never do harm") {
  manual_seed(5);
  const Tensor centred = noise({32, 8, 32}), moved = flatten(centred + noise({32, 8, 1}) * 3, 1);
  for (const int bits : {2, 3, 4}) {
    const Scheme plain = Scheme::nested_groups(bits), offset = Scheme::offset_groups(bits);
    CHECK(weight_decibels(moved, offset) > weight_decibels(moved, plain) + 5);
    CHECK(weight_decibels(flatten(centred, 1), offset) > weight_decibels(flatten(centred, 1), plain));
  }
  for (const double size : {1e-18, 1e15}) CHECK(weight_decibels(moved * size, kFourBits[3]) > 28);
}

TEST_CASE("nested groups run as the bytes that they stand for, on every instruction set and for any number of rows") {
  const detail::AtExit restore([before = cpu_isa()] { set_cpu_isa(before); });
  manual_seed(6);
  for (int choice = 0; choice < 10; ++choice) {
    const int bits = 2 + choice / 2;
    const Scheme scheme = choice % 2 == 0 ? Scheme::nested_groups(bits) : Scheme::offset_groups(bits, 64);
    CAPTURE(scheme.name());
    const auto model = calibrated(linear_layer(randn({83, 192})), randn({4, 192}), {{scheme}});
    const detail::IntegerForm form = *detail::QuantizedAccess::layers(*model).form(0);
    detail::WeightCodes bytes = form.weights->unpacked();
    bytes.stored = Scheme::float32();
    bytes.multiples = bytes.offsets = {};
    const auto plain = std::make_shared<detail::IntegerForm>(form);
    plain->weights = std::make_shared<detail::PackedWeights>(form.geometry, bytes);
    CHECK(8 * form.weights->packed().numel() < (bits + 1) * plain->weights->packed().numel());
    for (const std::string& isa : available_cpu_isas()) {
      CAPTURE(isa);
      set_cpu_isa(isa);
      for (const std::int64_t rows : {1, 2, 29}) {
        const Tensor x = randn({rows, 192});
        CHECK(equal((*model)(x), run_layer(plain, x)));
      }
    }
  }
}

TEST_CASE("each of these formats keeps its bits through a move, a conversion and both ways of loading") {
  const TemporaryFolder folder;
  const Tensor x = images(16);
  for (const Scheme& scheme : {Scheme::signed_groups(5, 8), Scheme::uneven_groups(3, 7), Scheme::nested_groups(4, 27),
                               Scheme::offset_groups(3, 12)}) {
    CAPTURE(scheme.name());
    const auto model = calibrated(small_cnn(), x, recipe_for({scheme}, {true, false, true}));
    const Tensor expected = (*model)(x);
    CHECK(decibels((*small_cnn())(x), expected) > 15);
    for (const bool converted : {false, true}) {
      if (converted) model->convert();
      model->save(folder / "model.safetensors");
      QuantizedModel loaded(small_cnn());
      loaded.load(folder / "model.safetensors");
      CHECK(equal(loaded(x), expected));
      loaded.to(mock_device());
      CHECK(equal(loaded(x.to(mock_device())).to(test_device()), expected));
      CHECK(loaded.layers()[2].precision.weights == scheme);
      CHECK(equal((*load_model(folder / "model.safetensors"))(x.to(Device::cpu())).to(test_device()), expected));
    }
  }
}

TEST_CASE("each of these formats gives its values to ONNX") {
  const TemporaryFolder folder;
  const Tensor x = images(16);
  for (const Scheme& scheme : kFourBits) {
    CAPTURE(scheme.name());
    const auto model = calibrated(small_cnn(), x, {{scheme}});
    save_onnx(folder / "model.onnx", *model, {x});
    CHECK(decibels((*model)(x).to(Device::cpu()), (*load_onnx(folder / "model.onnx"))(x.to(Device::cpu()))) > 45);
  }
}

TEST_CASE("rounding with signed scales lowers the error of the outputs on other inputs") {
  manual_seed(4);
  const Tensor mixing = noise({96, 96}) * pow(0.95, arange(96, test_device()));
  const auto inputs = [&] { return linear(noise({1024, 96}), mixing); };
  const auto layer = linear_layer(noise({24, 96}));
  const Tensor x = inputs(), other = inputs();
  for (const Scheme& scheme : kFourBits) {
    const auto gained = [&](const Repairs& repairs) {
      return decibels((*layer)(other),
                      (*calibrated(layer, x, recipe_for(Precision::weight_only(scheme), repairs)))(other));
    };
    CHECK(gained({true}) > gained({}) + 5);
  }
}

TEST_CASE("training holds these formats' codes, and learns their scales") {
  const TemporaryFolder folder;
  const Tensor weight = noise({8, 64}), x = noise({64, 64});
  const auto teacher = linear_layer(weight * 1.25);
  for (const Scheme& scheme : kFourBits) {
    const auto model = calibrated(linear_layer(weight), x, {Precision::weight_only(scheme)});
    const double before = decibels((*teacher)(x), (*model)(x));
    model->learn_steps();
    const Tensor codes = model->state().at("fc/codes");
    Adam optimizer(model->parameters(), 1e-3F);
    fit(*model, one_batch(x), distillation_loss(teacher, {DistillationOptions::Match::values}), optimizer, {40});
    const Tensor learned = (*model)(x);
    CHECK(decibels((*teacher)(x), learned) > before + 6);

    QuantizedModel resumed(linear_layer(weight));
    resumed.load_state(model->state());
    CHECK(equal(resumed(x), learned));
    resumed.convert();
    CHECK(equal(resumed.state().at("fc/codes"), codes));
    resumed.save(folder / "model.safetensors");
    model->load(folder / "model.safetensors");
    CHECK(equal((*model)(x), learned));
  }
}

TEST_CASE("the search chooses among these formats") {
  SearchOptions options;
  options.candidates = {{Scheme::nested_groups(3)}, {Scheme::nested_groups(4)}, {Scheme::uneven_groups(6)}};
  options.recipe.repairs.following = true;
  const auto model = small_cnn();
  const Dataset data(images(64), Tensor(), 16);
  QuantizedModel middle(model, {options.candidates[1]});
  middle.calibrate(data);
  const Recipe found =
      search_recipe(*model, data, Metric::divergence(), Budget().max_bytes(middle.weight_bytes() + 50), options);
  QuantizedModel chosen(model, found);
  chosen.calibrate(data);
  CHECK(chosen.weight_bytes() <= middle.weight_bytes() + 50);
  CHECK(std::count(options.candidates.begin(), options.candidates.end(), found.precision_of("fc1")) == 1);
}

TEST_CASE("the search tries nested groups and offsets unasked, unless it is for another runtime") {
  manual_seed(7);
  const auto model = linear_layer(flatten(noise({16, 8, 32}) + noise({16, 8, 1}) * 3, 1));
  const Dataset data(noise({96, 256}), Tensor(), 32);
  SearchOptions options;
  options.recipe.repairs = {};
  const auto found_within = [&](double bits) {
    const Budget budget = Budget().max_bytes(static_cast<std::size_t>(16 * 256 * bits / 8));
    return search_recipe(*model, data, Metric::divergence(), budget, options).precision_of("fc").weights;
  };
  CHECK(found_within(2.7) == Scheme::offset_groups(2));
  CHECK(found_within(4.4) == Scheme::nested_groups(4));
  options.recipe.target = Target::openvino;
  CHECK(found_within(4.4) == Scheme::per_channel_symmetric(4));
}

}  // namespace
}  // namespace torshq::testing
