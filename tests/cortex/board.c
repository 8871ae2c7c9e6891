/* All else that runs on the emulated board. There is no C library, and the emulator does the printing. */
#include <stdint.h>
#include <string.h>

#include "net.h"

void* memcpy(void* to, const void* from, size_t count) {
  for (size_t at = 0; at < count; ++at) ((char*)to)[at] = ((const char*)from)[at];
  return to;
}

void* memset(void* to, int value, size_t count) {
  for (size_t at = 0; at < count; ++at) ((char*)to)[at] = (char)value;
  return to;
}

enum { kWriteText = 4, kExit = 0x18, kFinished = 0x20026, kCrashed = 0x20023 };

static void ask_host(int service, uintptr_t argument) {
  register int first __asm__("r0") = service;
  register uintptr_t second __asm__("r1") = argument;
  __asm__ volatile("bkpt 0xAB" : "+r"(first) : "r"(second) : "memory");
}

static void crash(void) { ask_host(kExit, kCrashed); }

static __attribute__((noinline)) void score_clips(void) {
  static uint64_t workspace[(NET_WORKSPACE_BYTES + 7) / 8];
  static float clip[NET_INPUT_0_BYTES / 4], scores[NET_OUTPUT_0_BYTES / 4];
  const void* inputs[] = {clip};
  void* outputs[] = {scores};
  uint32_t state = 1;
  net_reset(workspace);
  for (int turn = 0; turn < 4; ++turn) {
    for (size_t at = 0; at < sizeof clip / 4; ++at) {
      state = state * 1664525U + 1013904223U;
      clip[at] = (float)((int)(state >> 20U) - 1500) / 1024;
    }
    if (net_run(workspace, inputs, outputs) != 0) crash();
    for (size_t at = 0; at < sizeof scores / 4; ++at) {
      char line[] = "........\n";
      uint32_t bits = 0;
      memcpy(&bits, scores + at, 4);
      for (int digit = 7; digit >= 0; --digit, bits >>= 4) line[digit] = "0123456789abcdef"[bits & 15];
      ask_host(kWriteText, (uintptr_t)line);
    }
  }
}

static void start(void) {
  *(volatile uint32_t*)0xE000ED88 |= 0xFU << 20; /* turns the floating-point unit on */
  __asm__ volatile("dsb\n isb");
  score_clips();
  ask_host(kExit, kFinished);
}

__attribute__((section(".vectors"), used)) static void (*const vectors[])(void) = {start, crash, crash};
