// The compile command.
#include <algorithm>

#include "commands.hpp"
#include "data.hpp"
#include "interrupts.hpp"

namespace cli {
namespace {

using namespace torshq;

std::size_t state_position(const std::vector<std::string>& names, const std::string& name, const std::string& kind) {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end())
    throw Error("--state: the model has no " + kind + " \"" + name + "\"; it has " + joined(names));
  return static_cast<std::size_t>(found - names.begin());
}

// Their values count only for state, which otherwise starts as zeros.
Tensors example_inputs(const Arguments& arguments, GraphModel& model) {
  DataOptions whole;
  whole.only_to_run = true;
  if (arguments.has("--inputs")) return read_data(arguments.texts("--inputs"), model, whole)[0].inputs;
  Tensors inputs = made_up_inputs(model, arguments.sizes("--axes"));
  for (Tensor& input : inputs) input = zeros_like(input);
  return inputs;
}

void compile(const Arguments& arguments) {
  const std::string path = *arguments.text("--output");
  if (extension_of(path) != ".c") arguments.refuse("--output", "a name that ends in .c");
  arguments.sizes("--axes");
  if (arguments.has("--axes") && arguments.has("--inputs"))
    throw Misuse("--inputs has its own sizes, so leave out --axes");
  const auto state = data_options(arguments).state;
  const std::string header = path.substr(0, path.size() - 1) + 'h';
  for (const std::string& file : {path, header}) check_destination(file, {arguments.operand(0)});

  ProgressLog progress(arguments);
  const std::shared_ptr<GraphModel> model = open_model(arguments, progress);
  const std::vector<std::string> names = model->input_names();
  std::vector<StateLink> links = state.empty() ? declared_state(*model) : std::vector<StateLink>();
  for (const auto& [output, input] : state)
    links.push_back({state_position(model->output_names(), output, "output"), state_position(names, input, "input")});
  const Tensors inputs = example_inputs(arguments, *model);
  progress.report("writing " + path);
  CFootprint needs;
  write_uninterrupted([&] { needs = save_c(path, *model, inputs, {links}); });

  Table rows = {{"wrote", path + " and " + header}};
  for (std::size_t input = 0; input < names.size(); ++input) {
    const bool is_state = std::any_of(links.begin(), links.end(), [&](StateLink link) { return link.input == input; });
    rows.push_back({is_state ? "state" : "input",
                    names[input] + ": " + dtype_name(inputs[input].dtype()) + ' ' + inputs[input].shape().str()});
  }
  rows.push_back({"flash", byte_size(needs.weight_bytes) + " of weights, and the code"});
  rows.push_back({"RAM", byte_size(needs.workspace_bytes) + " of workspace, your buffers, and about 2 KB of stack"});
  print_result(arguments, aligned(rows),
               Json::object({{"path", Json::string(path)},
                             {"header", Json::string(header)},
                             {"weight_bytes", Json::integer(needs.weight_bytes)},
                             {"workspace_bytes", Json::integer(needs.workspace_bytes)}}));
}

}  // namespace

Command compile_command() {
  return {"compile",
          {"MODEL"},
          "Write a model as C99, with no heap and no library",
          "It writes NET.c and NET.h, at fixed shapes. The functions and macros are named after the file.",
          {{"--output", "NET.c", "the file to write", true, "-o"},
           {"--axes", "NAME=N,...", "sizes of dynamic axes; default: 1 for a first axis, else 128"},
           {"--inputs", "INPUTS", "take the shapes, and the state's first values, from the tensors in this file"},
           {"--state", "OUTPUT=INPUT,...", "keep this output as the next call's input; default: as the model declares",
            false, nullptr, true}},
          compile};
}

}  // namespace cli
