// The loop over time of an LSTM or a GRU, as one op, so that a saved graph runs at any length.
#pragma once
#include "tensor/op.hpp"

namespace torshq::detail {

// Inputs: the projected sequence [time, batch, gates * hidden], the state's weight and optional bias, and the optional
// first hidden state and cell [batch, hidden]. Results: the outputs [time, batch, hidden], the last hidden state, and
// an LSTM's last cell.
struct RecurrenceOp final : OpOf<RecurrenceOp> {
  enum class Cell { lstm, gru };
  enum Input : std::size_t { kProjected, kWeight, kBias, kState };

  Cell cell = Cell::lstm;
  bool reverse = false;

  std::size_t states() const { return cell == Cell::lstm ? 2 : 1; }
  const char* name() const override { return cell == Cell::lstm ? "lstm" : "gru"; }
  Form form() const override { return Form::compound; }
  void fields(Fields& show) override { show("cell", cell, "lstm|gru")("reverse", reverse); }
  void lower(Lowering& call) const override;
};

}  // namespace torshq::detail
