// Loading and running a model from C, or from any language that can call C. This part of the header is C99 too.
#pragma once
// NOLINTBEGIN(modernize-deprecated-headers,modernize-use-using)
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// After any status but TORSHQ_OK, torshq_last_error() has the cause. No exception leaves these functions.
typedef int32_t torshq_status;
enum {
  TORSHQ_OK = 0,
  TORSHQ_MISUSE = 1,         // a null pointer, an index out of range, or a tensor that is not well formed
  TORSHQ_FAILED = 2,         // a file that is no model, inputs that the model does not take, and the like
  TORSHQ_OUT_OF_MEMORY = 3,  // the library stays usable
};

typedef int32_t torshq_dtype;
enum { TORSHQ_F32, TORSHQ_F16, TORSHQ_BF16, TORSHQ_I8, TORSHQ_U8, TORSHQ_I32, TORSHQ_I64, TORSHQ_BOOL };

// It owns nothing. Elements are dense and row-major, and aligned to their size.
typedef struct torshq_tensor {
  const char* name;  // UTF-8. An input may leave it null, and then goes by its position
  torshq_dtype dtype;
  int32_t rank;          // -1 where a model does not declare it
  const int64_t* shape;  // -1 for an axis that a model leaves open
  const void* data;      // null in a description
} torshq_tensor;

typedef struct torshq_model torshq_model;
typedef struct torshq_outputs torshq_outputs;
typedef struct torshq_runner torshq_runner;

// Of this thread's last failure, until its next. Never null.
const char* torshq_last_error(void);
torshq_status torshq_set_threads(int32_t count);
// Joins the worker threads and frees the caches. Call it before unloading the library, while no other call runs. The
// library stays usable, on one thread.
torshq_status torshq_shutdown(void);

// Paths are UTF-8, and bytes are copied. A function that makes a handle sets it to null if it fails.
torshq_status torshq_model_load(const char* path, torshq_model** model);
torshq_status torshq_model_load_bytes(const void* bytes, size_t size, torshq_model** model);
torshq_status torshq_model_load_onnx(const char* path, torshq_model** model);
torshq_status torshq_model_load_onnx_bytes(const void* bytes, size_t size, torshq_model** model);
void torshq_model_free(torshq_model* model);  // these all accept null

// What a description points to lives as long as its handle.
size_t torshq_model_input_count(const torshq_model* model);
size_t torshq_model_output_count(const torshq_model* model);
torshq_status torshq_model_input(const torshq_model* model, size_t index, torshq_tensor* description);
torshq_status torshq_model_output(const torshq_model* model, size_t index, torshq_tensor* description);

// At any shapes that the model takes, and from any number of threads at once.
torshq_status torshq_model_run(const torshq_model* model, const torshq_tensor* inputs, size_t count,
                               torshq_outputs** outputs);
torshq_status torshq_outputs_get(const torshq_outputs* outputs, size_t index, torshq_tensor* tensor);
void torshq_outputs_free(torshq_outputs* outputs);

// A Runner, at the shapes of the examples, whose data may be null for zeros. It outlives the model, and keeps the
// state that the model declares, which is then not among its inputs and outputs.
torshq_status torshq_runner_create(const torshq_model* model, const torshq_tensor* examples, size_t count,
                                   torshq_runner** runner);
size_t torshq_runner_input_count(const torshq_runner* runner);
size_t torshq_runner_output_count(const torshq_runner* runner);
torshq_status torshq_runner_input(const torshq_runner* runner, size_t index, torshq_tensor* description);
torshq_status torshq_runner_output(const torshq_runner* runner, size_t index, torshq_tensor* description);
// With no allocation, lock or system call, unless it fails.
torshq_status torshq_runner_run(torshq_runner* runner, const void* const* inputs, void* const* outputs);
// Any number of calls, 0 too. Each buffer holds their values one call after another.
torshq_status torshq_runner_run_block(torshq_runner* runner, const void* const* inputs, void* const* outputs,
                                      size_t calls);
void torshq_runner_reset(torshq_runner* runner);  // the state starts afresh
void torshq_runner_free(torshq_runner* runner);

#ifdef __cplusplus
}
#endif
// NOLINTEND(modernize-deprecated-headers,modernize-use-using)
