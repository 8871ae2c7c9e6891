// The compile command.
#include <algorithm>
#include <charconv>

#include "commands.hpp"
#include "data.hpp"
#include "interrupts.hpp"

namespace cli {
namespace {

using namespace torshq;

std::size_t port_position(const std::string& option, const std::vector<std::string>& names, const std::string& name,
                          const std::string& kind) {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end())
    throw Error(option + ": the model has no " + kind + " \"" + name + "\"; it has " + joined(names));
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

std::map<std::string, std::int64_t> fixed_values(const Arguments& arguments) {
  std::map<std::string, std::int64_t> values;
  for (const auto& [name, digits] : pairs_of(arguments, "--fix")) {
    std::int64_t value = 0;
    const char* const end = digits.data() + digits.size();
    const std::from_chars_result read = std::from_chars(digits.data(), end, value);
    if (name.empty() || read.ec != std::errc() || read.ptr != end || !values.emplace(name, value).second)
      arguments.refuse("--fix", "an input and a whole number, as sr=16000");
  }
  return values;
}

bool is_one_integer(const Tensor& input) { return input.numel() == 1 && !is_floating(input.dtype()); }

Tensor holding(const Tensor& input, const std::string& name, std::int64_t value) {
  if (!is_one_integer(input))
    throw Error("--fix: \"" + name + "\" is " + dtype_name(input.dtype()) + ' ' + input.shape().str() +
                ", not one integer");
  Tensor fixed = index_tensor({value}, input.shape()).to(input.dtype());
  if (fixed.item<std::int64_t>() != value)
    throw Error("--fix: \"" + name + "\" is " + dtype_name(input.dtype()) + ", which cannot hold " +
                std::to_string(value));
  return fixed;
}

bool is_among(const std::vector<StateLink>& links, std::size_t input) {
  return std::any_of(links.begin(), links.end(), [&](StateLink link) { return link.input == input; });
}

// Empty unless the failure is a node that reads its input, and there is an input that --fix could take.
std::string advice_to_fix(const Arguments& arguments, const std::string& failure, const std::vector<std::string>& names,
                          const Tensors& inputs, const std::vector<StateLink>& links) {
  if (failure.find("follows the values of the model's inputs") == std::string::npos) return {};
  std::vector<std::string> choices;
  for (std::size_t input = 0; input < names.size(); ++input) {
    if (!is_one_integer(inputs[input]) || is_among(links, input) || fixed_values(arguments).count(names[input]) != 0)
      continue;
    choices.push_back(names[input] + '=' +
                      (arguments.has("--inputs") ? std::to_string(inputs[input].item<std::int64_t>()) : "N"));
  }
  return choices.empty()
             ? ""
             : ". If it follows a setting that never changes, compile that in with --fix " + joined(choices, ",");
}

void compile(const Arguments& arguments) {
  const std::string path = *arguments.text("--output");
  if (extension_of(path) != ".c") arguments.refuse("--output", "a name that ends in .c");
  arguments.sizes("--axes");
  if (arguments.has("--axes") && arguments.has("--inputs"))
    throw Misuse("--inputs has its own sizes, so leave out --axes");
  data_options(arguments);
  const auto fixed = fixed_values(arguments);
  const std::string header = path.substr(0, path.size() - 1) + 'h';
  for (const std::string& file : {path, header}) check_destination(file, {arguments.operand(0)});

  ProgressLog progress(arguments);
  const std::shared_ptr<GraphModel> model = open_model(arguments, progress);
  const std::vector<std::string> names = model->input_names();
  std::vector<StateLink> links;
  for (const auto& [output, input] : data_options(arguments, *model).state) {
    links.push_back({port_position("--state", model->output_names(), output, "output"),
                     port_position("--state", names, input, "input")});
  }
  Tensors inputs = example_inputs(arguments, *model);
  SaveCOptions options{links};
  for (const auto& [name, value] : fixed) {
    const std::size_t input = options.fixed_inputs.emplace_back(port_position("--fix", names, name, "input"));
    inputs[input] = holding(inputs[input], name, value);
  }
  progress.report("writing " + path);
  CFootprint needs;
  try {
    write_uninterrupted([&] { needs = save_c(path, *model, inputs, options); });
  } catch (const Error& error) {
    const std::string advice = advice_to_fix(arguments, error.what(), names, inputs, links);
    if (advice.empty()) throw;
    throw Error(error.what() + advice);
  }

  Table rows = {{"wrote", path + " and " + header}};
  for (std::size_t input = 0; input < names.size(); ++input) {
    if (const auto value = fixed.find(names[input]); value != fixed.end()) {
      rows.push_back({"fixed", value->first + " = " + std::to_string(value->second) + ", and so not among the inputs"});
      continue;
    }
    rows.push_back({is_among(links, input) ? "state" : "input",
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
           {"--fix", "INPUT=N,...", "compile this value in for an input that is one integer", false, nullptr, true},
           {"--state", "OUTPUT=INPUT,...", "keep this output as the next call's input; default: as the model declares",
            false, nullptr, true}},
          compile};
}

}  // namespace cli
