// Loads the recorded model and prints its output bits, once they have agreed on every instruction set here, as a batch
// and image by image, and once the models saved beside it have given their recorded hashes in the same way. A library
// error ends it with status 3, with or without exceptions.
#if defined(_WIN32)
#include <windows.h>
#else
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>
#endif

#include <cstdlib>

#include "cnn.hpp"
#include "exact_models.hpp"
#include "torshq.hpp"  // a second time, as in any larger program

namespace {

using namespace torshq;

[[noreturn]] void stop(const std::string& message, int status) {
  std::fprintf(stderr, "replay: %s\n", message.c_str());
  std::_Exit(status);
}

void load(QuantizedModel& model, const char* path) {
#if defined(TORSHQ_NO_FILES)
  std::FILE* file = std::fopen(path, "rb");
  if (file == nullptr) return model.load(path);  // which must say that it was built without files
  std::vector<char> bytes(1U << 20U);
  bytes.resize(std::fread(bytes.data(), 1, bytes.size(), file));
  std::fclose(file);
  model.load(bytes.data(), bytes.size());
#else
  model.load(path);
#endif
}

std::vector<float> one_by_one(Module& model, const std::vector<float>& pixels) {
  Runner runner(model, {images(1)});
  const std::size_t in = runner.inputs()[0].bytes / sizeof(float), out = runner.outputs()[0].bytes / sizeof(float);
  std::vector<float> scores(pixels.size() / in * out);
  for (std::size_t image = 0; image * in < pixels.size(); ++image) {
    const void* inputs[] = {&pixels[image * in]};
    void* outputs[] = {&scores[image * out]};
    if (!runner.run(inputs, outputs)) stop("the runner refused its buffers", 1);
  }
  return scores;
}

bool same_bits(const std::vector<float>& a, const std::vector<float>& b) {
  return a.size() == b.size() && std::memcmp(a.data(), b.data(), a.size() * sizeof(float)) == 0;
}

void check_hashes(const char* path, const std::string& isa) {
  for (const exact_models::Case& each : exact_models::cases()) {
    QuantizedModel model(each.model);
    load(model, exact_models::path_beside(path, each).c_str());
    for (const Tensor& output : {model(each.input), exact_models::sample_by_sample(model, each.input)}) {
      if (exact_models::hash_of(output) != each.hash) stop(each.name + (" has another hash on " + isa), 1);
    }
  }
}

void replay(const char* path) {
#if !defined(TORSHQ_NO_THREADS)
  set_num_threads(3);
#endif
  QuantizedModel model(std::make_shared<Cnn>());
  load(model, path);
  const Tensor batch = images(kImages);
  const std::vector<float> scores = model(batch).to_vector();
  for (const std::string& isa : available_cpu_isas()) {
    set_cpu_isa(isa);
    load(model, path);
    if (!same_bits(model(batch).to_vector(), scores)) stop("a batch differs on " + isa, 1);
    if (!same_bits(one_by_one(model, batch.to_vector()), scores)) stop("single images differ on " + isa, 1);
    check_hashes(path, isa);
    std::fprintf(stderr, "%s ", isa.c_str());
  }
  print_bits(scores);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2) stop("usage: replay MODEL", 1);
#if defined(__cpp_exceptions)
  try {
    replay(argv[1]);
  } catch (const Error& error) {
    stop(error.what(), 3);
  }
#else
  set_error_handler([](const std::string& message) { stop(message, 3); });
  replay(argv[1]);
#endif
}
