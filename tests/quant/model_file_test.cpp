#include "io/file.hpp"
#include "io/tensor_file.hpp"
#include "plan/memory.hpp"
#include "quant/models.hpp"
#include "runtime/graph_model.hpp"
#include "support/mutate.hpp"
#include "support/temporary_folder.hpp"
#include "train/fit.hpp"

namespace torshq::testing {
namespace {

struct SavedModel {
  explicit SavedModel(const QuantizedModel& model) { model.save(path); }

  std::size_t tensor_bytes() const {
    std::size_t bytes = 0;
    for (const auto& entry : load_tensors(path))
      bytes += static_cast<std::size_t>(entry.second.numel()) * dtype_size(entry.second.dtype());
    return bytes;
  }
  void rewrite(const std::function<void(detail::TensorFile&)>& change) const {
    detail::TensorFile file = detail::load_tensor_file(path);
    change(file);
    detail::save_sealed(path, file);
  }

  TemporaryFolder folder;
  std::string path = folder / "model.safetensors";
};

std::unique_ptr<QuantizedModel> empty_cnn(Device device = test_device()) {
  const ShapesOnlyScope shapes_only;
  return std::make_unique<QuantizedModel>(std::make_shared<SmallCnn>(device));
}

Recipe mixed_recipe() {
  Recipe recipe{{Scheme::per_channel_affine(3)}};
  recipe.layers = {{"conv1", {}},
                   {"fc1", {Scheme::per_group(4, 32), Scheme::per_tensor_symmetric(), true}},
                   {"fc2", {Scheme::binary()}}};
  recipe.layer_repairs = {{"conv2", {true, true, true}}};
  return recipe;
}

TEST_CASE("every scheme survives a file, whose tensors are weight_bytes()") {
  const auto model = small_cnn();
  const Tensor x = images(5);
  for (const Scheme& scheme : every_weight_scheme()) {
    INFO(scheme.name());
    const auto quantized = calibrated(model, x, recipe_for({scheme}, {false, scheme.bits() == 3, scheme.bits() == 5}));
    const std::size_t bytes = quantized->weight_bytes();
    const Tensor expected = (*quantized)(x);
    quantized->convert();
    const SavedModel saved(*quantized);
    CHECK(saved.tensor_bytes() == bytes);
    const auto loaded = empty_cnn();
    loaded->load(saved.path);
    CHECK(equal((*loaded)(x), expected));
    CHECK(loaded->recipe() == quantized->recipe());
    CHECK(loaded->summary() == quantized->summary());
  }
}

TEST_CASE("codes are packed from the low bits up, with no padding") {
  const auto packed = [](const Floats& weights, const Scheme& scheme) {
    const auto quantized = calibrated(linear_layer(on_device(weights, {1, 3})), noise({1, 3}), {{scheme}});
    quantized->freeze_ranges();
    quantized->parameters()[0].assign(on_device({-8, 7, -1}, {1, 3}));
    quantized->convert();
    return load_tensors(SavedModel(*quantized).path).at("fc/codes").to_vector<int>();
  };
  CHECK(packed({7, 0, 0}, Scheme::per_channel_symmetric(4)) == std::vector<int>{0x78, 0x0F});
  CHECK(packed({3, 0, 0}, Scheme::per_channel_symmetric(3)) == std::vector<int>{0b11'011'100, 0b1});
  CHECK(packed({1, 1, 1}, Scheme::binary()) == std::vector<int>{0b010});
}

TEST_CASE("ranges, learned scales and frozen flags survive, and training goes on") {
  const Tensor x = images(8);
  const Dataset data(x, noise({8, 5}), 4);
  const auto train = [&](QuantizedModel& model) {
    Adam optimizer(model.parameters());
    fit(model, data, Loss::mse(), optimizer);
  };
  const auto quantized = calibrated(small_cnn(), x, mixed_recipe());
  quantized->learn_steps();
  train(*quantized);
  quantized->freeze_ranges();
  quantized->freeze_batch_norm();
  const SavedModel saved(*quantized);

  const auto elsewhere = empty_cnn(mock_device());
  elsewhere->load(saved.path);
  CHECK((*elsewhere)(x.to(mock_device())).to_vector() == (*quantized)(x).to_vector());
  const auto loaded = empty_cnn();
  const std::string bytes = detail::read_file(saved.path);
  loaded->load(bytes.data(), bytes.size());
  CHECK_FALSE(loaded->is_training());
  CHECK(loaded->ranges_frozen());
  CHECK(loaded->batch_norm_frozen());
  for (QuantizedModel* model : {quantized.get(), loaded.get()}) {
    model->freeze_ranges(false);
    train(*model);
  }
  CHECK(equal((*loaded)(x), (*quantized)(x)));
}

TEST_CASE("tied codes are saved once") {
  const Tensor ids = index_tensor({3, 10}, {2}, test_device());
  const auto quantized = calibrated(std::make_shared<TiedModel>(), ids);
  quantized->convert();
  const SavedModel saved(*quantized);
  CHECK(saved.tensor_bytes() == 66 + 11 * 4 + 5);
  QuantizedModel loaded(std::make_shared<TiedModel>());
  loaded.load(saved.path);
  CHECK(equal(loaded(ids), (*quantized)(ids)));
}

TEST_CASE("an embedding reads its tied head's repaired codes, which are saved once") {
  manual_seed(3);
  const Tensor ids = arange(11, test_device());
  const Tensor outliers = on_device({1, 60, 1, 1, 1, 1});
  const Tensor table = noise({11, 6});
  const auto tied = [&] {
    return formula({{"table", table}}, [&](const Tensor& x, const Tensors& p) {
      const Tensor rows = embedding(x, p[0]);
      return concat({rows, linear(rows * outliers, p[0]), matmul(rows, transpose(p[0], 0, 1))}, 1);
    });
  };
  const Tensor exact = (*tied())(ids);
  for (const Repairs& repairs : {Repairs{true}, Repairs{false, false, true}, Repairs::all()}) {
    INFO(repairs.name());
    Recipe recipe;
    recipe.layer_repairs[":table#2"] = repairs;
    const auto quantized = calibrated(tied(), ids, recipe);
    quantized->learn_steps();
    quantized->calibrate(one_batch(ids));
    const Tensor expected = (*quantized)(ids);
    CHECK(decibels(narrow(exact, 1, 0, 6), narrow(expected, 1, 0, 6)) > 20);
    CHECK(decibels(narrow(exact, 1, 17, 11), narrow(expected, 1, 17, 11)) > 20);
    quantized->train();
    CHECK(decibels(expected, (*quantized)(ids)) > 100);

    for (const bool converted : {false, true}) {
      if (converted) quantized->convert();
      const SavedModel saved(*quantized);
      QuantizedModel loaded(tied());
      loaded.load(saved.path);
      CHECK(equal(loaded(ids), expected));
      if (!converted) continue;
      CHECK(saved.tensor_bytes() == loaded.weight_bytes());
      CHECK(load_tensors(saved.path).count(":table#2/codes") == 0);
      CHECK(load_tensors(saved.path).count(":table#3/codes") == 1);  // it asked for no repairs
    }
  }
}

TEST_CASE("smoothing a tied head whose loud input meets a constant column leaves the embedding its bits") {
  manual_seed(4);
  const Tensor ids = arange(40, test_device());
  const Tensor loud = on_device({0, 1, 0, 0, 0, 0});
  const auto model = formula({{"table", noise({40, 6}) * (1 - loud) + loud}}, [&](const Tensor& x, const Tensors& p) {
    const Tensor rows = embedding(x, p[0]);
    return concat({rows, linear(rows + loud * 400, p[0]) - 401}, 1);
  });
  const Tensors exact = split_with_sizes((*model)(ids), {6, 40}, 1);
  const Tensors rounded =
      split_with_sizes((*calibrated(model, ids, recipe_for({}, {false, false, true})))(ids), {6, 40}, 1);
  CHECK(decibels(exact[0], rounded[0]) > 38);
  CHECK(decibels(exact[1], rounded[1]) > 30);
}

TEST_CASE("a load never holds float weights") {
  const auto wide = [] { return linear_layer(zeros({1100, 1000}, test_device())); };
  const Tensor x = noise({1, 1000});
  const auto quantized = calibrated(linear_layer(noise({1100, 1000})), x);
  quantized->convert();
  const SavedModel saved(*quantized);
  reset_peak_memory(test_device());
  const std::size_t before = memory_stats(test_device()).bytes_in_use;
  std::unique_ptr<QuantizedModel> loaded;
  {
    const ShapesOnlyScope shapes_only;
    loaded = std::make_unique<QuantizedModel>(wide());
    loaded->load(saved.path);
  }
  CHECK(equal((*loaded)(x), (*quantized)(x)));
  CHECK(memory_stats(test_device()).bytes_peak - before < 2'400'000);
}

TEST_CASE("a file that does not fit is refused by its cause, and changes nothing") {
  const Tensor x = images(3);
  const auto source = calibrated(small_cnn(2), x, mixed_recipe());
  source->convert();
  const auto target = calibrated(small_cnn(), x);
  const Tensor expected = (*target)(x);
  const auto load_changed = [&](const std::function<void(detail::TensorFile&)>& change) {
    const SavedModel saved(*source);
    saved.rewrite(change);
    target->load(saved.path);
  };
  const auto in_manifest = [](const std::string& from, const std::string& to) {
    return [=](detail::TensorFile& file) {
      std::string& manifest = file.metadata.at("torshq.quantized");
      manifest.replace(manifest.find(from), from.size(), to);
    };
  };
  CHECK_FAILS_WITH(load_changed(in_manifest("\"format_version\":2", "\"format_version\":3")),
                   "format version 3, from a newer torshq");
  CHECK_FAILS_WITH(load_changed(in_manifest("fc1.weight", "fc9.weight")), "another model");
  CHECK_FAILS_WITH(load_changed(in_manifest("\"offset\":0", "\"offset\":1")), "does not fit the parameter");
  CHECK_FAILS_WITH(load_changed([](auto& file) { file.metadata.clear(); }), "not a quantized model");
  CHECK_FAILS_WITH(load_changed([](auto& file) { file.tensors.erase("fc1/codes"); }), "missing: 'fc1/codes'");
  CHECK_FAILS_WITH(load_changed([](auto& file) { file.tensors["fc2.bias"] = zeros({4}); }), "fc2.bias");
  CHECK_FAILS_WITH(load_changed([](auto& file) { file.tensors["fc2/input_scale"] = zeros({}); }),
                   "'fc2/input_scale' holds 0");
  CHECK_FAILS_WITH(target->load("no such model"), "no such model");
  CHECK_FALSE(target->is_converted());
  CHECK(equal((*target)(x), expected));
}

// These files never change: every later version must load them.
TEST_CASE("files of every format version give the bits that they always gave") {
  const Floats expected = {-0x1.85b23p-7F, -0x1.b9e3ecp-4F, 0x1.6682aep-5F, -0x1.0eaaap-3F, 0x1.a57d62p-6F};
  const Tensor x = (reshape(fmod(arange(144) * 7, 17) - 8, {1, 3, 8, 6}) / 4).to(test_device());
  const std::string folder = TORSHQ_TESTS_DIR "/quant/data/";
  for (const std::string name : {"version1-trainable", "version1-converted", "version2"}) {
    const auto loaded = empty_cnn();
    loaded->load(folder + name + ".safetensors");
    CHECK(loaded->is_converted() == (name != "version1-trainable"));
    CHECK(loaded->recipe() == mixed_recipe());
    CHECK((*loaded)(x).to_vector() == expected);
  }
  const auto alone = load_model(folder + "version2.safetensors");
  alone->to(test_device());
  CHECK((*alone)(x).to_vector() == expected);
}

TEST_CASE("a damaged file loads and runs, or is refused") {
  const Tensor x = images(1);
  for (const std::string stage : {"trainable", "converted"}) {
    const std::string whole = detail::read_file(TORSHQ_TESTS_DIR "/quant/data/version1-" + stage + ".safetensors");
    int refused = 0;
    for (std::uint64_t seed = 0; seed < 200; ++seed) {
      const std::size_t header = whole.rfind("]}}") + 3;
      std::string bytes = mutated(whole.substr(0, seed % 2 == 0 ? header : whole.size()), seed);
      if (bytes.size() < whole.size()) bytes += whole.substr(bytes.size());
      const auto loaded = empty_cnn();
      try {
        loaded->load(bytes.data(), bytes.size());
        CHECK((*loaded)(x).shape() == Shape{1, 5});
      } catch (const Error&) {
        ++refused;
      }
    }
    CHECK(refused > 50);
    CHECK(refused < 200);
  }
}

TEST_CASE("new float weights do not inherit the old ones' repairs") {
  const Tensor x = images(30);
  const Recipe recipe = recipe_for({Scheme::per_channel_symmetric(4)}, Repairs::all());
  const auto quantized = calibrated(small_cnn(), x, recipe);
  quantized->learn_steps();
  quantized->load_state(small_cnn(3)->state());
  CHECK_FAILS_WITH((*quantized)(x), "Call calibrate()");
  CHECK(quantized->parameters().size() == small_cnn()->parameters().size());
  quantized->calibrate(one_batch(x));
  CHECK(equal((*quantized)(x), (*calibrated(small_cnn(3), x, recipe))(x)));
}

TEST_CASE("a state holds the quantization, and a float state loads too") {
  const Tensor x = images(3);
  const auto source = calibrated(small_cnn(2), x, mixed_recipe());
  const auto target = calibrated(small_cnn(), x);
  target->load_state(source->state());
  CHECK(equal((*target)(x), (*source)(x)));
  target->load_state(small_cnn(3)->state());
  CHECK(equal(target->get_parameter("fc1.weight"), small_cnn(3)->get_parameter("fc1.weight")));
}

}  // namespace
}  // namespace torshq::testing
