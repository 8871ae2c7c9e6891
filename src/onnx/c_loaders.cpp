// The C interface's two functions that need ONNX.
#include "onnx/onnx.hpp"
#include "runtime/c_handles.hpp"

torshq_status torshq_model_load_onnx(const char* path, torshq_model** model) {
  return torshq::detail::c_load(__func__, path, model, [&] { return torshq::load_onnx(path); });
}

torshq_status torshq_model_load_onnx_bytes(const void* bytes, size_t size, torshq_model** model) {
  return torshq::detail::c_load(__func__, bytes, model, [&] { return torshq::load_onnx(bytes, size); });
}
