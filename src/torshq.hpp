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
// Macros to define beside TORSHQ_IMPLEMENTATION:
//
//     TORSHQ_CUDA        adds the GPU; compile and link torshq_cuda.cu as well
//     TORSHQ_NO_ONNX     leaves out ONNX import and export
//     TORSHQ_NO_FILES    makes no file call; models still load from memory
//     TORSHQ_NO_THREADS  starts no thread
#pragma once

#if __cplusplus < 201703L && !(defined(_MSVC_LANG) && _MSVC_LANG >= 201703L)
#error "torshq needs C++17 or later: add -std=c++17 (MSVC: /std:c++17)"
#endif

#define TORSHQ_VERSION_MAJOR 0
#define TORSHQ_VERSION_MINOR 1
#define TORSHQ_VERSION_PATCH 0
#define TORSHQ_VERSION (TORSHQ_VERSION_MAJOR * 10000 + TORSHQ_VERSION_MINOR * 100 + TORSHQ_VERSION_PATCH)

#include "analysis/metric.hpp"
#include "analysis/search.hpp"
#include "analysis/sensitivity.hpp"
#include "autograd/tape.hpp"
#include "base/device.hpp"
#include "base/dtype.hpp"
#include "base/error.hpp"
#include "base/host.hpp"
#include "base/random.hpp"
#include "base/shape.hpp"
#include "base/threads.hpp"
#include "cpu/cpu_isa.hpp"
#include "graph/inspect.hpp"
#include "graph/memory.hpp"
#include "graph/modes.hpp"
#include "io/tensor_files.hpp"
#include "nn/containers.hpp"
#include "nn/dataset.hpp"
#include "nn/fit.hpp"
#include "nn/layers.hpp"
#include "nn/module.hpp"
#include "nn/norm_layers.hpp"
#include "nn/optimizers.hpp"
#include "nn/recurrent.hpp"
#include "nn/runner.hpp"
#include "nn/schedule.hpp"
#include "nn/stateless_layers.hpp"
#include "nn/tft.hpp"
#include "nn/transformer.hpp"
#include "onnx/onnx.hpp"
#include "ops/activations.hpp"
#include "ops/attention.hpp"
#include "ops/convolution.hpp"
#include "ops/creation.hpp"
#include "ops/custom_op.hpp"
#include "ops/indexing.hpp"
#include "ops/losses.hpp"
#include "ops/normalization.hpp"
#include "ops/pointwise.hpp"
#include "ops/pooling.hpp"
#include "ops/products.hpp"
#include "ops/reductions.hpp"
#include "ops/tensor.hpp"
#include "ops/views.hpp"
#include "quant/distillation.hpp"
#include "quant/fake_quantize.hpp"
#include "quant/observer.hpp"
#include "quant/quantized_model.hpp"
#include "quant/recipe.hpp"
#include "quant/scheme.hpp"
