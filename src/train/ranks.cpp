#include "train/ranks.hpp"

#include <algorithm>

#include "ops/pointwise/pointwise.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/views.hpp"
#include "plan/memory.hpp"
#include "plan/modes.hpp"
#include "tensor/handle.hpp"
#include "tensor/lowering.hpp"

namespace torshq::detail {
namespace {

Tensor summed_by_ranks(Collectives& ranks, Tensors pieces, Device device) {
  // A copy that nothing else refers to, so it can be written in place. Draining lets the step's temporaries go.
  Value sums = copied(value_of(concat(pieces, 0)));
  pieces.clear();
  drain();
  if (!ranks.reaches(device)) sums = transferred("fit", sums, device_state(Device::cpu()));
  synchronize(sums.device().device);
  ranks.sum(reinterpret_cast<float*>(sums.buffer->data), static_cast<std::size_t>(sums.numel()), sums.device().device);
  return TensorAccess::make(sums).to(device);
}

}  // namespace

std::string bytes_from(Collectives& ranks, int root, std::string own) {
  std::uint64_t size = own.size();
  ranks.broadcast(&size, sizeof size, root);
  own.resize(static_cast<std::size_t>(size));
  ranks.broadcast(own.data(), own.size(), root);
  return own;
}

void require_same_job(const char* asker, Collectives& ranks, const std::string& description) {
  if (ranks.rank() < 0 || ranks.rank() >= ranks.size())
    fail(asker, ": there is no rank ", ranks.rank(), " among ", ranks.size());
  const std::string first = bytes_from(ranks, 0, description);
  for (int rank = 1; rank < ranks.size(); ++rank) {
    const std::string other = bytes_from(ranks, rank, description);
    if (other != first) {
      fail(asker, ": every rank must be given the same job, but rank 0 has ", first, ", and rank ", rank, " has ",
           other);
    }
  }
}

bool on_any_rank(Collectives& ranks, bool here) {
  float count = here ? 1 : 0;
  ranks.sum(&count, 1, Device::cpu());
  return count > 0;
}

double sum_over_ranks(Collectives& ranks, double own) {
  double total = 0;
  for (int rank = 0; rank < ranks.size(); ++rank) {
    double term = own;
    ranks.broadcast(&term, sizeof term, rank);
    total += term;
  }
  return total;
}

LossShare share_gradients(Collectives& ranks, const Tensors& parameters, const LossShare& own, Device device) {
  const auto weighted = [&](const Tensor& part, std::int64_t count) {
    return part.defined() ? reshape(part.to(DType::f32).to(device), {count}) * own.samples : zeros({count}, device);
  };
  // After the gradients come the loss, whether each parameter has a gradient, and the samples.
  Tensors pieces;
  std::vector<float> counts;
  for (Tensor parameter : parameters) {
    const Tensor gradient = parameter.grad().value_or(Tensor());
    pieces.push_back(weighted(gradient, parameter.numel()));
    counts.push_back(gradient.defined() ? 1 : 0);
    parameter.clear_grad();
  }
  counts.push_back(static_cast<float>(own.samples));
  const auto counted = static_cast<std::int64_t>(counts.size());
  pieces.push_back(weighted(own.loss, 1));
  pieces.push_back(tensor(counts, {counted}, device));
  const Tensor sums = summed_by_ranks(ranks, std::move(pieces), device);

  counts = narrow(sums, 0, sums.numel() - counted, counted).to_vector();
  std::int64_t taken = 0;
  const auto next_mean = [&](const Shape& shape) {
    taken += shape.numel();
    return reshape(narrow(sums, 0, taken - shape.numel(), shape.numel()), shape) / std::max(counts.back(), 1.0F);
  };
  for (std::size_t place = 0; place < parameters.size(); ++place) {
    const Tensor& parameter = parameters[place];
    const Tensor gradient = next_mean(parameter.shape());
    if (counts[place] > 0) handle_of(parameter).grad = gradient.to(parameter.dtype()).to(parameter.device());
  }
  return {next_mean({}), static_cast<std::int64_t>(counts.back())};
}

}  // namespace torshq::detail
