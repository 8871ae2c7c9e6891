// The shortcuts that an epilogue takes around a division, against the division itself.
#include <cmath>

#include "cpu/smooth_fit.hpp"
#include "support/map_builder.hpp"

namespace harness {
namespace {

using torshq::detail::Epilogue;

// One times a row of values is those values.
std::vector<Array> finished(const std::vector<float>& values, const Epilogue& epilogue, float scale, float zero) {
  const Shape shape{1, static_cast<std::int64_t>(values.size())};
  const Array one({1, 1}, std::vector<float>{1}, DType::f32), row(shape, values, DType::f32);
  return run(torshq::detail::Matmul{{}, epilogue},
             {{}, {}, {}, {}, vector_of<float>({scale}), vector_of<float>({zero}), one, row},
             {{shape, DType::f32}, {shape, DType::u8}});
}

TEST_CASE("epilogue: a code is that of the true quotient, however near to a tie") {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  for (const float scale : {0.013F, 1.0F / 3, 0.25F, 0x1.fffffep-7F, 7e-31F, 1e-36F, 3e30F}) {
    // Each doubtful value stands among plain ones, so that it alone must call for the division.
    std::vector<float> values;
    const auto add = [&](float value) {
      values.push_back(value);
      values.resize(values.size() + 64, 3 * scale);
    };
    for (int code = -140; code < 270; code += 3) {
      float value = (static_cast<float>(code) + 0.5F) * scale;
      for (int step = 0; step < 6; ++step) value = std::nextafter(value, -kInfinity);
      for (int step = 0; step < 13; ++step) {
        add(value);
        value = std::nextafter(value, kInfinity);
      }
    }
    for (const float far : {kInfinity, 3e38F, 1.3e7F * scale, 5e6F * scale, 7e4F * scale, std::nanf("")})
      add(far), add(-far);
    for (const float zero : {0.0F, 131.0F}) {
      for (const bool clips : {false, true}) {
        const float least = clips ? -20.3F * scale : -kInfinity, most = clips ? 99.7F * scale : kInfinity;
        std::vector<std::uint8_t> expected;
        for (const float value : values) {
          const float code = std::nearbyint(std::clamp(value, least, most) / scale) + zero;
          expected.push_back(static_cast<std::uint8_t>(std::isnan(code) ? zero : std::clamp(code, 0.0F, 250.0F)));
        }
        const Epilogue epilogue{clips ? Epilogue::Activation::clip : Epilogue::Activation::none, least, most, 0, 250};
        for_each_isa([&] { CHECK(finished(values, epilogue, scale, zero)[1].bytes == vector_of(expected).bytes); });
      }
    }
  }
}

TEST_CASE("epilogue: hard swish divides by 6 exactly, for every significand") {
  std::vector<float> values, expected;
  for (int step = 0; step < 1 << 23; ++step) {
    const float sum = 2 + static_cast<float>(step) * 0x1p-22F;
    values.push_back(sum - 3);
    expected.push_back((sum - 3) * (sum / 6));
  }
  CHECK(finished(values, {Epilogue::Activation::hardswish, 0, 0, 0, 255}, 1, 0)[0].bytes == vector_of(expected).bytes);
}

TEST_CASE("epilogue: the stand-ins of the smooth activations keep within their stated error") {
  using torshq::detail::SmoothFit;
  std::vector<float> values;
  for (std::uint32_t bits = 0; bits < 0x7F800000; bits += bits >= 0x3C000000 && bits < 0x42000000 ? 397 : 100003) {
    const auto size = torshq::detail::bit_cast<float>(bits);
    values.insert(values.end(), {size, -size});
  }
  values.resize(values.size() / 16 * 16);
  for (const auto activation :
       {Epilogue::Activation::gelu, Epilogue::Activation::gelu_tanh, Epilogue::Activation::silu}) {
    const std::vector<float> exact = finished(values, {activation, 0, 0, 0, 255}, 1, 0)[0].values();
    for_each_isa([&] {
      std::vector<float> rough = values;
      if (!torshq::detail::apply_smooth_fit(activation, rough.data(), static_cast<std::int64_t>(rough.size()))) return;
      const auto is_near = [](float a, float b) {
        return std::fabs(a - b) <= SmoothFit::kError + SmoothFit::kRelativeError * std::fabs(b);
      };
      CHECK(std::equal(rough.begin(), rough.end(), exact.begin(), is_near));
    });
  }
}

}  // namespace
}  // namespace harness
