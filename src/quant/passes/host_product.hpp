// The CPU's matmul kernel on plain memory.
#pragma once
#include <cstddef>

#include "plan/devices.hpp"

namespace torshq::detail {

struct HostMatrix {
  HostMatrix(const float* first, std::size_t rows, std::size_t columns, std::size_t row_stride)
      : data(first),
        layout{{static_cast<std::int64_t>(rows), static_cast<std::int64_t>(columns)},
               {static_cast<std::int64_t>(row_stride), 1},
               0} {}
  HostMatrix transposed() const {
    HostMatrix other = *this;
    other.layout = layout.permuted({1, 0});
    return other;
  }

  const float* data;
  Layout layout;
};

// `result` is dense.
inline void host_product(const HostMatrix& a, const HostMatrix& b, float* result, const Team& team) {
  Operand inputs[Matmul::kInputs];
  inputs[Matmul::kA] = {const_cast<float*>(a.data), &a.layout, DType::f32};
  inputs[Matmul::kB] = {const_cast<float*>(b.data), &b.layout, DType::f32};
  const Layout layout = Layout::dense({a.layout.shape[0], b.layout.shape[1]});
  const Operand outputs[Epilogue::kOutputs] = {{result, &layout, DType::f32}, {}};
  const Scratch::Frame frame(team.scratch());
  device_state(Device::cpu())
      .backend.execute(Matmul{}, {{inputs, Matmul::kInputs}, {outputs, Epilogue::kOutputs}, {}, team});
}

}  // namespace torshq::detail
