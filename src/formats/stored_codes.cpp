#include "formats/stored_codes.hpp"

#include <algorithm>

#include "kernels/levels.hpp"
#include "ops/shape/creation.hpp"

namespace torshq::detail {
namespace {

// Calls visit(first, end, multiple, offset) for each group of the codes.
template <class Visit>
void for_each_stored_group(const StoredCodes& stored, const Visit& visit) {
  const auto depth = static_cast<std::size_t>(stored.depth),
             size = static_cast<std::size_t>(stored.scheme.group_size());
  std::size_t group = 0;
  for (std::size_t row = 0; row < stored.codes.size(); row += depth) {
    for (std::size_t first = row; first < row + depth; first += size, ++group) {
      visit(first, std::min(first + size, row + depth),
            stored.multiples.empty() ? LevelNumbers::kWhole : int{stored.multiples[group]},
            stored.offsets.empty() ? 0 : int{stored.offsets[group]});
    }
  }
}

}  // namespace

StoredCodes::StoredCodes(const Scheme& format, std::int64_t row_count, std::int64_t row_length)
    : scheme(format), rows(row_count), depth(row_length), codes(static_cast<std::size_t>(rows * depth)) {
  if (is_nested(scheme)) multiples.resize(static_cast<std::size_t>(rows * groups()));
  if (has_offsets(scheme)) offsets.resize(multiples.size());
  scales.resize(static_cast<std::size_t>(scales_shape().numel()));
}

StoredCodes::StoredCodes(const WeightCodes& widened)
    : scheme(widened.stored),
      rows(widened.codes.size(0)),
      depth(widened.codes.size(1)),
      codes(widened.codes.to_vector<std::int8_t>()),
      scales(widened.scales.to_vector()) {
  if (is_nested(scheme)) multiples = widened.multiples.to_vector<std::int8_t>();
  if (has_offsets(scheme)) offsets = widened.offsets.to_vector<std::int8_t>();
  if (!NumberFormat::of(scheme).levels.uneven) return;
  const auto numbers = std::make_unique<LevelNumbers>(scheme.bits());
  const int least = scheme.qmin();
  for_each_stored_group(*this, [&](std::size_t first, std::size_t end, int multiple, int offset) {
    for (std::size_t at = first; at < end; ++at)
      codes[at] = static_cast<std::int8_t>(numbers->of(codes[at], multiple, offset) + least);
  });
}

WeightCodes StoredCodes::widened(Device device) const {
  const bool uneven = NumberFormat::of(scheme).levels.uneven;
  WeightCodes plain{uneven ? 8 : scheme.bits(),
                    multiples.empty() ? scheme.group_size() : 0,
                    {},
                    tensor(scales, scales_shape(), device),
                    {},
                    scheme};
  if (!multiples.empty()) plain.multiples = from_memory(multiples.data(), {rows, groups()}, DType::i8);
  if (!offsets.empty()) plain.offsets = from_memory(offsets.data(), {rows, groups()}, DType::i8);
  const auto values = std::make_shared<std::vector<std::int8_t>>(codes);
  if (uneven) {
    const std::int8_t* const levels = uneven_levels(scheme.bits()) - scheme.qmin();
    for_each_stored_group(*this,
                          [&, value = values->data()](std::size_t first, std::size_t end, int multiple, int offset) {
                            for (std::size_t at = first; at < end; ++at)
                              value[at] = wrapped_byte(multiplied_level(levels[value[at]], multiple) + offset);
                          });
  }
  plain.codes = wrap_memory(values->data(), {rows, depth}, DType::i8, values).to(device);
  return plain;
}

}  // namespace torshq::detail
