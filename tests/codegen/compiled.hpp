// Writes a model as C, compiles that, and loads the result.
#pragma once
#include <dlfcn.h>

#include <cmath>
#include <cstdlib>
#include <sstream>

#include "graph/saved.hpp"

namespace torshq::testing {

// TORSHQ_TEST_CC names them, with spaces between.
inline std::vector<std::string> c_compilers() {
  const std::string named = detail::environment_variable("TORSHQ_TEST_CC");
  std::istringstream words(named.empty() ? "cc" : named);
  std::vector<std::string> compilers;
  for (std::string word; words >> word;) compilers.push_back(word);
  return compilers;
}

// A C compiler is slow to start, so one command serves many models.
class Compiled : detail::Pinned {
 public:
  ~Compiled() {
    if (library_ != nullptr) dlclose(library_);
  }

  CFootprint add(const std::string& name, Module& model, const Tensors& inputs, const SaveCOptions& options = {}) {
    return footprints_[name] = save_c(folder / (name + ".c"), model, inputs, options);
  }

  void build(const std::string& command) {
    if (library_ != nullptr) dlclose(library_);
    const std::string library = folder / ("built" + std::to_string(builds_++) + ".so");
    std::string line =
        command + " -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wdouble-promotion -Werror -shared -fPIC";
    for (const auto& entry : footprints_) line += " '" + folder / entry.first + ".c'";
    REQUIRE(std::system((line + " -lm -o '" + library + "'").c_str()) == 0);
    library_ = dlopen(library.c_str(), RTLD_NOW);
    REQUIRE(library_ != nullptr);
  }

  // The workspace starts as rubbish, and is followed by bytes that must stay.
  void reset(const std::string& name) {
    workspace_.assign(footprints_.at(name).workspace_bytes + kFence, '\xA5');
    function<void(void*)>(name + "_reset")(workspace_.data());
  }

  int run_block(const std::string& name, const void* const* inputs, void* const* outputs, std::size_t calls) {
    const int status = function<int(void*, const void* const*, void* const*, std::size_t)>(name + "_run_block")(
        workspace_.data(), inputs, outputs, calls);
    CHECK(workspace_.substr(workspace_.size() - kFence) == std::string(kFence, '\xA5'));
    return status;
  }

  // The outputs have the types of `like`. There are none if it fails.
  Tensors run(const std::string& name, const Tensors& inputs, const Tensors& like) {
    std::vector<std::vector<std::int64_t>> buffers;
    std::vector<void*> pointers;
    for (const Tensors* tensors : {&inputs, &like}) {
      for (const Tensor& tensor : *tensors) {
        pointers.push_back(buffers.emplace_back(static_cast<std::size_t>(tensor.numel()) + 1, -7).data());
        if (tensors == &inputs) tensor.copy_to(pointers.back());
      }
    }
    reset(name);
    if (run_block(name, pointers.data(), pointers.data() + inputs.size(), 1) != 0) return {};
    Tensors outputs;
    for (const Tensor& tensor : like)
      outputs.push_back(from_memory(pointers[inputs.size() + outputs.size()], tensor.shape(), tensor.dtype()));
    return outputs;
  }

  // The first output that differs from the library's, or else -1. Any NaN stands for any other.
  int first_difference(const std::string& name, Module& model, const Tensors& inputs) {
    const ExactScope exact;
    const Tensors expected = model.call(inputs), found = run(name, inputs, expected);
    // NOLINTNEXTLINE(misc-redundant-expression): false for NaN
    const auto plain = [](const Tensor& x) { return is_floating(x.dtype()) ? where(x == x, x, full_like(x, NAN)) : x; };
    for (std::size_t output = 0; output < expected.size(); ++output) {
      if (found.empty() || !same_bits(plain(expected[output]), plain(found[output]))) return static_cast<int>(output);
    }
    return -1;
  }

  TemporaryFolder folder;

 private:
  static constexpr std::size_t kFence = 256;

  template <class Signature>
  Signature* function(const std::string& name) const {
    void* const found = dlsym(library_, name.c_str());
    REQUIRE(found != nullptr);
    return reinterpret_cast<Signature*>(found);
  }

  std::map<std::string, CFootprint> footprints_;
  std::string workspace_;
  void* library_ = nullptr;
  int builds_ = 0;
};

}  // namespace torshq::testing
