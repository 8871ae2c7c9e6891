// LSTM and GRU, with PyTorch's gate order and names: weight_ih_l0, weight_hh_l0, bias_ih_l0, bias_hh_l0, and _reverse.
#pragma once
#include <cstddef>
#include <cstdint>
#include <vector>

#include "runtime/module.hpp"

namespace torshq::nn {

struct RecurrentOptions {
  int layers = 1;
  bool bias = true;
  bool batch_first = false;  // the sequence is [batch, time, in] rather than [time, batch, in]
  float dropout = 0;         // between layers
  bool bidirectional = false;
};

}  // namespace torshq::nn

namespace torshq::detail::bases {

class Recurrent : public Module {
 protected:
  struct Kind {
    const char* name;
    std::int64_t gates;
    std::size_t states;
  };

  Recurrent(const Kind& kind, std::int64_t in, std::int64_t hidden, const nn::RecurrentOptions& options);
  Tensors forward_many(const Tensors& inputs) override;

 private:
  struct Cell {
    Tensor weight_ih, weight_hh, bias_ih, bias_hh;
    bool reverse;
  };
  ModuleEntry entry_of_one_input() const final { return ModuleEntry::forward; }
  void check_inputs(const Tensors& inputs) const;
  // One layer in one direction: its outputs, and then its last state.
  Tensors scan(std::size_t number, const Tensor& sequence, const Tensors& inputs) const;

  Kind kind_;
  std::int64_t in_, hidden_;
  nn::RecurrentOptions options_;
  std::vector<Cell> cells_;
};

}  // namespace torshq::detail::bases

namespace torshq::nn {

// Each takes a sequence, and optionally the state to start from. It gives the last layer's outputs, then the final
// state. Each state tensor is [layers * directions, batch, hidden]. The batch axis may be left out of all of them.
class LSTM : public detail::bases::Recurrent {  // {x} or {x, h, c} gives {y, h, c}
 public:
  LSTM(std::int64_t in, std::int64_t hidden, const RecurrentOptions& options = {});
};

class GRU : public detail::bases::Recurrent {  // {x} or {x, h} gives {y, h}
 public:
  GRU(std::int64_t in, std::int64_t hidden, const RecurrentOptions& options = {});
};

}  // namespace torshq::nn
