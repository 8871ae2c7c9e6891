// The CPU back end.
#pragma once
#include "kernels/backend.hpp"

namespace torshq::detail {

// Never destroyed.
Backend& cpu_backend();

}  // namespace torshq::detail
