// What stands behind the C interface's handles, and the guard that turns an exception into a status.
#pragma once
#include <memory>

#include "base/span.hpp"
#include "runtime/c_interface.hpp"
#include "runtime/graph_model.hpp"

struct torshq_model {
  std::shared_ptr<torshq::GraphModel> model;
};

namespace torshq::detail {

// Runs the work of the C function of that name.
torshq_status c_call(FunctionRef<torshq_status()> work) noexcept;
// Leaves the message for torshq_last_error().
torshq_status c_misuse(const char* function, const char* cause) noexcept;
// `source` is the path or the bytes that `load` reads.
torshq_status c_load(const char* function, const void* source, torshq_model** model,
                     FunctionRef<std::shared_ptr<GraphModel>()> load) noexcept;

}  // namespace torshq::detail
