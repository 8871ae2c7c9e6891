// The single header as a program meets it: once for its declarations, then for its implementation, then once more.
#include "torshq.hpp"

#define TORSHQ_IMPLEMENTATION
#include "torshq.hpp"

#undef TORSHQ_IMPLEMENTATION
#define TORSHQ_IMPLEMENTATION
#include "torshq.hpp"
