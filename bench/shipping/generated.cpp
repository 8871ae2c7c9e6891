// Times generated C beside its peers, on one thread. Run it in the project's root, with a folder to write in.
//   generated FOLDER          two audio models, a sample a call, beside plain loops and a Runner
//   generated FOLDER MODEL    a saved model that takes one image of 224 x 224, beside a Runner
#include <dlfcn.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <functional>

#include "../../tests/codegen/streaming_models.hpp"

using namespace torshq;

namespace {

double seconds_of(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

// The sides take turns.
std::vector<double> median_seconds(const std::vector<std::function<void()>>& sides) {
  std::vector<std::vector<double>> times(sides.size());
  for (int turn = 0; turn < 41; ++turn) {
    for (std::size_t side = 0; side < sides.size(); ++side) times[side].push_back(seconds_of(sides[side]));
  }
  std::vector<double> medians;
  for (std::vector<double>& own : times) {
    std::sort(own.begin(), own.end());
    medians.push_back(own[own.size() / 2]);
  }
  return medians;
}

void* compiled(const std::string& source, const std::string& library, const std::string& flags = "") {
  const std::string command =
      "${CC:-cc} -O3 -march=native -shared -fPIC " + flags + ' ' + source + " -lm -o " + library;
  void* const handle = std::system(command.c_str()) == 0 ? dlopen(library.c_str(), RTLD_NOW) : nullptr;
  if (handle == nullptr) throw Error("this failed: " + command);
  return handle;
}

class Generated {
 public:
  Generated(const std::string& folder, const std::string& name, Module& model, const Tensors& inputs,
            const std::vector<StateLink>& state)
      : footprint(save_c(folder + '/' + name + ".c", model, inputs, {state})),
        memory_(footprint.workspace_bytes / 64 + 1) {
    void* library = nullptr;
    compile_seconds = seconds_of([&] { library = compiled(folder + '/' + name + ".c", folder + '/' + name + ".so"); });
    run_ = reinterpret_cast<decltype(run_)>(dlsym(library, (name + "_run").c_str()));
    reinterpret_cast<void (*)(void*)>(dlsym(library, (name + "_reset").c_str()))(memory_.data());
  }
  bool run(const void* const* inputs, void* const* outputs) { return run_(memory_.data(), inputs, outputs) == 0; }

  CFootprint footprint;
  double compile_seconds = 0;

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::vector<Line> memory_;
  int (*run_)(void*, const void* const*, void* const*) = nullptr;
};

template <class Engine>
std::function<void()> call_by_call(Engine& engine, const std::vector<float>& from, std::vector<float>& to,
                                   std::size_t calls) {
  return [&engine, &from, &to, calls] {
    for (std::size_t call = 0; call < calls; ++call) {
      const void* inputs[] = {&from[call]};
      void* outputs[] = {&to[call]};
      if (!engine.run(inputs, outputs)) throw Error("a run failed");
    }
  };
}

// `plain` is null where there is no such loop.
void time_stream(const std::string& folder, const std::string& name, Module& model, const Tensors& inputs,
                 void* plain) {
  constexpr std::int64_t kSamples = 4096;
  const std::vector<float> signal = (randn({kSamples}) * 0.3).to_vector();
  std::vector<float> of_c(kSamples), of_runner(kSamples), of_loop(kSamples);
  Generated code(folder, name, model, inputs, streaming_models::links_of(inputs));
  Runner runner(model, inputs, streaming_models::links_of(inputs));
  std::vector<std::function<void()>> sides = {call_by_call(code, signal, of_c, kSamples),
                                              call_by_call(runner, signal, of_runner, kSamples)};
  if (plain != nullptr) {
    auto* weights = static_cast<float*>(dlsym(plain, (name + "_weights").c_str()));
    for (const Tensor& weight : model.parameters()) {
      (weight.rank() == 3   ? permute(weight, {2, 1, 0})
       : weight.rank() == 2 ? permute(weight, {1, 0})
                            : weight)
          .copy_to(weights);
      weights += std::max<std::int64_t>(weight.numel(), 16);  // a lone bias takes a whole vector
    }
    const auto loop = reinterpret_cast<float (*)(float)>(dlsym(plain, (name + "_sample").c_str()));
    sides.emplace_back([&, loop] { std::transform(signal.begin(), signal.end(), of_loop.begin(), loop); });
  }
  const std::vector<double> times = median_seconds(sides);
  if (of_c != of_runner) throw Error("the generated code and the Runner differ");
  std::printf("%-14s C %4.0f ns, Runner %4.0f ns", name.c_str(), times[0] * 1e9 / kSamples, times[1] * 1e9 / kSamples);
  if (plain != nullptr) {
    std::printf(", plain loop %4.0f ns: %.2f and %.2f of its time; it agrees to %.0f dB", times[2] * 1e9 / kSamples,
                times[0] / times[2], times[1] / times[2],
                snr_db(tensor(of_c, {kSamples}), tensor(of_loop, {kSamples})));
  }
  std::printf("\n");
}

void time_image_model(const std::string& folder, const std::string& path) {
  const auto model = load_model(path);
  const Tensor image = randn({1, 3, 224, 224});
  const std::vector<float> pixels = image.to_vector();
  Generated code(folder, "net", *model, {image}, {});
  Runner runner(*model, {image});
  std::vector<float> of_c(runner.outputs()[0].bytes / sizeof(float)), of_runner = of_c;
  const std::vector<double> times =
      median_seconds({call_by_call(code, pixels, of_c, 1), call_by_call(runner, pixels, of_runner, 1)});
  if (of_c != of_runner) throw Error("the generated code and the Runner differ");
  std::printf("%zu bytes of weights and %zu of workspace, compiled in %.1f s\n", code.footprint.weight_bytes,
              code.footprint.workspace_bytes, code.compile_seconds);
  std::printf("C %.2f ms, Runner %.2f ms: %.2f of its speed\n", times[0] * 1e3, times[1] * 1e3, times[1] / times[0]);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2 && argc != 3) throw Error("usage: generated FOLDER [MODEL]");
  const std::string folder = argv[1];
  if (argc == 3) {
    time_image_model(folder, argv[2]);
    return 0;
  }
  void* const plain = compiled("bench/shipping/plain_loops.c", folder + "/plain.so", "-fno-trapping-math");
  streaming_models::Lstm lstm;
  streaming_models::Convolutions near(1), far(32);
  time_stream(folder, "lstm", lstm, streaming_models::Lstm::inputs(zeros({1})), plain);
  time_stream(folder, "convolutions", near, near.inputs(zeros({1})), plain);
  time_stream(folder, "dilated_more", far, far.inputs(zeros({1})), nullptr);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "generated: %s\n", error.what());
  return 1;
}
