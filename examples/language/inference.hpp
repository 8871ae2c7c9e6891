// Scoring and generating text, with a float model or a quantized one.
#pragma once
#include <cmath>
#include <numeric>
#include <optional>
#include <random>

#include "decoder.hpp"
#include "tokenizer.hpp"

namespace language {

// `count` windows of the text, which do not overlap, one to a batch. They are its first, or are `spread` evenly over
// it. The `opening` tokens replace the first of each.
inline torshq::Dataset windows_of(const Tokens& tokens, std::int64_t count, std::int64_t length,
                                  const Tokens& opening = {}, bool spread = false) {
  const auto size = static_cast<std::int64_t>(tokens.size());
  if (size < count * length) {
    throw Error("the text has " + std::to_string(size) + " tokens, but " + std::to_string(count) + " windows of " +
                std::to_string(length) + " need " + std::to_string(count * length));
  }
  Tokens taken;
  for (std::int64_t window = 0; window < count; ++window) {
    const auto first = tokens.begin() + window * (spread ? size / count : length);
    std::copy(opening.begin(), opening.end(), taken.insert(taken.end(), first, first + length));
  }
  return {torshq::index_tensor(taken, {count, length}), Tensor(), 1};
}

// Each token of a window but its first is predicted from those before it.
inline double perplexity(Module& model, const torshq::Dataset& windows) {
  const torshq::ModeScope deferred(torshq::Mode::deferred);
  double total = 0;
  for (const torshq::Batch& window : windows) {
    const Tensor tokens = window.inputs[0].to(model.device());
    const Tensor loss = cross_entropy(slice(select(model(tokens), 0, 0), 0, 0, -1), slice(select(tokens, 0, 0), 0, 1));
    total += loss.item<double>();
  }
  return std::exp(total / static_cast<double>(windows.size()));
}

// A sequence that grows up to a capacity, and its key-value cache, which grows with it. Or a batch of them, in step.
class Sequence {
 public:
  Sequence(Module& model, const Decoder& config, std::int64_t capacity, std::int64_t batch = 1)
      : model_(model),
        capacity_(capacity),
        batch_(batch),
        cached_(torshq::KeyValueCache(config.blocks, {batch, config.key_heads, config.head_width}, config.cache,
                                      model.device())
                    .tensors()) {
    if (capacity > config.context) {
      throw Error("the prompt and the new tokens need " + std::to_string(capacity) + " positions, but the model has " +
                  std::to_string(config.context));
    }
  }

  // Gives the logits of the token that follows these.
  std::vector<float> extend(const Tokens& tokens) { return logits_after(tokens).to_vector(); }

  // [batch, vocabulary], after the tokens [batch, time].
  Tensor logits_after(const Tokens& tokens) {
    constexpr std::int64_t kPiece = 128;  // bounds the memory that a long prompt needs
    const std::int64_t count = static_cast<std::int64_t>(tokens.size()) / batch_;
    if (count == 0 || length_ + count > capacity_) {
      throw Error("a sequence with room for " + std::to_string(capacity_ - length_) + " more tokens cannot take " +
                  std::to_string(count));
    }
    const torshq::ModeScope deferred(torshq::Mode::deferred);
    for (std::int64_t first = 0;; first += kPiece) {
      const std::int64_t end = std::min(count, first + kPiece);
      Tokens piece;
      for (auto row = tokens.begin(); row != tokens.end(); row += count)
        piece.insert(piece.end(), row + first, row + end);
      if (end == count) return step(piece);
      step(piece);
      torshq::drain();  // nobody holds these logits, so the head does not run
    }
  }

 private:
  Tensor step(const Tokens& tokens) {
    const std::int64_t count = static_cast<std::int64_t>(tokens.size()) / batch_;
    Tokens positions(static_cast<std::size_t>(count));
    std::iota(positions.begin(), positions.end(), length_);
    length_ += count;
    Tensors inputs = {torshq::index_tensor(tokens, {batch_, count}, model_.device()),
                      torshq::index_tensor(positions, {count}, model_.device())};
    // Issuing the ops of one token takes about as long as running them, so they are issued once for each size of cache.
    const bool replays = count == 1 && model_.device().is_cpu();
    if (!stepper_ || !replays || length_ > room_) make_room();
    if (replays) {
      if (!stepper_) stepper_.emplace(model_, inputs, std::exchange(cached_, {}));
      return stepper_->step(inputs)[0];
    }
    // The old cache is let go before anything runs, so the new one takes over its memory.
    inputs.insert(inputs.end(), cached_.begin(), cached_.end());
    const Tensors outputs = model_.call(inputs);
    cached_.assign(outputs.begin() + 1, outputs.end());
    return outputs[0];
  }

  void make_room() {
    torshq::KeyValueCache cache(stepper_ ? stepper_->state() : cached_);
    stepper_.reset();
    cache.reserve(length_);
    room_ = cache.capacity();
    cached_ = cache.tensors();
  }

  Module& model_;
  std::int64_t capacity_, batch_, length_ = 0, room_ = 0;
  Tensors cached_;  // unless the stepper has them
  std::optional<torshq::Stepper> stepper_;
};

// Draws from the `top_k` likeliest tokens. At temperature 0 it takes the likeliest.
class Sampler {
 public:
  Sampler(float temperature, std::int64_t top_k, std::uint64_t seed)
      : temperature_(temperature), top_k_(temperature > 0 ? static_cast<std::size_t>(top_k) : 1), random_(seed) {}

  std::int64_t operator()(const std::vector<float>& logits) {
    // The likeliest so far, as a heap with the least of them on top. Of equals, the earlier token wins.
    using Entry = std::pair<float, std::int64_t>;
    std::priority_queue<Entry, std::vector<Entry>, std::greater<>> kept;
    float bar = -HUGE_VALF;
    for (std::size_t token = 0; token < logits.size(); ++token) {
      if (logits[token] <= bar) continue;
      if (!std::isfinite(logits[token])) throw Error("the model gave a logit that is NaN or infinite");
      kept.emplace(logits[token], -static_cast<std::int64_t>(token));
      if (kept.size() > top_k_) kept.pop();
      if (kept.size() == top_k_) bar = kept.top().first;
    }
    // The largest logit after Gumbel noise is a draw from the softmax.
    std::pair<double, std::int64_t> best(-HUGE_VAL, 0);
    for (; !kept.empty(); kept.pop()) {
      const double uniform = (static_cast<double>(random_() >> 12U) + 0.5) * 0x1p-52;
      best = std::max(best, {kept.top().first - temperature_ * std::log(-std::log(uniform)), kept.top().second});
    }
    return -best.second;
  }

 private:
  float temperature_;
  std::size_t top_k_;
  std::mt19937_64 random_;
};

// Gives up to `count` new tokens to `accept`, which returns whether to go on.
inline void generate(Module& model, const Decoder& config, const Tokens& prompt, std::int64_t count, Sampler sampler,
                     const std::function<bool(std::int64_t)>& accept) {
  Sequence sequence(model, config, static_cast<std::int64_t>(prompt.size()) + count - 1);
  for (Tokens unread = prompt; count > 0; --count) {
    unread = {sampler(sequence.extend(unread))};
    if (!accept(unread[0])) return;
  }
}

}  // namespace language
