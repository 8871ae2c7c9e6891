#define TORSHQ_IMPLEMENTATION
#include <torshq.hpp>
