/* Loads and unloads the shared library over and over, as a host does with a plug-in: host LIBRARY CNN */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <pthread.h>
#include <unistd.h>
#include <torshq.hpp>

#include "image.h"

#define CALL(function) (__extension__(__typeof__(&function)) dlsym(library, #function))

enum { kBatch = 64 };
static const char *library_path, *model_path;
static float scores[kClasses];

static int count_threads(void) {
  DIR* folder = opendir("/proc/self/task");
  int count = -2;
  while (readdir(folder) != NULL) ++count;
  closedir(folder);
  return count;
}

/* A batch large enough for the workers. */
static void* use(void* library) {
  static float pixels[kBatch][kPixels];
  const int64_t shape[] = {kBatch, 3, 20, 16};
  torshq_tensor tensor = {"input", TORSHQ_F32, 4, shape, pixels};
  torshq_model* model = NULL;
  torshq_outputs* outputs = NULL;
  fill_image(pixels[0]);
  CHECK(CALL(torshq_set_threads)(3) == TORSHQ_OK);
  CHECK(CALL(torshq_model_load)("no such file", &model) == TORSHQ_FAILED);
  CHECK(CALL(torshq_model_load)(model_path, &model) == TORSHQ_OK);
  CHECK(CALL(torshq_model_run)(model, &tensor, 1, &outputs) == TORSHQ_OK && count_threads() > 2);
  CHECK(CALL(torshq_outputs_get)(outputs, 0, &tensor) == TORSHQ_OK);
  memcpy(scores, tensor.data, sizeof scores);
  CALL(torshq_outputs_free)(outputs);
  CALL(torshq_model_free)(model);
  CHECK(CALL(torshq_shutdown)() == TORSHQ_OK);
  return NULL;
}

static void load_use_and_unload(int on_this_thread) {
  void* library = dlopen(library_path, RTLD_NOW | RTLD_LOCAL);
  pthread_t thread;
  CHECK(library != NULL);
  if (on_this_thread) {
    use(library);
  } else {
    CHECK(pthread_create(&thread, NULL, use, library) == 0 && pthread_join(thread, NULL) == 0);
  }
  CHECK(dlclose(library) == 0);
  for (int wait = 0; wait < 5000 && count_threads() > 1; ++wait) usleep(1000); /* /proc lags behind a join */
  CHECK(count_threads() == 1);
}

int main(int argc, char** argv) {
  CHECK(argc == 3);
  library_path = argv[1];
  model_path = argv[2];
  for (int turn = 0; turn < 5; ++turn) {
    load_use_and_unload(0);
    CHECK(dlopen(library_path, RTLD_NOW | RTLD_NOLOAD) == NULL);
  }
  /* The system keeps the code until the threads that ran it have ended. */
  for (int turn = 0; turn < 2; ++turn) load_use_and_unload(1);
  print_scores(scores);
  return 0;
}
