#include "formats/number_format.hpp"

#include <iterator>

#include "base/shape.hpp"
#include "kernels/levels.hpp"

namespace torshq::detail {
namespace {

using FormatCodes = Scheme::Codes;
using ScaleRule = NumberFormat::ScaleRule;

constexpr NumberFormat::Levels kNoLevels = {FormatCodes::none, nullptr, nullptr};
constexpr NumberFormat::Levels kFromZero = {FormatCodes::affine, [](int) { return 0; },
                                            [](int bits) { return (1 << bits) - 1; }};
// Without -128, which has no opposite in a byte.
constexpr NumberFormat::Levels kAboutZero = {FormatCodes::symmetric,
                                             [](int bits) { return bits == 8 ? -127 : -(1 << (bits - 1)); },
                                             [](int bits) { return (1 << (bits - 1)) - 1; }};
constexpr NumberFormat::Levels kUneven = {FormatCodes::symmetric, kAboutZero.least, kAboutZero.greatest, true};
constexpr NumberFormat::Levels kSignsAndZero = {FormatCodes::ternary, [](int) { return -1; }, [](int) { return 1; }};
constexpr NumberFormat::Levels kSignsAlone = {FormatCodes::binary, kSignsAndZero.least, kSignsAndZero.greatest};

constexpr Scheme::Granularity kPerTensor = Scheme::Granularity::tensor, kPerChannel = Scheme::Granularity::channel,
                              kPerGroup = Scheme::Granularity::group;
constexpr CodePacking kBitFields = {packed_code_bytes, pack_code_bits, unpack_code_bits};

// clang-format off
constexpr NumberFormat kNumberFormats[] = {
    {"", "float32", "", 32, 32, kNoLevels,
     {kPerTensor, ScaleRule::range, DType::f32, false}, nullptr, {0, DType::f32}, 0},
    {"per_tensor_affine", "", "tensor affine", 1, 8, kFromZero,
     {kPerTensor, ScaleRule::range, DType::f32, true}, &kBitFields, {0, DType::u8}, 4},
    {"per_tensor_affine", "", "tensor affine", 9, 16, kFromZero,  // for inputs alone, so it has no packing
     {kPerTensor, ScaleRule::range, DType::f32, true}, nullptr, {0, DType::i32}, 0},
    {"per_tensor_symmetric", "", "tensor", 9, 16, kAboutZero,
     {kPerTensor, ScaleRule::range, DType::f32, false}, nullptr, {0, DType::i32}, 0},
    {"per_tensor_symmetric", "", "tensor", 2, 8, kAboutZero,
     {kPerTensor, ScaleRule::range, DType::f32, false}, &kBitFields, {8, DType::u8}, 4},
    {"per_tensor_symmetric", "", "tensor", 1, 1, kSignsAlone,
     {kPerTensor, ScaleRule::mean_magnitude, DType::f32, false}, &kBitFields, {0, {}}, 4},
    {"per_channel_affine", "", "channel affine", 1, 8, kFromZero,
     {kPerChannel, ScaleRule::range, DType::f32, true}, &kBitFields, {0, {}}, 4},
    {"per_channel_symmetric", "", "channel", 2, 8, kAboutZero,
     {kPerChannel, ScaleRule::range, DType::f32, false}, &kBitFields, {8, {}}, 4},
    {"per_group", "", "group", 2, 8, kAboutZero,
     {kPerGroup, ScaleRule::range, DType::f32, false}, &kBitFields, {8, {}}, 4},
    {"per_group", "", "group", 1, 1, kSignsAlone,
     {kPerGroup, ScaleRule::mean_magnitude, DType::f32, false}, &kBitFields, {0, {}}, 4},
    {"signed_groups", "", "signed", 2, 8, kAboutZero,
     {kPerGroup, ScaleRule::searched, DType::f16, false}, &kBitFields, {0, {}}, 4},
    {"uneven_groups", "", "uneven", 2, 6, kUneven,
     {kPerGroup, ScaleRule::searched, DType::f16, false}, &kBitFields, {0, {}}, 0},
    {"nested_groups", "", "nested", 2, 6, kUneven,
     {kPerGroup, ScaleRule::searched, DType::f32, false, true}, &kBitFields, {0, {}}, 0},
    {"offset_groups", "", "offset", 2, 6, kUneven,
     {kPerGroup, ScaleRule::searched, DType::f32, false, true, true}, &kBitFields, {0, {}}, 0},
    {"", "ternary", "", 2, 2, kSignsAndZero,
     {kPerChannel, ScaleRule::kept_magnitude, DType::f32, false}, &kBitFields, {0, {}}, 4},
    {"per_channel_symmetric", "binary", "", 1, 1, kSignsAlone,
     {kPerChannel, ScaleRule::mean_magnitude, DType::f32, false}, &kBitFields, {0, {}}, 4},
};
// clang-format on

}  // namespace

Span<NumberFormat> NumberFormat::all() { return {kNumberFormats, std::size(kNumberFormats)}; }

std::int64_t scheme_bytes(const Scheme& scheme, std::int64_t rows, std::int64_t depth) {
  const NumberFormat& format = NumberFormat::of(scheme);
  const auto each = static_cast<std::int64_t>(dtype_size(format.scales.type)) + (format.scales.zero_points ? 1 : 0);
  const std::int64_t channels = format.scales.granularity == kPerTensor ? 1 : rows;
  const std::int64_t groups = format.has_groups() ? rows * divide_up(depth, scheme.group_size()) : channels;
  return format.packing->bytes(rows * depth, scheme.bits()) + (format.scales.offsets ? groups : 0) +
         (format.scales.nested ? rows * each + format.packing->bytes(groups, kMultipleBits) : groups * each);
}

}  // namespace torshq::detail
