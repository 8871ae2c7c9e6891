#include "formats/number_format.hpp"

#include <algorithm>

#include "io/tensor_files.hpp"
#include "quant/models.hpp"
#include "support/temporary_folder.hpp"

namespace torshq::testing {
namespace {

using detail::NumberFormat;

std::vector<Scheme> every_row_at_every_width() {
  std::vector<Scheme> schemes;
  for (const NumberFormat& format : NumberFormat::all()) {
    for (int bits = format.fewest_bits; bits <= format.most_bits; ++bits) {
      schemes.push_back(format.scheme(bits, format.has_groups() ? 5 : 0));
    }
  }
  return schemes;
}

TEST_CASE("every format has a name of its own, which parses back") {
  for (const Scheme& scheme : every_row_at_every_width()) {
    CAPTURE(scheme.name());
    CHECK(Scheme::parse(scheme.name()) == scheme);
  }
  CHECK(Scheme::per_channel_symmetric(1) == Scheme::binary());
  CHECK_FAILS_WITH(Scheme::parse(""),
                   "those are float32, per_tensor_affine(bits), per_tensor_symmetric(bits), per_channel_affine(bits), "
                   "per_channel_symmetric(bits), per_group(bits, size), signed_groups(bits, size), "
                   "uneven_groups(bits, size), nested_groups(bits, size), offset_groups(bits, size), ternary and "
                   "binary");
  for (const char* name : {"(2)", "ternary(2)", "per_group", "per_group(4)", "per_tensor_affine(4, 2)"}) {
    CHECK_FAILS_WITH(Scheme::parse(name), "is not a scheme");
  }
}

TEST_CASE("every format's file holds its levels, in the bytes that its row says") {
  const TemporaryFolder folder;
  const Tensor weight = noise({7, 13});
  for (const Scheme& scheme : every_row_at_every_width()) {
    if (scheme.is_float()) continue;
    CAPTURE(scheme.name());
    const NumberFormat& format = NumberFormat::of(scheme);
    CHECK(scheme.qmin() < scheme.qmax());
    if (scheme.bits() > 8) {
      CHECK_FAILS_WITH(calibrated(linear_layer(weight), noise({2, 13}), {Precision::weight_only(scheme)}),
                       "only inputs");
      continue;
    }
    CHECK(scheme.bits() <= format.exported_bits(scheme.bits()));

    const auto quantized = calibrated(linear_layer(weight), noise({2, 13}), {Precision::weight_only(scheme)});
    quantized->convert();
    quantized->save(folder / "model.safetensors");
    const TensorMap saved = load_tensors(folder / "model.safetensors");
    std::int64_t bytes = 0;
    for (const auto& entry : saved)
      bytes += entry.second.numel() * static_cast<std::int64_t>(dtype_size(entry.second.dtype()));
    const Tensor& scales = saved.at("fc/weight_scale");
    CHECK(scales.dtype() == format.scales.type);
    CHECK((saved.count("fc/weight_zero_point") != 0) == format.scales.zero_points);
    CHECK(bytes == detail::scheme_bytes(scheme, 7, 13));
    CHECK(bytes == static_cast<std::int64_t>(quantized->weight_bytes()));

    const std::vector<std::uint8_t> packed = saved.at("fc/codes").to_vector<std::uint8_t>();
    std::vector<std::int8_t> codes(7 * 13);
    std::vector<std::uint8_t> repacked(packed.size());
    format.packing->unpack(packed.data(), codes.size(), scheme.bits(), codes.data());
    format.packing->pack(codes.data(), codes.size(), scheme.bits(), repacked.data());
    CHECK(repacked == packed);
    // Codes with a zero point are stored about 0, and at one bit as signs.
    const int shift = format.scales.zero_points ? 1 << (scheme.bits() - 1) : 0;
    const int stretch = format.scales.zero_points && scheme.bits() == 1 ? 2 : 1;
    CHECK(*std::min_element(codes.begin(), codes.end()) >= scheme.qmin() * stretch - shift);
    CHECK(*std::max_element(codes.begin(), codes.end()) <= scheme.qmax() * stretch - shift);
  }
}

TEST_CASE("a format serves as an input exactly if its row names a kernel") {
  for (const Scheme& scheme : every_row_at_every_width()) {
    CAPTURE(scheme.name());
    const auto calibrate = [&] {
      return calibrated(linear_layer(noise({3, 4})), noise({2, 4}), {{Scheme::ternary(), scheme}});
    };
    if (NumberFormat::of(scheme).kernels.input) {
      CHECK((*calibrate())(noise({2, 4})).shape() == Shape{2, 3});
    } else {
      CHECK_FAILS_WITH(calibrate(), "activations cannot be");
    }
  }
}

}  // namespace
}  // namespace torshq::testing
