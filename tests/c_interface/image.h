/* The first of tests/portability/images.hpp's images, and a check that stays in every build. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) \
  ((condition) ? (void)0 : (fprintf(stderr, "%s:%d: %s is false\n", __FILE__, __LINE__, #condition), exit(1)))

enum { kPixels = 3 * 20 * 16, kClasses = 10 };
static const int64_t kImageShape[] = {1, 3, 20, 16};

static void fill_image(float* pixels) {
  uint32_t state = 1;
  for (int at = 0; at < kPixels; ++at) {
    state = state * 1664525U + 1013904223U;
    pixels[at] = (float)((int)(state >> 20U) - 1500) / 1024;
  }
}

static void print_scores(const float* scores) {
  for (int at = 0; at < kClasses; ++at) {
    uint32_t bits = 0;
    memcpy(&bits, scores + at, sizeof bits);
    printf("%08x\n", (unsigned)bits);
  }
}
