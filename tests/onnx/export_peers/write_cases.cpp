// write_cases FOLDER: exports every op case and some models, each with our outputs at another size than the example's.
#include <cstdio>

#include "autograd/op_cases.hpp"
#include "onnx/export_models.hpp"

namespace {

using namespace torshq;

void write_expected(const std::string& stem, Module& model, const Tensors& inputs) {
  const ModuleModeScope evaluating(model, false);
  TensorMap tensors;
  const Tensors outputs = model.call(inputs);
  for (std::size_t index = 0; index < inputs.size(); ++index) tensors["input" + std::to_string(index)] = inputs[index];
  for (std::size_t index = 0; index < outputs.size(); ++index)
    tensors["output" + std::to_string(index)] = outputs[index];
  save_tensors(stem + ".npz", tensors);
}

// Prints the file's number, the case's name and any refusal, on one line.
void write_op_case(const std::string& folder, std::size_t number, const op_cases::Case& item) {
  export_models::Function model([&](const Tensors& inputs, const Tensors&) { return Tensors{item.call(inputs)}; });
  const std::string stem = folder + "/" + std::to_string(number);
  std::string refusal;
  try {
    save_onnx(stem + ".onnx", model, random_inputs(item, 3), with_dynamic_batch(item));
    write_expected(stem, model, random_inputs(item, 4));
  } catch (const Error& error) {
    for (const char letter : std::string(error.what())) refusal += letter == '\n' ? ' ' : letter;
  }
  std::printf("op\t%zu\t%s\t%s\n", number, item.name.c_str(), refusal.c_str());
}

void write_model(const std::string& folder, const char* kind, const std::string& name, Module& model,
                 const export_models::Subject& subject) {
  save_onnx(folder + "/" + name + ".onnx", model, {subject.example}, options_for(subject));
  write_expected(folder + "/" + name, model, {subject.other});
  std::printf("%s\t%s\t%s\t\n", kind, name.c_str(), name.c_str());
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  op_cases::Table table;
  add_pointwise_cases(table);
  add_arrangement_cases(table);
  add_layer_cases(table);
  for (std::size_t number = 0; number < table.cases.size(); ++number)
    write_op_case(argv[1], number, table.cases[number]);
  for (const export_models::Subject& subject : export_models::subjects()) {
    write_model(argv[1], "float", subject.name, *subject.model, subject);
    for (const auto& [name, recipe] : export_models::recipes()) {
      const auto quantized = export_models::calibrated(subject.model, recipe, subject.other);
      quantized->convert();
      write_model(argv[1], "quantized", subject.name + "-" + name, *quantized, subject);
    }
  }
  std::vector<export_models::Subject> subjects = export_models::subjects();
  subjects.push_back({"residual",
                      std::make_shared<export_models::Residual>(),
                      {{0, "batch"}},
                      randn({2, 3, 8, 8}),
                      randn({6, 3, 8, 8})});
  for (const export_models::Subject& subject : subjects) {
    for (const auto& [name, recipe] : export_models::recipes_with_targets()) {
      if (recipe.target != Target::onnxruntime) continue;
      const auto quantized = export_models::calibrated(subject.model, recipe, subject.other);
      write_model(argv[1], "targeted", subject.name + "-" + name, *quantized, subject);
    }
  }
}
