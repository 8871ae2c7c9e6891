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
// As execute_step(), through profile_kernel().
void profile_step(Backend& backend, const DraftStep& step, const Launch& launch);
// Runs the draft's steps one by one through profile_step().
std::unique_ptr<Executable> profiled_executable(Backend& backend, Draft draft);

}  // namespace torshq::detail
