#include "base/error.hpp"
#include "support/map_builder.hpp"

namespace harness {
namespace {

using torshq::detail::Gather;
using torshq::detail::Histogram;
using torshq::detail::Paste;
using torshq::detail::ScatterAdd;

// Indices for each element, and one for each row, as in an embedding.
std::vector<Array> index_forms(const Shape& picked, std::int64_t extent) {
  return {Array(picked, random_integers<std::int64_t>(picked.numel(), 1, 0, extent - 1)),
          broadcast(Array({picked[1], 1}, random_integers<std::int32_t>(picked[1], 2, 0, extent - 1)), picked)};
}

std::size_t indexed_position(const Array& indices, std::int64_t position, std::int64_t extent) {
  const Shape& shape = indices.layout.shape;
  const auto index = static_cast<std::int64_t>(element_at(indices, position));
  return static_cast<std::size_t>((position / (shape[1] * shape[2]) * extent + index) * shape[2] + position % shape[2]);
}

TEST_CASE("gather: picks elements or whole rows, of any dtype and strides") {
  const Shape whole{3, 11, 37}, picked{3, 200, 37};
  for (const Array& source : {random_array(whole, 3), permuted(random_array({37, 3, 11}, 3), {1, 2, 0}),
                              Array(whole, random_integers<std::uint8_t>(whole.numel(), 3, 0, 255)),
                              Array(whole, random_integers<std::uint16_t>(whole.numel(), 3, 0, 9999)),
                              Array(whole, random_integers<std::int64_t>(whole.numel(), 3, 0, 1LL << 50))}) {
    for (const Array& indices : index_forms(picked, 11)) {
      for_each_thread_count([&] {
        const Array y = run(Gather{}, {source, indices}, {{picked, source.dtype}})[0];
        std::int64_t wrong = 0;
        for (std::int64_t at = 0; at < picked.numel(); at += 3) {
          if (element_at(y, at) != element_at(source, static_cast<std::int64_t>(indexed_position(indices, at, 11))))
            ++wrong;
        }
        CHECK(wrong == 0);
      });
    }
  }
}

TEST_CASE("scatter_add: adds in the order of the indices") {
  const Shape whole{3, 11, 37}, picked{3, 300, 37};
  const std::vector<float> terms = random_floats(picked.numel(), 3);
  for (const Array& indices : index_forms(picked, 11)) {
    std::vector<float> wanted(static_cast<std::size_t>(whole.numel()));
    for (std::size_t at = 0; at < terms.size(); ++at)
      wanted[indexed_position(indices, static_cast<std::int64_t>(at), 11)] += terms[at];
    for_each_isa_and_thread_count([&] {
      CHECK((run(ScatterAdd{}, {{picked, terms}, indices}, {{whole, DType::f32}})[0].values() == wanted));
    });
  }
}

TEST_CASE("an index outside its axis is refused with its value") {
  for (const std::int64_t bad : {-1, 4}) {
    const Array indices({1, 2, 1}, std::vector<std::int64_t>{0, bad});
    const std::string cause = ": index " + std::to_string(bad) + " is out of range for an axis of extent 4";
    CHECK_THROWS_WITH_AS(run(Gather{}, {random_array({1, 4, 1}, 1), indices}, {{{1, 2, 1}, DType::f32}}),
                         ("gather" + cause).c_str(), torshq::Error);
    CHECK_THROWS_WITH_AS(run(ScatterAdd{}, {random_array({1, 2, 1}, 1), indices}, {{{1, 4, 1}, DType::f32}}),
                         ("scatter_add" + cause).c_str(), torshq::Error);
  }
}

TEST_CASE("paste: pieces land in their windows, in order, moved by the offset") {
  const Shape shape{40, 90, 30};
  const Layout whole = Layout::dense(shape);
  const Paste paste{{whole.narrowed(1, 0, 70), whole.narrowed(1, 2, 9).narrowed(2, 1, 10, 3),
                     whole.narrowed(0, 5, 1).narrowed(1, 0, 4), whole.narrowed(0, 0, 0)},
                    30,
                    20};
  const std::vector<Array> pieces{permuted(random_array({40, 30, 70}, 2), {0, 2, 1}), random_array({40, 9, 10}, 3),
                                  broadcast(random_array({}, 4), {1, 4, 30}), Array({0, 90, 30}, DType::f32)};
  std::vector<Array> inputs{random_array(shape, 1), vector_of<std::int32_t>({20})};
  inputs.insert(inputs.end(), pieces.begin(), pieces.end());
  std::vector<float> wanted = inputs[0].values();
  for (std::size_t piece = 0; piece < pieces.size(); ++piece) {
    for (std::int64_t at = 0; at < pieces[piece].layout.numel(); ++at) {
      wanted[static_cast<std::size_t>(offset_of(paste.windows[piece], at) + 600)] =
          static_cast<float>(element_at(pieces[piece], at));
    }
  }
  const Array output(shape, DType::f32);
  for_each_isa_and_thread_count([&] {
    CHECK((run(paste, inputs, {output})[0].values() == wanted));
    CHECK((run(paste, inputs, {output.over_input(Paste::kBase)})[0].values() == wanted));
  });
  inputs[Paste::kOffset] = vector_of<std::int64_t>({21});
  CHECK_THROWS_WITH_AS(run(paste, inputs, {output}), "paste: offset 21 is outside the range from 0 to 20",
                       torshq::Error);
}

TEST_CASE("histogram: counts finite values on top of earlier, narrower bins") {
  constexpr std::int64_t kBins = 64;
  for (const Shape& shape : {Shape{1, 140003}, Shape{3, 1001}, Shape{2, 0}}) {
    std::vector<float> values = random_floats(shape.numel(), 1, -9, 9);
    const float special[] = {kNaN, kInf, -kInf, 3e38F, -3e38F, 0, -0.0F, -0.25F};
    for (std::size_t at = 0; at < values.size(); at += 13) values[at] = special[at % 8];
    const Array x = permuted(Array({shape[1], shape[0]}, values), {1, 0});
    const std::vector<std::int64_t> earlier = random_integers<std::int64_t>(shape[0] * kBins, 2, 0, 1LL << 40);
    std::vector<std::int64_t> wanted(earlier.size());
    const auto count = [&](std::int64_t row, Exact value, std::int64_t times) {
      wanted[static_cast<std::size_t>(
          row * kBins + static_cast<std::int64_t>(std::clamp<Exact>(std::floor(value / 0.25L) + 32, 0, 63)))] += times;
    };
    for (std::int64_t at = 0; at < shape[0] * kBins; ++at)
      count(at / kBins, static_cast<Exact>(at % kBins - 32) / 16, earlier[static_cast<std::size_t>(at)]);
    for (std::int64_t at = 0; at < shape.numel(); ++at) {
      if (std::isfinite(element_at(x, at))) count(at / shape[1], element_at(x, at), 1);
    }
    const auto widths = [&](float width) {
      return vector_of(std::vector<float>(static_cast<std::size_t>(shape[0]), width));
    };
    const Shape counts{shape[0], kBins};
    for_each_isa_and_thread_count([&] {
      CHECK((run(Histogram{}, {x, widths(0.25F), {counts, earlier}, widths(0.0625F)}, {{counts, DType::i64}})[0]
                 .values<std::int64_t>() == wanted));
    });
  }
}

}  // namespace
}  // namespace harness
