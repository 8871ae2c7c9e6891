// Checks that a real model has the same bits everywhere, or times it. See docs/figures.md.
//
//     same_bits check MODEL INPUTS.npz [--dynamic] [--attention] [--save FILE]
//     same_bits time MODEL INPUTS.npz [--dynamic] [--attention]
//
// An ONNX file is first quantized to 8 bits on the inputs, and any other is loaded as it is. The inputs have the names
// of the model's, with samples along their first axis. For the cost, build this against two versions of the header.
#include <algorithm>
#include <cstdio>
#include <cstring>
#include <ctime>
#include <string>
#include <vector>

#include "torshq.hpp"

namespace {

using namespace torshq;

std::vector<std::uint32_t> bits_of(const Tensor& output) {
  const std::vector<float> values = output.to_vector();
  std::vector<std::uint32_t> bits(values.size());
  std::memcpy(bits.data(), values.data(), values.size() * sizeof(float));
  return bits;
}

Tensor sample_by_sample(Module& model, const Tensors& inputs) {
  Tensors outputs;
  for (std::int64_t sample = 0; sample < inputs[0].size(0); ++sample) {
    Tensors one;
    for (const Tensor& input : inputs) one.push_back(narrow(input, 0, sample, 1).to(model.device()));
    outputs.push_back(model(one));
  }
  return concat(outputs, 0);
}

// For a model of tokens [batch, time] whose output has no axis of time.
Tensor with_more_padding(Module& model, const Tensors& inputs) {
  Tensors padded;
  for (const Tensor& input : inputs) padded.push_back(pad(input, {0, 23}).to(model.device()));
  return model(padded);
}

// Prints a hash to compare with other machines', and returns whether all the ways of running agree on this one.
bool check(Module& model, const Tensors& inputs, bool has_mask) {
  const std::vector<std::uint32_t> wanted = bits_of(model(inputs));
  std::uint64_t hash = 0xCBF29CE484222325;
  for (const std::uint32_t bits : wanted) hash = (hash ^ bits) * 0x100000001B3;
  std::printf("hash %016llx of %zu values; those that differ:", static_cast<unsigned long long>(hash), wanted.size());
  bool agree = true;
  const auto compare = [&](const std::string& way, const Tensor& output) {
    const std::vector<std::uint32_t> found = bits_of(output);
    std::size_t differing = 0;
    for (std::size_t at = 0; at < wanted.size(); ++at) differing += found.at(at) != wanted[at] ? 1U : 0U;
    std::printf(" %s %zu,", way.c_str(), differing);
    agree = agree && differing == 0;
  };
  const auto compare_batches = [&](const std::string& where) {
    compare(where + "one by one", sample_by_sample(model, inputs));
    if (has_mask) compare(where + "padded", with_more_padding(model, inputs));
  };
  compare_batches("");
  set_num_threads(num_threads() == 3 ? 1 : 3);
  for (const std::string& isa : available_cpu_isas()) {
    set_cpu_isa(isa);
    compare(isa, model(inputs));
  }
  if (const Device device = Device::cuda_if_available(); !device.is_cpu()) {
    model.to(device);
    compare("cuda", model(Batch{inputs, {}}.to(device).inputs));
    compare_batches("cuda ");
  }
  std::puts(agree ? " so all agree" : " so they disagree");
  return agree;
}

// The processor's time, which other programs disturb least.
double least_milliseconds(Module& model, const Tensors& inputs) {
  set_num_threads(1);
  std::vector<double> times;
  for (const std::clock_t first = std::clock(); times.size() < 3 || std::clock() - first < 2 * CLOCKS_PER_SEC;) {
    const std::clock_t start = std::clock();
    model(inputs);
    times.push_back(1000 * static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC);
  }
  return *std::min_element(times.begin(), times.end());
}

}  // namespace

int main(int count, char** arguments) try {
  const std::vector<std::string> words(arguments + 1, arguments + count);
  if (words.size() < 3 || (words[0] != "check" && words[0] != "time"))
    throw Error("usage: same_bits check|time MODEL INPUTS.npz [--dynamic] [--attention] [--save FILE]");
  Recipe recipe;
  std::string saved;
  for (std::size_t at = 3; at < words.size(); ++at) {
    if (words[at] == "--dynamic") {
      recipe.others.dynamic = true;
    } else if (words[at] == "--attention") {
      recipe.attention["*"] = {};
    } else if (words[at] == "--save" && at + 1 < words.size()) {
      saved = words[++at];
    } else {
      throw Error("there is no option '" + words[at] + "', or it lacks its value");
    }
  }
  const bool is_float = words[1].size() > 5 && words[1].substr(words[1].size() - 5) == ".onnx";
  const std::shared_ptr<GraphModel> loaded = is_float ? load_onnx(words[1]) : load_model(words[1]);
  const TensorMap named = load_tensors(words[2]);
  Tensors inputs;
  for (const std::string& name : loaded->input_names()) {
    if (named.count(name) == 0) throw Error(words[2] + " has no tensor '" + name + "'");
    inputs.push_back(named.at(name));
  }
  std::shared_ptr<Module> model = loaded;
  if (is_float) {
    const auto quantized = std::make_shared<QuantizedModel>(loaded, recipe);
    quantized->calibrate(Dataset(inputs, Tensor(), 8));
    quantized->convert();
    model = quantized;
  }
  if (!saved.empty()) save_model(saved, *model, {});
  if (words[0] == "check")
    return check(*model, inputs, named.count("attention_mask") != 0 && (*model)(inputs).rank() == 2) ? 0 : 1;
  std::printf("%.2f ms\n", least_milliseconds(*model, inputs));
  return 0;
} catch (const Error& error) {
  std::fprintf(stderr, "same_bits: %s\n", error.what());
  return 2;
}
