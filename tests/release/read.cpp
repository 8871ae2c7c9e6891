// Loads the release's files into models with other weights, goes on training, and prints what it finds.
// files/expected.txt is what it printed when linked with the release.
#include <cstdio>

#include "models.hpp"

namespace release {
namespace {

void print_outputs(const std::string& label, Module& model, const Dataset& data) {
  model.eval();
  std::printf("%s:", label.c_str());
  for (const float value : model(data[0].inputs[0]).to_vector()) std::printf(" %a", static_cast<double>(value));
  std::printf("\n");
}

void print_recipe(const std::string& label, const Recipe& recipe) {
  std::printf("%s: %s; %s; %s, %s, %g\n", label.c_str(), recipe.others.name().c_str(), recipe.repairs.name().c_str(),
              std::string(range_name(recipe.weight_range)).c_str(),
              std::string(range_name(recipe.activation_range)).c_str(), static_cast<double>(recipe.percentile));
  for (const auto& [layer, precision] : recipe.layers)
    std::printf("  %s: %s\n", layer.c_str(), precision.name().c_str());
  for (const auto& [layer, repairs] : recipe.layer_repairs)
    std::printf("  %s: %s\n", layer.c_str(), repairs.name().c_str());
}

void read_model(const Case& each, const std::string& folder, const std::string& stage) {
  const std::string label = each.name + "-" + stage;
  QuantizedModel model(each.model);
  model.load(folder + "/" + label + ".safetensors");
  print_recipe(label, model.recipe());
  for (const QuantizedLayerInfo& layer : model.layers()) {
    std::printf("  layer %s %s: %s; %s\n", layer.name.c_str(), layer.weight_shape.str().c_str(),
                layer.precision.name().c_str(), layer.repairs.name().c_str());
  }
  print_outputs(label, model, each.data);
  if (model.is_converted()) return;

  std::printf("  frozen: ranges %d, batch norm %d\n", model.ranges_frozen(), model.batch_norm_frozen());
  SGD optimizer(model.parameters(), 0.01F);
  fit(model, each.data, Loss::mse(), optimizer);
  print_outputs(label + ", trained on", model, each.data);
  model.convert();
  print_outputs(label + ", then converted", model, each.data);
}

void resume(const Case& each, const std::string& folder) {
  Adam optimizer(each.model->parameters(), 0.01F);
  FitOptions options{3};
  options.resume_from = folder + "/cnn-checkpoint.safetensors";
  for (const EpochReport& epoch : fit(*each.model, each.data, Loss::mse(), optimizer, options).epochs) {
    std::printf("checkpoint's loss: %a\n", epoch.loss);
  }
  print_outputs("checkpoint, resumed", *each.model, each.data);
}

void read(const std::string& folder) {
  set_cpu_isa("portable");  // float layers differ in their last bits from one instruction set to another
  manual_seed(2);
  for (const Case& each : cases(folder)) {
    print_recipe(each.name + "-recipe", Recipe::load(folder + "/" + each.name + "-recipe.json"));
    read_model(each, folder, "converted");
    read_model(each, folder, "trainable");
    if (each.name == "cnn") resume(each, folder);
  }
}

}  // namespace
}  // namespace release

int main(int argc, char** argv) try {
  if (argc != 2) throw torshq::Error("usage: read FOLDER");
  release::read(argv[1]);
} catch (const std::exception& error) {
  std::fprintf(stderr, "read: %s\n", error.what());
  return 1;
}
