/* The models of tests/codegen/streaming_models.hpp as plain loops, with a rational tanh. The caller fills the weights,
   each with its outputs on the last axis. */
#include <string.h>

#define ALIGNED __attribute__((aligned(64)))

/* A convergent of tanh's continued fraction. */
static inline float rational_tanh(float given) {
  const float x = __builtin_copysignf(__builtin_fabsf(given) < 4.97f ? given : 4.97f, given), s = x * x;
  return x * (135135 + s * (17325 + s * (378 + s))) / (135135 + s * (62370 + s * (3150 + s * 28)));
}
static inline float rational_sigmoid(float x) { return 0.5f + 0.5f * rational_tanh(0.5f * x); }

struct {
  float input[128], hidden[32][128], input_bias[128], hidden_bias[128], head[32], head_bias;
} lstm_weights ALIGNED;

float lstm_sample(float x) {
  static float h[32] ALIGNED, c[32] ALIGNED;
  float gates[128] ALIGNED, y = lstm_weights.head_bias;
  for (int j = 0; j < 128; ++j)
    gates[j] = lstm_weights.input_bias[j] + lstm_weights.hidden_bias[j] + x * lstm_weights.input[j];
  for (int k = 0; k < 32; ++k)
    for (int j = 0; j < 128; ++j) gates[j] += h[k] * lstm_weights.hidden[k][j];
  for (int j = 0; j < 32; ++j) {
    c[j] = rational_sigmoid(gates[32 + j]) * c[j] + rational_sigmoid(gates[j]) * rational_tanh(gates[64 + j]);
    h[j] = rational_sigmoid(gates[96 + j]) * rational_tanh(c[j]);
  }
  for (int j = 0; j < 32; ++j) y += h[j] * lstm_weights.head[j];
  return y;
}

struct {
  float stem[16], stem_bias[16], head[16], head_bias[16];
  struct {
    float taps[3][16][16], bias[16];
  } layers[6];
} convolutions_weights ALIGNED;

float convolutions_sample(float sample) {
  static float rings[6][128][16] ALIGNED;
  static unsigned now;
  float x[16] ALIGNED, y = convolutions_weights.head_bias[0];
  for (int j = 0; j < 16; ++j) x[j] = convolutions_weights.stem_bias[j] + sample * convolutions_weights.stem[j];
  for (int layer = 0; layer < 6; ++layer) {
    float sums[16] ALIGNED;
    memcpy(rings[layer][now % 128], x, sizeof x);
    memcpy(sums, convolutions_weights.layers[layer].bias, sizeof sums);
    for (unsigned tap = 0; tap < 3; ++tap) {
      const float* frame = rings[layer][(now - ((2 - tap) << layer)) % 128];
      for (int k = 0; k < 16; ++k)
#pragma GCC unroll 1
        for (int j = 0; j < 16; ++j) sums[j] += frame[k] * convolutions_weights.layers[layer].taps[tap][k][j];
    }
#pragma GCC unroll 1
    for (int j = 0; j < 16; ++j) x[j] += rational_tanh(sums[j]);
  }
  ++now;
  for (int j = 0; j < 16; ++j) y += x[j] * convolutions_weights.head[j];
  return y;
}
