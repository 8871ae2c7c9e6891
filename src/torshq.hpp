// torshq: from a float model to a small, fast, accurate integer model, inside a C++17 program. MIT licence.
//
// Include this header wherever you use it. In exactly one source file, ask for the implementation too:
//
//     #define TORSHQ_IMPLEMENTATION
//     #include "torshq.hpp"
//
// and build with `c++ -std=c++17 -O2 -pthread`. No -m flag is needed: the kernels are chosen at run time.
//
//     torshq::QuantizedModel quantized(model);  // model: a shared_ptr to any torshq::Module
//     quantized.calibrate(samples);
//     quantized.convert();
//     torshq::Tensor logits = quantized(images);
//     quantized.save("model.safetensors");
//
// A C file that includes it gets the C interface alone.
//
// Macros to define beside TORSHQ_IMPLEMENTATION:
//
//     TORSHQ_CUDA          adds the GPU; compile and link torshq_cuda.cu as well
//     TORSHQ_RUNTIME_ONLY  keeps only what loading and running a saved model needs
//     TORSHQ_NO_ONNX       leaves out ONNX import and export
//     TORSHQ_NO_FILES      makes no file call; models still load from memory
//     TORSHQ_NO_THREADS    starts no thread
//     TORSHQ_PARTS=n       with TORSHQ_PART=1 to n, compiles one of n parts, up to 64; link them all
//     TORSHQ_GROUP=g       compiles one group: TORSHQ_LOOPS, TORSHQ_OPS, TORSHQ_TOOLS or TORSHQ_ONNX
#pragma once

#if __cplusplus < 201703L && !(defined(_MSVC_LANG) && _MSVC_LANG >= 201703L)
#error "torshq needs C++17 or later: add -std=c++17 (MSVC: /std:c++17)"
#endif

#define TORSHQ_VERSION_MAJOR 0
#define TORSHQ_VERSION_MINOR 1
#define TORSHQ_VERSION_PATCH 0
#define TORSHQ_VERSION (TORSHQ_VERSION_MAJOR * 10000 + TORSHQ_VERSION_MINOR * 100 + TORSHQ_VERSION_PATCH)

#include "autograd/tape.hpp"
#include "base/device.hpp"
#include "base/dtype.hpp"
#include "base/error.hpp"
#include "base/host.hpp"
#include "base/random.hpp"
#include "base/shape.hpp"
#include "base/threads.hpp"
#include "codegen/save_c.hpp"
#include "cpu/cpu_isa.hpp"
#include "formats/scheme.hpp"
#include "formats/target.hpp"
#include "io/tensor_files.hpp"
#include "nn/containers.hpp"
#include "nn/key_value_cache.hpp"
#include "nn/layers.hpp"
#include "nn/norm_layers.hpp"
#include "nn/recurrent.hpp"
#include "nn/stateless_layers.hpp"
#include "nn/tft.hpp"
#include "nn/transformer.hpp"
#include "onnx/onnx.hpp"
#include "ops/layers/attention.hpp"
#include "ops/layers/convolution.hpp"
#include "ops/layers/normalization.hpp"
#include "ops/layers/pooling.hpp"
#include "ops/layers/products.hpp"
#include "ops/layers/rotary.hpp"
#include "ops/losses/losses.hpp"
#include "ops/pointwise/activations.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/indexing.hpp"
#include "ops/shape/views.hpp"
#include "plan/inspect.hpp"
#include "plan/memory.hpp"
#include "plan/modes.hpp"
#include "quant/graph_layers.hpp"
#include "quant/observe/observer.hpp"
#include "quant/qat/distillation.hpp"
#include "quant/qat/fake_quantize.hpp"
#include "quant/quantized_model.hpp"
#include "quant/recipe.hpp"
#include "quant/save_model.hpp"
#include "runtime/c_handles.hpp"
#include "runtime/c_interface.hpp"
#include "runtime/graph_model.hpp"
#include "runtime/module.hpp"
#include "runtime/runner.hpp"
#include "runtime/stepper.hpp"
#include "search/metric.hpp"
#include "search/search.hpp"
#include "search/sensitivity.hpp"
#include "tensor/custom_op.hpp"
#include "tensor/tensor.hpp"
#include "train/collectives.hpp"
#include "train/dataset.hpp"
#include "train/fit.hpp"
#include "train/model_data.hpp"
#include "train/optimizers.hpp"
#include "train/schedule.hpp"
