// Timing kernels for the thread's Profiler.
#pragma once
#include <memory>
#include <string>

#include "plan/draft.hpp"

namespace torshq::detail {

// "matmul [64, 10]"
std::string describe_kernel(const Kernel& kernel, const Shape& result);
// Calls `execute`, and adds its time to the Profiler, which exists.
void profile_kernel(Backend& backend, const std::string& ops, const std::string& kernel, FunctionRef<void()> execute);
// Runs the draft's steps one by one through profile_kernel().
std::unique_ptr<Executable> profiled_executable(Backend& backend, Draft draft);

}  // namespace torshq::detail
