#include "cuda/compiler.hpp"

#include <nvrtc.h>

#include <algorithm>
#include <iterator>

#include "base/error.hpp"
#include "base/host.hpp"
#include "base/threads.hpp"
#include "cuda/prelude.hpp"

namespace torshq::detail::gpu {
namespace {

void check_nvrtc(nvrtcResult status, const char* action) {
  if (status != NVRTC_SUCCESS) fail("cuda: ", action, " failed: ", nvrtcGetErrorString(status));
}

template <class GetSize, class Get>
std::string product_of(nvrtcProgram program, GetSize get_size, Get get) {
  std::size_t size = 0;
  check_nvrtc(get_size(program, &size), "reading NVRTC's output");
  std::string bytes(size, '\0');
  check_nvrtc(get(program, bytes.data()), "reading NVRTC's output");
  return bytes;
}

}  // namespace

Target choose_target(int card_architecture, int limit, int multiprocessors) {
  constexpr int kOldest = 75;
  int count = 0;
  check_nvrtc(nvrtcGetNumSupportedArchs(&count), "listing NVRTC's architectures");
  std::vector<int> known(static_cast<std::size_t>(count));
  check_nvrtc(nvrtcGetSupportedArchs(known.data()), "listing NVRTC's architectures");
  int best = 0;
  for (const int architecture : known) {
    if (architecture >= kOldest && architecture <= std::min(card_architecture, limit))
      best = std::max(best, architecture);
  }
  return {best, best == card_architecture, multiprocessors};
}

std::string compile_task(const Task& task, const Target& target) {
  const bool calls_functions = task.source.find("exact::") != std::string::npos;
  const std::string source = text(kPrelude, calls_functions ? kFunctionCode : "", task.source);
  nvrtcProgram program = nullptr;
  check_nvrtc(nvrtcCreateProgram(&program, source.c_str(), task.name, 0, nullptr, nullptr), "starting NVRTC");
  const AtExit destroy([&] {
    if (nvrtcDestroyProgram(&program) != NVRTC_SUCCESS) warn("cuda: NVRTC could not release a program");
  });
  const std::string architecture = text("--gpu-architecture=", target.native ? "sm_" : "compute_", target.architecture,
                                        target.has_warpgroups() ? "a" : "");
  // Without contraction, each operation rounds as it does on the CPU.
  const char* const options[] = {architecture.c_str(), "--std=c++17",
                                 "--fmad=false",       "--device-as-default-execution-space",
                                 "--minimal",          "--disable-warnings"};
  const nvrtcResult status = nvrtcCompileProgram(program, static_cast<int>(std::size(options)), options);
  if (status != NVRTC_SUCCESS) {
    fail("cuda: compiling the kernel ", task.name, " failed: ", nvrtcGetErrorString(status), "\n",
         product_of(program, nvrtcGetProgramLogSize, nvrtcGetProgramLog).c_str());
  }
  return target.native ? product_of(program, nvrtcGetCUBINSize, nvrtcGetCUBIN)
                       : product_of(program, nvrtcGetPTXSize, nvrtcGetPTX);
}

CompiledCode::CompiledCode(const std::string& image, const Task& task, int card) {
  cudaLibrary_t library = nullptr;
  check(cudaLibraryLoadData(&library, image.data(), nullptr, nullptr, 0, nullptr, nullptr, 0), "loading a kernel");
  library_.reset(library);
  check(cudaLibraryGetKernel(&kernel_, library, text("torshq_", task.name).c_str()), "finding a kernel");
  // Asking for its attributes puts the code on the card now, while a failure can still be retried.
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel_), "loading a kernel");
  // Beyond this size, the source determines it.
  constexpr std::size_t kSharedWithoutAsking = 48 * 1024;
  if (task.shared_bytes + attributes.sharedSizeBytes <= kSharedWithoutAsking) return;
  check(cudaKernelSetAttributeForDevice(kernel_, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                        static_cast<int>(task.shared_bytes), card),
        "reserving shared memory");
}

void ModuleCache::attach(Span<Task*> tasks) {
  std::vector<const Task*> fresh;
  for (const Task* task : tasks) {
    if (task->source.empty() || modules_.count(task->source) != 0) continue;
    const auto same = [&](const Task* other) { return other->source == task->source; };
    if (std::none_of(fresh.begin(), fresh.end(), same)) fresh.push_back(task);
  }
  std::vector<std::string> images(fresh.size());
  Team().run(static_cast<std::int64_t>(fresh.size()), [&](std::int64_t index, Scratch& /*unused*/) {
    images[static_cast<std::size_t>(index)] = compile_task(*fresh[static_cast<std::size_t>(index)], target_);
  });
  for (std::size_t index = 0; index < fresh.size(); ++index) {
    modules_.emplace(fresh[index]->source, std::make_shared<const CompiledCode>(images[index], *fresh[index], card_));
  }
  for (Task* task : tasks) {
    if (task->source.empty()) continue;
    task->module = modules_.at(task->source);
    std::string().swap(task->source);
  }
}

void ModuleCache::trim() {
  for (auto entry = modules_.begin(); entry != modules_.end();) {
    entry = entry->second.use_count() == 1 ? modules_.erase(entry) : std::next(entry);
  }
}

}  // namespace torshq::detail::gpu
