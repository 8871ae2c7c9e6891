/* A C99 program on the C interface. It prints the bits of one image's scores: program CNN FLOAT_ONNX */
#include <torshq.hpp>

#include "image.h"

#define FAILS(call, status, words) CHECK((call) == (status) && strstr(torshq_last_error(), words) != NULL)

static float pixels[kPixels];
static const torshq_tensor kImage = {NULL, TORSHQ_F32, 4, kImageShape, pixels};

static size_t read_bytes(const char* path, char* bytes, size_t most) {
  FILE* file = fopen(path, "rb");
  CHECK(file != NULL);
  const size_t size = fread(bytes, 1, most, file);
  CHECK(size < most && fclose(file) == 0);
  return size;
}

static void check_loading(const char* path, const char* onnx) {
  static char bytes[1 << 20];
  torshq_model *model = NULL, *failed = NULL;
  size_t size = read_bytes(path, bytes, sizeof bytes);
  CHECK(torshq_model_load_bytes(bytes, size, &model) == TORSHQ_OK);
  failed = model;
  FAILS(torshq_model_load_bytes(bytes, size - 100, &failed), TORSHQ_FAILED, "truncated");
  CHECK(failed == NULL);
  torshq_model_free(model);
  FAILS(torshq_model_load("no such file", &failed), TORSHQ_FAILED, "no such file");
  FAILS(torshq_model_load(NULL, &failed), TORSHQ_MISUSE, "torshq_model_load: ");
  FAILS(torshq_model_load(path, NULL), TORSHQ_MISUSE, "null");

  /* A long message is cut between two characters. */
  for (size_t at = 0; at < 6000; at += 2) memcpy(bytes + at, "\xC3\xA9", 3);
  CHECK(torshq_model_load(bytes, &failed) == TORSHQ_FAILED);
  CHECK(strlen(torshq_last_error()) < 2048 && strstr(torshq_last_error(), "\xC3.") == NULL);

  CHECK(torshq_model_load_onnx(onnx, &model) == TORSHQ_OK && torshq_model_input_count(model) == 1);
  torshq_model_free(model);
  size = read_bytes(onnx, bytes, sizeof bytes);
  CHECK(torshq_model_load_onnx_bytes(bytes, size, &model) == TORSHQ_OK && torshq_model_output_count(model) == 1);
  torshq_model_free(model);
  CHECK(torshq_model_load_onnx(path, &failed) == TORSHQ_FAILED);
  torshq_model_free(NULL);
}

static void check_refusals(const torshq_model* model) {
  const int64_t grey[] = {1, 1, 20, 16}, negative[] = {1, -3, 20, 16}, huge[] = {1LL << 40, 3, 20, 16};
  torshq_outputs* outputs = NULL;
  torshq_runner* runner = NULL;
  torshq_tensor bad[2] = {kImage, kImage};
#define REFUSES(change, count, status, words) \
  (change, FAILS(torshq_model_run(model, bad, count, &outputs), status, words), bad[0] = bad[1] = kImage)
  REFUSES(bad[0].dtype = 99, 1, TORSHQ_MISUSE, "dtype");
  REFUSES(bad[0].rank = 9, 1, TORSHQ_MISUSE, "rank");
  REFUSES(bad[0].shape = NULL, 1, TORSHQ_MISUSE, "null shape");
  REFUSES(bad[0].shape = negative, 1, TORSHQ_MISUSE, "negative");
  REFUSES(bad[0].data = NULL, 1, TORSHQ_MISUSE, "null data");
  REFUSES(bad[0].data = (const char*)pixels + 1, 1, TORSHQ_MISUSE, "aligned");
  REFUSES(bad[1].name = NULL, 2, TORSHQ_MISUSE, "input 1 has no name");
  REFUSES(bad[1].name = "input", 2, TORSHQ_MISUSE, "twice");
  REFUSES(bad[0].name = "picture", 1, TORSHQ_FAILED, "picture");
  REFUSES(bad[0].name = NULL, 0, TORSHQ_FAILED, "missing");
  REFUSES(bad[0].shape = grey, 1, TORSHQ_FAILED, "input");
  FAILS(torshq_model_run(NULL, bad, 1, &outputs), TORSHQ_MISUSE, "null");
  FAILS(torshq_runner_create(model, bad, 0, &runner), TORSHQ_FAILED, "missing");
  bad[0].shape = huge;
  bad[0].data = NULL;
  FAILS(torshq_runner_create(model, bad, 1, &runner), TORSHQ_OUT_OF_MEMORY, "out of memory");
  FAILS(torshq_set_threads(0), TORSHQ_FAILED, "count");
  CHECK(outputs == NULL && runner == NULL);
}

int main(int argc, char** argv) {
  torshq_model* model = NULL;
  torshq_outputs* outputs = NULL;
  torshq_runner* runner = NULL;
  torshq_tensor port, scores, example = kImage;
  float again[kClasses];
  const void* from[] = {pixels};
  void* to[] = {again};

  CHECK(argc == 3 && torshq_last_error()[0] == 0);
  fill_image(pixels);
  check_loading(argv[1], argv[2]);
  CHECK(torshq_model_load(argv[1], &model) == TORSHQ_OK);
  check_refusals(model);

  CHECK(torshq_model_input(model, 0, &port) == TORSHQ_OK && strcmp(port.name, "input") == 0);
  CHECK(port.dtype == TORSHQ_F32 && port.rank == 4 && port.shape[0] == -1 && port.shape[1] == 3 && port.data == NULL);
  CHECK(torshq_model_output(model, 0, &port) == TORSHQ_OK && strcmp(port.name, "output") == 0);
  FAILS(torshq_model_output(model, 1, &port), TORSHQ_MISUSE, "out of range");

  CHECK(torshq_model_run(model, &kImage, 1, &outputs) == TORSHQ_OK);
  example.data = NULL;
  CHECK(torshq_runner_create(model, &example, 1, &runner) == TORSHQ_OK);
  torshq_model_free(model);
  CHECK(torshq_outputs_get(outputs, 0, &scores) == TORSHQ_OK && scores.rank == 2 && scores.shape[1] == kClasses);
  FAILS(torshq_outputs_get(outputs, 1, &port), TORSHQ_MISUSE, "out of range");

  CHECK(torshq_runner_input_count(runner) == 1 && torshq_runner_output_count(runner) == 1);
  CHECK(torshq_runner_input(runner, 0, &port) == TORSHQ_OK && port.shape[0] == 1);
  CHECK(torshq_runner_output(runner, 0, &port) == TORSHQ_OK && port.shape[1] == kClasses);
  CHECK(torshq_shutdown() == TORSHQ_OK);
  CHECK(torshq_runner_run(runner, from, to) == TORSHQ_OK && memcmp(again, scores.data, sizeof again) == 0);
  torshq_runner_reset(runner);
  CHECK(torshq_runner_run_block(runner, NULL, NULL, 0) == TORSHQ_OK);
  FAILS(torshq_runner_run(runner, from, NULL), TORSHQ_MISUSE, "output 0 is null");
  from[0] = (const char*)from[0] + 1;
  FAILS(torshq_runner_run(runner, from, to), TORSHQ_MISUSE, "input 0 is not aligned");
  from[0] = NULL;
  FAILS(torshq_runner_run(runner, from, to), TORSHQ_MISUSE, "input 0 is null");
  print_scores(again);
  torshq_runner_free(runner);
  torshq_outputs_free(outputs);
  return 0;
}
