// Linear, convolution and embedding layers, with PyTorch's weight layouts and initial values.
#pragma once
#include <cstdint>

#include "ops/layers/window_sizes.hpp"
#include "runtime/module.hpp"

namespace torshq::detail::bases {

// A layer whose parameters are "weight" and "bias". One that it lacks is undefined.
class WeightedLayer : public Module {
 public:
  Tensor weight() const { return weight_; }
  Tensor bias() const { return bias_; }

 protected:
  WeightedLayer() = default;
  void add_weights(const Tensor& weight, const Tensor& bias);
  // Uniform within 1 / sqrt(the elements of one row of the weight). No bias when `bias_size` is 0.
  void add_random_weights(const Shape& weight_shape, std::int64_t bias_size);

 private:
  ModuleEntry entry_of_one_input() const final { return ModuleEntry::forward_many; }

  Tensor weight_, bias_;
};

}  // namespace torshq::detail::bases

namespace torshq::nn {

class Linear : public detail::bases::WeightedLayer {  // weight [out, in]
 public:
  Linear(std::int64_t in, std::int64_t out, bool bias = true);
  // Given another layer's parameter, the two are tied.
  explicit Linear(const Tensor& weight, const Tensor& bias = {});

 protected:
  Tensor forward(const Tensor& x) override;
};

class Conv1d : public detail::bases::WeightedLayer {  // weight [out, in / groups, k]
 public:
  Conv1d(std::int64_t in, std::int64_t out, int kernel, int stride = 1, Padding1d padding = 0, int dilation = 1,
         int groups = 1, bool bias = true);

 protected:
  Tensor forward(const Tensor& x) override;

 private:
  int stride_;
  Padding1d padding_;
  int dilation_, groups_;
};

class Conv2d : public detail::bases::WeightedLayer {  // weight [out, in / groups, kh, kw]
 public:
  Conv2d(std::int64_t in, std::int64_t out, Size2d kernel, Size2d stride = 1, Padding2d padding = 0,
         Size2d dilation = 1, int groups = 1, bool bias = true);

 protected:
  Tensor forward(const Tensor& x) override;

 private:
  Size2d stride_;
  Padding2d padding_;
  Size2d dilation_;
  int groups_;
};

class ConvTranspose2d : public detail::bases::WeightedLayer {  // weight [in, out / groups, kh, kw]
 public:
  ConvTranspose2d(std::int64_t in, std::int64_t out, Size2d kernel, Size2d stride = 1, Padding2d padding = 0,
                  Size2d output_padding = 0, int groups = 1, bool bias = true, Size2d dilation = 1);

 protected:
  Tensor forward(const Tensor& x) override;

 private:
  Size2d stride_;
  Padding2d padding_;
  Size2d output_padding_, dilation_;
  int groups_;
};

class Embedding : public detail::bases::WeightedLayer {  // weight [rows, width]
 public:
  // The row `padding_index`, unless that is -1, starts as zeros and gets no gradient.
  Embedding(std::int64_t rows, std::int64_t width, std::int64_t padding_index = -1);
  // Given another layer's parameter, the two are tied.
  explicit Embedding(const Tensor& weight, std::int64_t padding_index = -1);

 protected:
  Tensor forward(const Tensor& indices) override;

 private:
  std::int64_t padding_index_;
};

}  // namespace torshq::nn
