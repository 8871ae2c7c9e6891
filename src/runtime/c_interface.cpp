#include "runtime/c_interface.hpp"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <new>

#include "base/out_of_memory.hpp"
#include "base/threads.hpp"
#include "ops/shape/creation.hpp"
#include "plan/memory.hpp"
#include "plan/modes.hpp"
#include "runtime/c_handles.hpp"
#include "runtime/frozen_model.hpp"

struct torshq_outputs {
  struct Output {
    std::string name;
    torshq::DType dtype;
    torshq::Shape shape;
    std::vector<std::int64_t> words;  // for their alignment
  };
  std::vector<Output> all;
};

struct torshq_runner {
  torshq::Runner runner;
  std::vector<std::string> input_names, output_names;
};

namespace torshq::detail {
namespace {

static_assert(TORSHQ_F32 == static_cast<int>(DType::f32) && TORSHQ_BOOL == static_cast<int>(DType::boolean));

// Not a string: reporting that memory ran out must need none.
thread_local char c_error_message[2048] = "";

torshq_status c_failure(torshq_status status, const char* cause) noexcept {
  constexpr char kCut[] = "...";
  std::size_t length = std::strlen(cause);
  const bool cuts = length >= sizeof c_error_message;
  if (cuts) length = sizeof c_error_message - sizeof kCut;
  while (cuts && length > 0 && (cause[length] & 0xC0) == 0x80) --length;  // to the start of a character
  std::snprintf(c_error_message, sizeof c_error_message, "%.*s%s", static_cast<int>(length), cause, cuts ? kCut : "");
  return status;
}

// Null if there is none.
const char* flaw_of_c_tensor(const torshq_tensor& given, bool needs_data) {
  if (given.dtype < TORSHQ_F32 || given.dtype > TORSHQ_BOOL) return "a dtype that is none of TORSHQ_F32 to TORSHQ_BOOL";
  if (given.rank < 0 || given.rank > Shape::kMaxRank) return "a rank outside 0 to 8";
  if (given.rank > 0 && given.shape == nullptr) return "a null shape";
  const std::int64_t* const end = given.shape + given.rank;
  if (std::any_of(given.shape, end, [](std::int64_t extent) { return extent < 0; })) return "a negative extent";
  if (needs_data && given.data == nullptr && std::find(given.shape, end, 0) == end) return "null data";
  const std::size_t size = dtype_size(static_cast<DType>(given.dtype));
  return reinterpret_cast<std::uintptr_t>(given.data) % size != 0 ? "data that is not aligned to its dtype" : nullptr;
}

torshq_status name_c_tensors(const char* function, const GraphModel& model, const torshq_tensor* given,
                             std::size_t count, bool needs_data, TensorMap& named) {
  if (given == nullptr && count > 0) return c_misuse(function, "the inputs are null");
  for (std::size_t index = 0; index < count; ++index) {
    const torshq_tensor& input = given[index];
    const char* flaw = flaw_of_c_tensor(input, needs_data);
    if (input.name == nullptr && index >= model.inputs().size()) flaw = "no name, and no place among the model's";
    if (flaw != nullptr) return c_misuse(function, text("input ", index, " has ", flaw).c_str());
    const std::string name = input.name != nullptr ? input.name : model.inputs()[index].name;
    if (named.count(name) != 0) return c_misuse(function, text("the input \"", name, "\" is given twice").c_str());
    const Shape shape(std::vector<std::int64_t>(input.shape, input.shape + input.rank));
    const auto dtype = static_cast<DType>(input.dtype);
    named[name] = input.data != nullptr ? from_memory(input.data, shape, dtype) : full(shape, 0, dtype);
  }
  return TORSHQ_OK;
}

torshq_status refuse_c_description(const char* function, const void* handle, const void* description) noexcept {
  return c_misuse(function, handle == nullptr        ? "the handle is null"
                            : description == nullptr ? "the place for the result is null"
                                                     : "the index is out of range");
}

torshq_status describe_model_port(const char* function, const torshq_model* model, bool input, std::size_t index,
                                  torshq_tensor* description) noexcept {
  if (description == nullptr || index >= (input ? torshq_model_input_count : torshq_model_output_count)(model))
    return refuse_c_description(function, model, description);
  const ModelPort& port = (input ? model->model->inputs() : model->model->outputs())[index];
  *description = {port.name.c_str(), static_cast<torshq_dtype>(port.dtype),
                  port.has_shape ? static_cast<std::int32_t>(port.shape.size()) : -1, port.shape.data(), nullptr};
  return TORSHQ_OK;
}

torshq_status describe_runner_port(const char* function, const torshq_runner* runner, bool input, std::size_t index,
                                   torshq_tensor* description) noexcept {
  if (description == nullptr || index >= (input ? torshq_runner_input_count : torshq_runner_output_count)(runner))
    return refuse_c_description(function, runner, description);
  const Runner::Port& port = (input ? runner->runner.inputs() : runner->runner.outputs())[index];
  *description = {(input ? runner->input_names : runner->output_names)[index].c_str(),
                  static_cast<torshq_dtype>(port.dtype), port.shape.rank(), port.shape.begin(), nullptr};
  return TORSHQ_OK;
}

// Says which of a runner's buffers is null or misaligned, if one is. It allocates nothing.
bool refuses_c_buffers(const char* kind, const void* const* buffers, const std::vector<Runner::Port>& ports) noexcept {
  for (std::size_t index = 0; index < ports.size(); ++index) {
    const bool is_null = buffers == nullptr || (buffers[index] == nullptr && ports[index].bytes > 0);
    if (!is_null && reinterpret_cast<std::uintptr_t>(buffers[index]) % dtype_size(ports[index].dtype) == 0) continue;
    std::snprintf(c_error_message, sizeof c_error_message, "torshq_runner_run: the buffer of %s %u is %s", kind,
                  static_cast<unsigned>(index), is_null ? "null" : "not aligned to its dtype");
    return true;
  }
  return false;
}

// `make` fills in the handle. `source` is what it is made from.
template <class Handle>
torshq_status make_c_handle(const char* function, const void* source, Handle** handle,
                            FunctionRef<torshq_status()> make) noexcept {
  if (handle == nullptr) return c_misuse(function, "the place for the result is null");
  *handle = nullptr;
  return source == nullptr ? c_misuse(function, "the first argument is null") : c_call(make);
}

}  // namespace

torshq_status c_call(FunctionRef<torshq_status()> work) noexcept {
#if defined(__cpp_exceptions) || defined(_CPPUNWIND)
  try {
    return work();
  } catch (const std::bad_alloc&) {
    return c_failure(TORSHQ_OUT_OF_MEMORY, "out of memory");
  } catch (const OutOfMemory& error) {
    return c_failure(TORSHQ_OUT_OF_MEMORY, error.what());
  } catch (const std::exception& error) {
    return c_failure(TORSHQ_FAILED, error.what());
  } catch (...) {
    return c_failure(TORSHQ_FAILED, "an exception of an unknown kind");
  }
#else
  return work();
#endif
}

torshq_status c_misuse(const char* function, const char* cause) noexcept {
  std::snprintf(c_error_message, sizeof c_error_message, "%s: %s", function, cause);
  return TORSHQ_MISUSE;
}

torshq_status c_load(const char* function, const void* source, torshq_model** model,
                     FunctionRef<std::shared_ptr<GraphModel>()> load) noexcept {
  return make_c_handle(function, source, model, [&] {
    *model = std::make_unique<torshq_model>(torshq_model{load()}).release();
    return TORSHQ_OK;
  });
}

}  // namespace torshq::detail

const char* torshq_last_error() { return torshq::detail::c_error_message; }

torshq_status torshq_set_threads(int32_t count) {
  return torshq::detail::c_call([&] {
    torshq::set_num_threads(count);
    return TORSHQ_OK;
  });
}

torshq_status torshq_shutdown() {
  return torshq::detail::c_call([] {
    torshq::set_num_threads(1);
    torshq::release_cached_memory();
    return TORSHQ_OK;
  });
}

torshq_status torshq_model_load(const char* path, torshq_model** model) {
  return torshq::detail::c_load(__func__, path, model, [&] { return torshq::load_model(path); });
}

torshq_status torshq_model_load_bytes(const void* bytes, size_t size, torshq_model** model) {
  return torshq::detail::c_load(__func__, bytes, model, [&] { return torshq::load_model(bytes, size); });
}

void torshq_model_free(torshq_model* model) { delete model; }

size_t torshq_model_input_count(const torshq_model* model) {
  return model != nullptr ? model->model->inputs().size() : 0;
}

size_t torshq_model_output_count(const torshq_model* model) {
  return model != nullptr ? model->model->outputs().size() : 0;
}

torshq_status torshq_model_input(const torshq_model* model, size_t index, torshq_tensor* description) {
  return torshq::detail::describe_model_port(__func__, model, true, index, description);
}

torshq_status torshq_model_output(const torshq_model* model, size_t index, torshq_tensor* description) {
  return torshq::detail::describe_model_port(__func__, model, false, index, description);
}

torshq_status torshq_model_run(const torshq_model* model, const torshq_tensor* inputs, size_t count,
                               torshq_outputs** outputs) {
  const char* const function = __func__;
  return torshq::detail::make_c_handle(function, model, outputs, [&]() -> torshq_status {
    const torshq::detail::DeferScope fused;
    torshq::TensorMap named;
    if (const auto status = torshq::detail::name_c_tensors(function, *model->model, inputs, count, true, named))
      return status;
    named = model->model->run(named);
    fused.finish();
    auto made = std::make_unique<torshq_outputs>();
    for (const torshq::ModelPort& port : model->model->outputs()) {
      const torshq::Tensor& result = named[port.name];
      const std::size_t bytes = static_cast<std::size_t>(result.numel()) * dtype_size(result.dtype());
      made->all.push_back({port.name, result.dtype(), result.shape(), std::vector<std::int64_t>(bytes / 8 + 1)});
      result.copy_to(made->all.back().words.data());
    }
    *outputs = made.release();
    return TORSHQ_OK;
  });
}

torshq_status torshq_outputs_get(const torshq_outputs* outputs, size_t index, torshq_tensor* tensor) {
  if (outputs == nullptr || tensor == nullptr || index >= outputs->all.size())
    return torshq::detail::refuse_c_description(__func__, outputs, tensor);
  const torshq_outputs::Output& output = outputs->all[index];
  *tensor = {output.name.c_str(), static_cast<torshq_dtype>(output.dtype), output.shape.rank(), output.shape.begin(),
             output.words.data()};
  return TORSHQ_OK;
}

void torshq_outputs_free(torshq_outputs* outputs) { delete outputs; }

torshq_status torshq_runner_create(const torshq_model* model, const torshq_tensor* examples, size_t count,
                                   torshq_runner** runner) {
  const char* const function = __func__;
  return torshq::detail::make_c_handle(function, model, runner, [&]() -> torshq_status {
    torshq::GraphModel& loaded = *model->model;
    torshq::TensorMap named;
    if (const auto status = torshq::detail::name_c_tensors(function, loaded, examples, count, false, named))
      return status;
    torshq::Tensors ordered;
    for (const torshq::ModelPort& port : loaded.inputs()) {
      if (named.count(port.name) == 0) torshq::detail::fail(function, ": the input \"", port.name, "\" is missing");
      ordered.push_back(named.extract(port.name).mapped());
    }
    if (!named.empty()) torshq::detail::fail(function, ": the input \"", named.begin()->first, "\" is not known");
    const std::vector<torshq::StateLink> state = torshq::declared_state(loaded);
    std::vector<std::string> inputs = loaded.input_names(), outputs = loaded.output_names();
    torshq::detail::drop_state_ports(inputs, state, &torshq::StateLink::input);
    torshq::detail::drop_state_ports(outputs, state, &torshq::StateLink::output);
    *runner = new torshq_runner{torshq::Runner(loaded, ordered, state), std::move(inputs), std::move(outputs)};
    return TORSHQ_OK;
  });
}

size_t torshq_runner_input_count(const torshq_runner* runner) {
  return runner != nullptr ? runner->input_names.size() : 0;
}

size_t torshq_runner_output_count(const torshq_runner* runner) {
  return runner != nullptr ? runner->output_names.size() : 0;
}

torshq_status torshq_runner_input(const torshq_runner* runner, size_t index, torshq_tensor* description) {
  return torshq::detail::describe_runner_port(__func__, runner, true, index, description);
}

torshq_status torshq_runner_output(const torshq_runner* runner, size_t index, torshq_tensor* description) {
  return torshq::detail::describe_runner_port(__func__, runner, false, index, description);
}

torshq_status torshq_runner_run(torshq_runner* runner, const void* const* inputs, void* const* outputs) {
  return torshq_runner_run_block(runner, inputs, outputs, 1);
}

torshq_status torshq_runner_run_block(torshq_runner* runner, const void* const* inputs, void* const* outputs,
                                      size_t calls) {
  if (runner == nullptr) return torshq::detail::c_misuse("torshq_runner_run", "the runner is null");
  if (runner->runner.run_block(inputs, outputs, calls)) return TORSHQ_OK;
  if (torshq::detail::refuses_c_buffers("input", inputs, runner->runner.inputs()) ||
      torshq::detail::refuses_c_buffers("output", outputs, runner->runner.outputs())) {
    return TORSHQ_MISUSE;
  }
  return torshq::detail::c_failure(TORSHQ_FAILED,
                                   "torshq_runner_run: an index in the data, such as a token, is out of range");
}

void torshq_runner_reset(torshq_runner* runner) {
  if (runner != nullptr) runner->runner.reset();
}

void torshq_runner_free(torshq_runner* runner) { delete runner; }
