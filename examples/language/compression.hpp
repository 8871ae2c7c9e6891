// Compresses tokens with the model's own predictions and an arithmetic coder. One differing bit in a prediction would
// garble all that follows, so it works only because a quantized model has the same bits everywhere.
#pragma once
#include <algorithm>

#include "inference.hpp"

namespace language {

// The range of 32-bit codes that are still possible. The packer and the unpacker narrow it in step.
class CodeRange {
 public:
  static constexpr std::uint64_t kHalf = std::uint64_t{1} << 31U, kQuarter = kHalf / 2;

  // Gives each token a share of at least 1 in about 2^24. Token i has [bounds[i], bounds[i + 1]).
  void predict(const Tensor& logits) {
    bounds_ = {0};
    for (const float probability : softmax(logits, -1).to_vector()) {
      if (!(probability >= 0)) throw Error("the model gave a logit that is NaN or infinite");
      bounds_.push_back(bounds_.back() + 1 + static_cast<std::uint64_t>(probability * 0x1p24F));
    }
  }

  std::int64_t token_at(std::uint64_t code) const {
    const std::uint64_t place = ((code - low_ + 1) * bounds_.back() - 1) / size_;
    return std::upper_bound(bounds_.begin(), bounds_.end(), place) - bounds_.begin() - 1;
  }

  // Keeps the token's share, and then doubles the range for as long as it lies within the lower, the upper or the
  // middle half of all codes. Each time, doubled(start of that half) is called.
  template <class Doubled>
  void narrow(std::int64_t token, const Doubled& doubled) {
    const auto edge = [&](std::int64_t at) {
      return size_ * bounds_.at(static_cast<std::size_t>(at)) / bounds_.back();
    };
    const std::uint64_t first = edge(token), end = edge(token + 1);
    low_ += first;
    size_ = end - first;
    for (;; size_ *= 2) {
      const std::uint64_t start = low_ >= kHalf ? kHalf : low_ >= kQuarter && low_ + size_ > kHalf ? kQuarter : 0;
      if (low_ + size_ > start + kHalf) return;
      low_ = 2 * (low_ - start);
      doubled(start);
    }
  }

  std::uint64_t low() const { return low_; }

 private:
  std::vector<std::uint64_t> bounds_;
  std::uint64_t low_ = 0, size_ = 2 * kHalf;
};

// The model starts afresh, from the token `start`, after this many.
inline std::int64_t packing_window(const Decoder& config) { return std::min<std::int64_t>(config.context, 512); }

inline std::uint32_t checksum_of(const Tokens& tokens) {
  std::uint32_t sum = 0x811C9DC5;
  for (const std::int64_t token : tokens) sum = (sum ^ static_cast<std::uint32_t>(token)) * 0x1000193U;
  return sum;
}

// The count and the checksum in 32 bits each, and then the code. The model takes each window at once.
inline std::string pack(Module& model, const Decoder& config, std::int64_t start, const Tokens& tokens) {
  if (tokens.size() > UINT32_MAX) throw Error("the text has too many tokens to pack");
  std::string bytes;
  std::size_t written = 0, undecided = 0;
  const auto put = [&](bool bit) {
    if (written % 8 == 0) bytes += '\0';
    bytes.back() = static_cast<char>(bytes.back() | (bit ? 0x80 >> written % 8 : 0));
    ++written;
  };
  // Each doubling of the middle half stands for the opposite of the next bit that is known.
  const auto settle = [&](bool bit) {
    for (put(bit); undecided > 0; --undecided) put(!bit);
  };
  const std::uint64_t header = std::uint64_t{tokens.size()} << 32U | checksum_of(tokens);
  for (unsigned bit = 64; bit-- > 0;) put((header >> bit & 1U) != 0);

  CodeRange range;
  for (auto next = tokens.begin(); next != tokens.end();) {
    const std::int64_t length = std::min<std::int64_t>(packing_window(config), tokens.end() - next);
    Tokens seen = {start};
    seen.insert(seen.end(), next, next + length - 1);
    for (const Tensor& logits : unbind(select(model(torshq::index_tensor(seen, {1, length}, model.device())), 0, 0))) {
      range.predict(logits);
      range.narrow(*next++, [&](std::uint64_t half) {
        if (half != CodeRange::kQuarter) return settle(half != 0);
        ++undecided;
      });
    }
  }
  ++undecided;
  settle(range.low() >= CodeRange::kQuarter);
  return bytes;
}

// The model takes one token at a time, with a cache.
inline Tokens unpack(Module& model, const Decoder& config, std::int64_t start, std::string_view bytes) {
  constexpr const char* kMismatch = "it is damaged, or was not packed with this model";
  std::size_t taken = 0;
  // The unpacker reads up to 32 bits further than the packer wrote.
  const auto take = [&](int count) {
    std::uint64_t bits = 0;
    for (; count > 0; --count, ++taken) {
      if (taken >= 8 * bytes.size() + 32) throw Error(kMismatch);
      const unsigned byte = taken / 8 < bytes.size() ? static_cast<unsigned char>(bytes[taken / 8]) : 0U;
      bits = bits << 1U | (byte >> (7 - taken % 8) & 1U);
    }
    return bits;
  };
  const std::uint64_t count = take(32), checksum = take(32);
  std::uint64_t code = take(32);

  CodeRange range;
  Tokens tokens;
  while (tokens.size() < count) {
    const std::int64_t length = std::min(packing_window(config), static_cast<std::int64_t>(count - tokens.size()));
    Sequence sequence(model, config, length);
    for (std::int64_t place = 0; place < length; ++place) {
      range.predict(torshq::tensor(sequence.extend({place == 0 ? start : tokens.back()}), {config.vocabulary}));
      tokens.push_back(range.token_at(code));
      range.narrow(tokens.back(), [&](std::uint64_t half) { code = 2 * (code - half) + take(1); });
    }
  }
  if (checksum_of(tokens) != checksum) throw Error(kMismatch);
  return tokens;
}

}  // namespace language
