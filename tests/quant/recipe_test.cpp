#include <algorithm>

#include "quant/models.hpp"
#include "support/temporary_folder.hpp"

namespace torshq::testing {
namespace {

TEST_CASE("every scheme has a name that reads back") {
  for (const Scheme& scheme : every_weight_scheme()) CHECK(Scheme::parse(scheme.name()) == scheme);
  CHECK(Scheme::per_channel_symmetric(1) == Scheme::binary());
  CHECK(Scheme::parse("per_group(4,32)") == Scheme::per_group(4, 32));
  CHECK(Scheme::parse("per_tensor_affine") == Scheme::per_tensor_affine(8));
  for (const char* name :
       {"", "int4", "per_group(4)", "per_group(", "per_tensor_affine(8", "per_tensor_affine(8)x", "per_group(4, "}) {
    CHECK_FAILS_WITH(Scheme::parse(name), "is not a scheme");
  }
  CHECK_FAILS_WITH(Scheme::per_channel_affine(9), "from 1 to 8, not 9");
  CHECK_FAILS_WITH(Scheme::per_tensor_affine(17), "from 1 to 16, not 17");
  CHECK_FAILS_WITH(Scheme::per_group(4, 0), "group size");
}

TEST_CASE("a recipe goes through JSON and back") {
  Recipe recipe{{Scheme::per_group(3, 16), Scheme::per_tensor_symmetric(6), true, false}};
  recipe.layers = {{"a\"b", Precision::float32()}, {"lstm:weight_hh", Precision::weight_only(Scheme::ternary())}};
  recipe.weight_range = Range::entropy;
  recipe.activation_range = Range::percentile;
  recipe.percentile = 99.9F;
  recipe.repairs = Repairs::all();
  recipe.layer_repairs["fc"].refit = true;
  const TemporaryFolder folder;
  recipe.save(folder / "recipe.json");
  CHECK(Recipe::load(folder / "recipe.json") == recipe);
  CHECK(Recipe::from_json("{}") == Recipe());
  CHECK(Recipe::from_json(R"({"layers": {"fc": "float32"}})").precision_of("fc").is_float());
}

TEST_CASE("a recipe's mistakes are named") {
  CHECK_FAILS_WITH(Recipe::from_json(R"({"layer": {}})"), "its members are others, layers");
  CHECK_FAILS_WITH(Recipe::from_json(R"({"layers": {"fc": {"weights": "int4"}}})"), "fc");
  CHECK_FAILS_WITH(Recipe::from_json(R"({"repairs": ["gptq"]})"), "rounding, refit");
  CHECK_FAILS_WITH(Recipe::from_json(R"({"weight_range": "kl"})"), "entropy");
  CHECK_FAILS_WITH(QuantizedModel(small_cnn(), {{Scheme::binary(), Scheme::per_channel_affine()}}),
                   "activations cannot be");
}

TEST_CASE("a recipe that names no real layer lists the layers") {
  Recipe recipe;
  recipe.layers["fc3"] = Precision::float32();
  CHECK_FAILS_WITH(calibrated(small_cnn(), images(2), recipe),
                   R"(no layer "fc3"; its layers are "conv1", "conv2", "fc1", "fc2")");
  CHECK_FAILS_WITH(QuantizedModel(small_cnn(), recipe)(images(2)), "no layer \"fc3\"");
  recipe = {};
  recipe.layer_repairs["norm"] = {};
  CHECK_FAILS_WITH(calibrated(small_cnn(), images(2), recipe), "no layer \"norm\"");
}

TEST_CASE("layers are named by module, parameter and slice") {
  CHECK(layer_names(*small_cnn(), {images(1)}) == Names{"conv1", "conv2", "fc1", "fc2"});
  TiedModel tied;
  CHECK(layer_names(tied, {index_tensor({1}, {1}, test_device())}) == Names{"table", "head"});

  nn::Sequential outer;
  outer.adopt("attn",
              formula({{"in_proj", noise({12, 4})}, {"weight", noise({4, 4})}}, [](const Tensor& x, const Tensors& p) {
                const Tensors parts = chunk(p[0], 3);
                const Tensor twice = linear(linear(x, p[1]), p[1]);
                return linear(twice, parts[0]) * linear(x, parts[2]) + matmul(x, p[1]) + linear(x, p[1] * 2);
              }));
  Names names = layer_names(outer, {noise({2, 4})});
  std::sort(names.begin(), names.end());
  CHECK(names == Names{"attn", "attn#2", "attn:in_proj[0:4]", "attn:in_proj[8:12]"});
}

}  // namespace
}  // namespace torshq::testing
