// Writes the seeds of the model target into files/. Link it against the library, and run it from the repository's root.
#include <cstdio>

#include "fuzz/small_inputs.hpp"
#include "torshq.hpp"

namespace {

using namespace torshq;

class Images : public Module {
  Tensor forward(const Tensor& x) override { return fc(flatten(max_pool2d(relu(norm(conv(x))), 2), 1)); }

  Module& conv = add<nn::Conv2d>("conv", 2, 4, 3, 1, 1);
  Module& norm = add<nn::BatchNorm2d>("norm", 4);
  Module& fc = add<nn::Linear>("fc", 16, 3);
};

// Its reshapes read both dynamic extents.
class Tokens : public Module {
  Tensor forward(const Tensor& ids) override {
    const Tensor rows = reshape(words(ids), {ids.size(0) * ids.size(1), 16});
    return softmax(reshape(fc(rows), {ids.size(0), ids.size(1), 3}), -1);
  }

  Module& words = add<nn::Embedding>("words", 5, 16);
  Module& fc = add<nn::Linear>("fc", 16, 3);
};

void save(const std::string& name, const std::shared_ptr<Module>& model, const Recipe& recipe, const Tensors& inputs,
          const SaveModelOptions& options = {}) {
  QuantizedModel quantized(model, recipe);
  quantized.calibrate(std::vector<Batch>{{inputs, {}}});
  save_model("tests/fuzz/files/" + name + ".safetensors", quantized, inputs, options);
}

}  // namespace

int main() try {
  manual_seed(0);
  save("images", std::make_shared<Images>(), {{}, {{"fc", {Scheme::ternary()}}}}, {randn({3, 2, 4, 4})});

  Recipe grouped{{Scheme::per_group(4, 16)}, {{"words", {Scheme::per_channel_affine(3)}}}};
  grouped.others.dynamic = true;
  save("tokens", std::make_shared<Tokens>(), grouped, {randint(0, 5, {3, 4})},
       {{"ids"}, {}, {{"ids", {{0, "batch"}, {1, "time"}}}}, {{"batch", {1, 8}}, {"time", {1, 8}}}});

  save("lstm", std::make_shared<nn::LSTM>(3, 4), {{}, {{":weight_hh_l0", {Scheme::binary()}}}}, {randn({2, 5, 3})},
       {{"x"}, {}, {{"x", {{1, "batch"}}}}, {{"batch", {1, 8}}}});

  // An imported graph has other ops than a captured one.
  for (const std::string name : {"images", "tokens", "branches"}) {
    const auto model = load_onnx("tests/onnx/files/" + name + ".onnx");
    save("onnx-" + name, model, {}, detail::properties::small_inputs_for(*model));
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "make_seeds: %s\n", error.what());
  return 1;
}
