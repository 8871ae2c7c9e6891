#include "cpu/integer/packed_weights.hpp"

#include <cstring>
#include <optional>

#include "base/error.hpp"
#include "cpu/core_kernels.hpp"
#include "kernels/levels.hpp"

namespace torshq::detail {
namespace {

// Where a level's number lies among its run's units, from its row's first byte in them.
struct LevelPlace {
  LevelPlace(int level_bits, int column)
      : low_bits(level_field_bits(level_bits)),
        quad(column / 4),
        field(quad * low_bits / 8 * kUnitBytes + column % 4),
        shift(quad * low_bits % 8),
        lane(column % 4) {}
  int plane(int bit) const { return bit * kUnitBytes + lane; }

  int low_bits, quad, field, shift, lane;
};

}  // namespace

PackedLayout::PackedLayout(const CodeMatrix& matrix)
    : rows(matrix.rows),
      depth(matrix.depth),
      panels(divide_up(rows, kPanelRows)),
      bits(matrix.bits <= 2 ? matrix.bits : (matrix.bits <= 4 ? 4 : 8)),
      grouped(matrix.group_size != 0),
      level_bits(matrix.level_bits),
      level_group(matrix.level_group),
      level_offsets(matrix.level_offsets),
      groups(matrix.scales_per_row()),
      group_depth(grouped ? std::min<std::int64_t>(matrix.group_size, depth) : depth) {
  if (matrix.bits < 1 || matrix.bits > 8) fail("pack_weights: codes have 1 to 8 bits, not ", matrix.bits);
  short_sums = grouped && group_depth * field_offset() <= INT16_MAX;
  group_quads = divide_up(group_depth, 4);
  spans_per_group = std::max<std::int64_t>(1, divide_up(group_quads, kSpanQuads));
  quads = groups == 0 ? 0 : (groups - 1) * group_quads + quads_of(groups - 1);
  units = divide_up(quads, fields());
  codes_stride = units * kUnitBytes;
  scales_stride = groups * kPanelRows * 4;
  sums_stride = groups * spans_per_group * span_bytes();
  stored_stride = level_bits != 0 ? codes_stride / 8 * level_bits : codes_stride;
  multiples_stride = level_bits != 0 ? depth / kLevelRun * multiples_step() : 0;
  scales_at = panels * stored_stride;
  sums_at = scales_at + panels * scales_stride;
  zeros_at = sums_at + panels * sums_stride;
  traits_at = zeros_at + (grouped ? 0 : panels * kPanelRows);
  multiples_at = traits_at + panels;
  bytes = multiples_at + panels * multiples_stride;
}

CodePanels::CodePanels(const PackedLayout& whole, const std::uint8_t* packed, std::int64_t first, int how_many)
    : layout(&whole),
      count(how_many),
      codes(packed + first * whole.stored_stride),
      scales(packed + whole.scales_at + first * whole.scales_stride),
      sums(packed + whole.sums_at + first * whole.sums_stride),
      traits(packed + whole.traits_at + first),
      zeros(whole.grouped ? nullptr
                          : reinterpret_cast<const std::int8_t*>(packed + whole.zeros_at) + first * kPanelRows),
      multiples(reinterpret_cast<const std::int8_t*>(packed + whole.multiples_at) + first * whole.multiples_stride) {}

float CodePanels::scale(std::int64_t row, std::int64_t group) const {
  float value = 0;
  std::memcpy(&value, scales + row / kPanelRows * layout->scales_stride + (group * kPanelRows + row % kPanelRows) * 4,
              4);
  return value;
}

void CodePanels::read_row(std::int64_t row, std::int8_t* target) const {
  constexpr std::uint32_t kEachByte = 0x01010101U;
  constexpr std::uint32_t kSigns = 0x80U * kEachByte;
  const int bits = layout->bits;
  const std::uint32_t mask = ((1U << bits) - 1) * kEachByte;
  const std::uint32_t offset = static_cast<std::uint32_t>(layout->field_offset()) * kEachByte;
  const std::uint8_t* unit = codes + row / kPanelRows * layout->stored_stride + row % kPanelRows * 4;
  if (layout->level_bits != 0) {
    const std::int8_t* const levels = uneven_levels(layout->level_bits);
    const std::int8_t* multiple = multiples + row / kPanelRows * layout->multiples_stride + row % kPanelRows;
    const int level_bits = layout->level_bits;
    for (const std::int8_t* const end = target + layout->depth; target != end;
         multiple += layout->multiples_step(), unit += level_bits * kUnitBytes) {
      const int added = layout->level_offsets ? multiple[kPanelRows] : 0;
      for (int column = 0; column < kLevelRun; ++column) {
        const LevelPlace place(level_bits, column);
        int number = unit[place.field] >> place.shift & ((1 << place.low_bits) - 1);
        for (int bit = place.low_bits; bit < level_bits; ++bit)
          number |= (unit[place.plane(bit)] >> place.quad & 1) << bit;
        *target++ = wrapped_byte(multiplied_level(levels[number], *multiple) + added);
      }
    }
    return;
  }
  int shift = 0;
  for (std::int64_t group = 0; group < layout->groups; ++group) {
    std::int8_t* next = target + group * layout->group_depth;
    for (std::int64_t left = layout->quads_of(group); left > 0; --left, next += 4) {
      std::uint32_t quad = 0;
      std::memcpy(&quad, unit, 4);
      if (bits < 8) {
        quad = ((quad >> shift) & mask) << (bits == 1 ? 1 : 0);
        quad = ((quad | kSigns) - offset) ^ kSigns;  // no borrow crosses a byte
      }
      std::memcpy(next, &quad, 4);
      shift = (shift + bits) % 8;
      if (shift == 0) unit += kUnitBytes;
    }
  }
}

namespace {

// Splits `count` items of `bytes_each` into runs that are worth a thread's while.
void for_each_share_of_codes(const Team& team, std::int64_t count, std::int64_t bytes_each,
                             FunctionRef<void(std::int64_t, Scratch&)> item) {
  const std::int64_t share = divide_up(std::int64_t{1} << 16, bytes_each + 1);
  team.run(divide_up(count, share), [&](std::int64_t task, Scratch& scratch) {
    for (std::int64_t index = task * share; index < std::min(count, (task + 1) * share); ++index) {
      const Scratch::Frame frame(scratch);
      item(index, scratch);
    }
  });
}

// Packs one panel. The loops over a unit have a fixed length so that compilers vectorize them unasked.
class PanelPacker {
 public:
  PanelPacker(const CodeMatrix& matrix, const PackedLayout& layout, const KernelCall& call, std::int64_t panel)
      : layout_(layout),
        bits_(matrix.bits),
        panel_(panel),
        first_row_(panel * kPanelRows),
        rows_(std::min<std::int64_t>(kPanelRows, layout.rows - first_row_)),
        codes_(call.inputs[PackWeights::kCodes].as<const std::int8_t>() + first_row_ * layout.depth),
        call_(call),
        packed_(call.outputs[0].as<std::uint8_t>()) {}

  // `numbers` is null without levels.
  void pack(const LevelNumbers* numbers, Scratch& scratch) {
    std::uint8_t* target = packed_ + panel_ * layout_.stored_stride;
    const std::int64_t staged_bytes = layout_.codes_stride * layout_.fields();
    std::int8_t* staged = layout_.bits == 8 && numbers == nullptr ? reinterpret_cast<std::int8_t*>(target)
                                                                  : scratch.take<std::int8_t>(staged_bytes);
    if (rows_ < kPanelRows || layout_.depth != staged_bytes / kPanelRows) std::fill_n(staged, staged_bytes, 0);
    if (bits_ < 8) check_codes();
    if (!layout_.grouped) write_zeros();
    write_scales();
    for (std::int64_t group = 0; group < layout_.groups; ++group) {
      std::int8_t* quads = staged + group * layout_.group_quads * kUnitBytes;
      interleave(group, quads);
      for (std::int64_t span = 0; span < layout_.spans_per_group; ++span) write_sums(group, span, quads);
    }
    if (layout_.bits < 8) narrow(staged, target);
    if (numbers != nullptr) write_levels(*numbers, target);
    packed_[layout_.traits_at + panel_] = traits_;
  }

 private:
  // Zero exactly for the codes that fit.
  std::uint8_t excess(std::int8_t code) const {
    const auto mask = static_cast<std::uint8_t>(bits_ == 1 ? 0xFD : 0xFF << bits_);
    return static_cast<std::uint8_t>(code + (1 << (bits_ - 1))) & mask;
  }

  void check_codes() const {
    const std::int64_t count = rows_ * layout_.depth;
    std::int64_t index = 0;
    for (; index + 256 <= count; index += 256) {
      std::uint8_t any = 0;
      for (int next = 0; next < 256; ++next) any |= excess(codes_[index + next]);
      if (any != 0) break;
    }
    for (; index < count; ++index) {
      if (excess(codes_[index]) == 0) continue;
      fail("pack_weights: ", int{codes_[index]}, " at row ", first_row_ + index / layout_.depth, ", column ",
           index % layout_.depth, " is not a ", bits_, "-bit code");
    }
  }

  void write_zeros() {
    const float* given = call_.inputs[PackWeights::kZeros].as<const float>();
    for (std::int64_t row = 0; given != nullptr && row < rows_; ++row) {
      const float zero = given[first_row_ + row];
      if (!(zero >= -128 && zero <= 127) || zero != static_cast<float>(static_cast<int>(zero))) {
        fail("pack_weights: the zero point of row ", first_row_ + row, " is ", zero,
             ", not a whole number in [-128, 127]");
      }
      zeros_[row] = static_cast<std::int8_t>(zero);
      if (zero != 0) traits_ |= PackedLayout::kHasZeros;
    }
    std::memcpy(packed_ + layout_.zeros_at + first_row_, zeros_, kPanelRows);
  }

  void write_scales() const {
    const float* given = call_.inputs[PackWeights::kScales].as<const float>() + first_row_ * layout_.groups;
    std::uint8_t* target = packed_ + layout_.scales_at + panel_ * layout_.scales_stride;
    for (std::int64_t group = 0; group < layout_.groups; ++group) {
      float scales[kPanelRows] = {};
      for (std::int64_t row = 0; row < rows_; ++row) scales[row] = given[row * layout_.groups + group];
      std::memcpy(target + group * kPanelRows * 4, scales, sizeof scales);
    }
  }

  void interleave(std::int64_t group, std::int8_t* target) const {
    constexpr std::int64_t kStretch = 256;  // codes of each row at a time, so that the target stays in cache
    const std::int64_t depth = layout_.depth_of(group);
    for (std::int64_t first = 0; first < depth; first += kStretch) {
      for (std::int64_t row = 0; row < rows_; ++row) {
        const std::int8_t* source = codes_ + row * layout_.depth + group * layout_.group_depth + first;
        std::int8_t* next = target + first * kPanelRows + row * 4;
        std::int64_t left = std::min(kStretch, depth - first);
        for (; left >= 16; left -= 16, source += 16, next += 4 * kUnitBytes) {
          std::memcpy(next, source, 4);
          std::memcpy(next + kUnitBytes, source + 4, 4);
          std::memcpy(next + 2 * kUnitBytes, source + 8, 4);
          std::memcpy(next + 3 * kUnitBytes, source + 12, 4);
        }
        for (std::int64_t index = 0; index < left; ++index) next[index / 4 * kUnitBytes + index % 4] = source[index];
      }
    }
  }

  // Adds each row's codes in up to 64 quads to `sums`, and notes any pair that could saturate.
  void inspect(const std::int8_t* quads, std::int64_t count, std::int32_t* sums) {
    constexpr int kPairs = kUnitBytes / 2;
    std::int16_t totals[kPairs] = {};
    std::int16_t largest[kPairs] = {};
    for (; count > 0; --count, quads += kUnitBytes) {
      std::int16_t both[kPairs];
      std::memcpy(both, quads, kUnitBytes);
      for (int index = 0; index < kPairs; ++index) {
        const auto pair = static_cast<std::int16_t>((both[index] >> 8) + ((both[index] & 0xFF) ^ 0x80) - 0x80);
        totals[index] = static_cast<std::int16_t>(totals[index] + pair);
        largest[index] = std::max(largest[index], std::max(pair, static_cast<std::int16_t>(-pair)));
      }
    }
    std::int16_t worst = 0;
    for (const std::int16_t pair : largest) worst = std::max(worst, pair);
    if (worst > 128) traits_ |= PackedLayout::kPairsOverflow;
    for (std::int64_t row = 0; row < kPanelRows; ++row) sums[row] += totals[2 * row] + totals[2 * row + 1];
  }

  void write_sums(std::int64_t group, std::int64_t span, const std::int8_t* quads) {
    const std::int64_t first = span * kSpanQuads;
    const std::int64_t depth = std::clamp<std::int64_t>(layout_.depth_of(group) - 4 * first, 0, 4 * kSpanQuads);
    const std::int64_t count = divide_up(depth, 4);
    std::int32_t sums[kPanelRows];
    for (int row = 0; row < kPanelRows; ++row) sums[row] = -zeros_[row] * static_cast<std::int32_t>(depth);
    for (std::int64_t done = 0; done < count; done += 64) {
      inspect(quads + (first + done) * kUnitBytes, std::min<std::int64_t>(64, count - done), sums);
    }
    std::uint8_t* target = packed_ + layout_.sums_at + panel_ * layout_.sums_stride +
                           (group * layout_.spans_per_group + span) * layout_.span_bytes();
    if (layout_.short_sums) {
      std::int16_t shorts[kPanelRows];
      for (int row = 0; row < kPanelRows; ++row) shorts[row] = static_cast<std::int16_t>(sums[row]);
      std::memcpy(target, shorts, sizeof shorts);
    } else {
      std::memcpy(target, sums, sizeof sums);
    }
  }

  void narrow(const std::int8_t* staged, std::uint8_t* target) const {
    constexpr std::uint64_t kEachByte = 0x0101010101010101ULL;
    const int bits = layout_.bits;
    // A two's complement field with its top bit flipped is the unsigned one. At one bit, 0xFF and 0x01 differ in bit 1.
    const int skipped = bits == 1 ? 1 : 0;
    const std::uint64_t mask = ((1U << bits) - 1) * kEachByte;
    const std::uint64_t flip = static_cast<std::uint64_t>(layout_.field_offset()) * kEachByte;
    for (std::int64_t unit = 0; unit < layout_.units; ++unit, target += kUnitBytes) {
      std::uint64_t fields[8] = {};
      for (int shift = 0; shift < 8; shift += bits, staged += kUnitBytes) {
        std::uint64_t codes[8];
        std::memcpy(codes, staged, kUnitBytes);
        for (int word = 0; word < 8; ++word) fields[word] |= (((codes[word] >> skipped) & mask) ^ flip) << shift;
      }
      std::memcpy(target, fields, kUnitBytes);
    }
  }

  // Rows beyond the last have the multiple 0, and so are zeros.
  void write_levels(const LevelNumbers& numbers, std::uint8_t* target) const {
    const std::int64_t groups = layout_.depth / layout_.level_group;
    const int level_bits = layout_.level_bits;
    std::uint8_t* const multiples = packed_ + layout_.multiples_at + panel_ * layout_.multiples_stride;
    std::fill_n(multiples, layout_.multiples_stride, std::uint8_t{0});
    std::fill_n(target, layout_.stored_stride, std::uint8_t{0});
    for (std::int64_t row = 0; row < rows_; ++row) {
      for (std::int64_t run = 0; run < layout_.depth / kLevelRun; ++run) {
        const std::int64_t group = (first_row_ + row) * groups + run * kLevelRun / layout_.level_group;
        const auto given = [&](PackWeights::Input input) {
          return int{call_.inputs[input].as<const std::int8_t>()[group]};
        };
        const int multiple = given(PackWeights::kMultiples),
                  offset = layout_.level_offsets ? given(PackWeights::kOffsets) : 0;
        std::uint8_t* const own = multiples + run * layout_.multiples_step() + row;
        own[0] = static_cast<std::uint8_t>(multiple);
        if (layout_.level_offsets) own[kPanelRows] = static_cast<std::uint8_t>(offset);
        std::uint8_t* const units = target + run * level_bits * kUnitBytes + row * 4;
        for (int column = 0; column < kLevelRun; ++column) {
          const std::int64_t at = run * kLevelRun + column;
          const int number = numbers.of(codes_[row * layout_.depth + at], multiple, offset);
          if (number == LevelNumbers::kNone)
            fail("pack_weights: column ", at, " of row ", first_row_ + row, " is no level");
          const LevelPlace place(level_bits, column);
          units[place.field] |= static_cast<std::uint8_t>((number & ((1 << place.low_bits) - 1)) << place.shift);
          for (int bit = place.low_bits; bit < level_bits; ++bit)
            units[place.plane(bit)] |= static_cast<std::uint8_t>((number >> bit & 1) << place.quad);
        }
      }
    }
  }

  const PackedLayout& layout_;
  int bits_;
  std::int64_t panel_, first_row_, rows_;
  const std::int8_t* codes_;
  const KernelCall& call_;
  std::uint8_t* packed_;
  std::int8_t zeros_[kPanelRows] = {};
  std::uint8_t traits_ = 0;
};

std::int64_t row_to_unpack(const Operand& indices, std::int64_t position, std::int64_t rows) {
  if (!indices.present()) return position;
  const std::int64_t row = indices.dtype == DType::i64 ? indices.as<const std::int64_t>()[position]
                                                       : indices.as<const std::int32_t>()[position];
  if (row < 0 || row >= rows) fail("unpack_weights: index ", row, " is out of range for ", rows, " rows");
  return row;
}

void write_code_values(const std::int8_t* codes, std::int64_t count, int zero, float scale, float* values) {
  std::int64_t index = 0;
  for (; index + 16 <= count; index += 16) {
    std::int8_t block[16];  // a copy cannot alias the values, so this loop is vectorized
    std::memcpy(block, codes + index, sizeof block);
    for (int next = 0; next < 16; ++next) values[index + next] = static_cast<float>(block[next] - zero) * scale;
  }
  for (; index < count; ++index) values[index] = static_cast<float>(codes[index] - zero) * scale;
}

void unpack_one_row(const CodePanels& all, std::int64_t row, Span<Operand> outputs, std::int64_t position,
                    Scratch& scratch) {
  const PackedLayout& layout = *all.layout;
  auto* const codes = outputs[UnpackWeights::kCodes].as<std::int8_t>();
  auto* const values = outputs[UnpackWeights::kValues].as<float>();
  auto* const scales = outputs[UnpackWeights::kScales].as<float>();
  auto* const zeros = outputs[UnpackWeights::kZeros].as<float>();
  auto* const read = scratch.take<std::int8_t>(layout.depth + 3);
  if (codes != nullptr || values != nullptr) all.read_row(row, read);
  if (codes != nullptr) std::copy_n(read, layout.depth, codes + position * layout.depth);
  if (zeros != nullptr) zeros[position] = static_cast<float>(all.zero(row));
  for (std::int64_t group = 0; group < layout.groups; ++group) {
    const float scale = all.scale(row, group);
    const std::int64_t first = group * layout.group_depth;
    if (scales != nullptr) scales[position * layout.groups + group] = scale;
    if (values == nullptr) continue;
    write_code_values(read + first, layout.depth_of(group), all.zero(row), scale,
                      values + position * layout.depth + first);
  }
}

}  // namespace

std::size_t cpu_packed_bytes(const CodeMatrix& matrix) { return static_cast<std::size_t>(PackedLayout(matrix).bytes); }

void run_pack_weights(const PackWeights& kernel, const KernelCall& call) {
  const PackedLayout layout(kernel.matrix);
  if (layout.grouped && call.inputs[PackWeights::kZeros].present()) {
    fail("pack_weights: groups of ", kernel.matrix.group_size, " cannot have zero points");
  }
  std::optional<LevelNumbers> numbers;
  if (layout.level_bits != 0) numbers.emplace(layout.level_bits);
  for_each_share_of_codes(
      call.team, layout.panels, kPanelRows * layout.depth, [&](std::int64_t panel, Scratch& scratch) {
        PanelPacker(kernel.matrix, layout, call, panel).pack(numbers ? &*numbers : nullptr, scratch);
      });
}

void run_unpack_weights(const UnpackWeights& kernel, const KernelCall& call) {
  const PackedLayout layout(kernel.matrix);
  const CodePanels all(layout, call.inputs[UnpackWeights::kPacked].as<const std::uint8_t>(), 0,
                       static_cast<int>(layout.panels));
  const Operand& indices = call.inputs[UnpackWeights::kRows];
  const std::int64_t count = indices.present() ? indices.numel() : layout.rows;
  for_each_share_of_codes(call.team, count, layout.depth, [&](std::int64_t position, Scratch& scratch) {
    unpack_one_row(all, row_to_unpack(indices, position, layout.rows), call.outputs, position, scratch);
  });
}

}  // namespace torshq::detail
