// What the softmax shares with integer attention, for every instruction set.
#pragma once
#include "cpu/bundle.hpp"

#define TORSHQ_KERNEL_TEXT "cpu/softmax_parts.inc"
#include "cpu/isa/each.inc"
