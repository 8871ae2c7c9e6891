// Wrote the models, the recipes and the checkpoint in files/, linked with the release. See remake.
#include <cstdio>

#include "models.hpp"

namespace release {
namespace {

Recipe recipe_for(const std::string& name) {
  Recipe recipe;
  if (name == "cnn") {
    recipe.layers = {{"hidden", {Scheme::per_group(4, 8)}}, {"head", {Scheme::per_channel_affine(3)}}};
    recipe.activation_range = Range::percentile;
    recipe.percentile = 99;
  } else if (name == "tied") {
    recipe.others.weights = Scheme::per_channel_symmetric(4);
    recipe.weight_range = Range::mse;
    recipe.repairs = Repairs::all();
    recipe.layer_repairs["down"].rounding = true;
  }
  return recipe;
}

void write_checkpoint(const Case& each, const std::string& path) {
  Adam optimizer(each.model->parameters(), 0.01F);
  FitOptions options{3};
  options.checkpoint_path = path;
  options.checkpoint_steps = 1;
  int steps = 0;
  options.should_stop = [&] { return steps++ == 3; };
  fit(*each.model, each.data, Loss::mse(), optimizer, options);
}

void write(const std::string& folder) {
  set_cpu_isa("portable");
  manual_seed(1);
  Cnn exported;
  exported.eval();
  save_onnx(folder + "/float.onnx", exported, {pattern({4, 2, 4, 4})}, {{}, {}, {{"input", {{0, "batch"}}}}});

  for (const Case& each : cases(folder)) {
    const std::string stem = folder + "/" + each.name;
    if (each.name == "cnn") write_checkpoint(each, stem + "-checkpoint.safetensors");
    recipe_for(each.name).save(stem + "-recipe.json");
    QuantizedModel model(each.model, recipe_for(each.name));
    model.calibrate(each.data);
    if (each.name == "cnn") model.learn_steps();
    Adam optimizer(model.parameters(), 1e-3F);
    fit(model, each.data, Loss::mse(), optimizer);
    if (each.name == "cnn") model.freeze_batch_norm();
    model.save(stem + "-trainable.safetensors");
    model.convert();
    model.save(stem + "-converted.safetensors");
  }
}

}  // namespace
}  // namespace release

int main(int argc, char** argv) try {
  if (argc != 2) throw torshq::Error("usage: write FOLDER");
  release::write(argv[1]);
} catch (const std::exception& error) {
  std::fprintf(stderr, "write: %s\n", error.what());
  return 1;
}
