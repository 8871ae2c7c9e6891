// What the manual's samples may use without declaring it. A name has one meaning on every page.
#pragma once
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <iostream>
#include <memory>
#include <vector>

#include "torshq.hpp"

using namespace torshq;

struct Classifier : Module {
  Tensor forward(const Tensor& input) override;
};

extern std::shared_ptr<Module> model;
extern QuantizedModel quantized;
extern Adam optimizer;
extern Collectives& ranks;
extern Dataset data, samples, train, validation;
extern Tensors tensors;
extern Tensor x, weight, bias, example, images, labels, logits, class_weights, sequence;
extern Tensor query, keys, values, new_keys, new_values, position, input_ids, attention_mask, fixed, past, future;
extern int kernel, capacity;
extern float features[], scores[];
extern const void* bytes;
extern std::size_t size;
