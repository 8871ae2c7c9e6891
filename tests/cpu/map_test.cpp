#include <cfenv>

#include "base/error.hpp"
#include "support/map_builder.hpp"

namespace harness {
namespace {

// Against the reference once, and then the same bits everywhere.
void check_map(const MapBuilder& builder, double tolerance = 0) {
  const std::vector<Array> first = builder.run();
  builder.compare(first, builder.expected(), tolerance);
  for_each_isa_and_thread_count([&] {
    const std::vector<Array> again = builder.run();
    for (std::size_t place = 0; place < first.size(); ++place) {
      if (again[place].bytes == first[place].bytes) continue;
      bool same = true;  // NaNs may differ in their payloads
      for (std::int64_t at = 0; at < first[place].layout.numel(); ++at)
        same = same && same_value(element_at(again[place], at), element_at(first[place], at));
      CHECK_MESSAGE(same, "output ", place, " differs");
    }
  });
}

std::vector<float> awkward_floats() {
  return {0.0F,  -0.0F,  0.5F,    -0.5F,  1.5F,    2.5F,        -1,         1,     7,
          45.5F, 255.5F, -128.5F, 300,    65520,   1.01171875F, 8388607.5F, 3e9F,  -3e9F,
          1e19F, -1e19F, 3e38F,   1e-40F, -1e-40F, 6e-8F,       kInf,       -kInf, kNaN};
}

std::vector<std::int64_t> awkward_integers() {
  return {0, 1, -1, 2, -7, 255, 256, -129, 65521, INT32_MAX, INT32_MIN, 1LL << 40, INT64_MAX, INT64_MIN};
}

// Two operands that meet in every pair of values.
template <class T>
std::vector<Register> load_pairs(MapBuilder& builder, const std::vector<T>& values) {
  const auto count = static_cast<std::int64_t>(values.size());
  return {builder.load(broadcast(Array({count, 1}, values), {count, count})),
          builder.load(broadcast(vector_of(values), {count, count}))};
}

constexpr DType kAllTypes[] = {DType::f32, DType::f16, DType::bf16, DType::i8,
                               DType::u8,  DType::i32, DType::i64,  DType::boolean};
constexpr Opcode kBinaryOpcodes[] = {Opcode::add,       Opcode::sub,  Opcode::mul,       Opcode::div,
                                     Opcode::fmod,      Opcode::min,  Opcode::max,       Opcode::equal,
                                     Opcode::not_equal, Opcode::less, Opcode::less_equal};

TEST_CASE("map: float instructions are exact at the awkward values") {
  MapBuilder builder(27 * 27);
  const std::vector<Register> pair = load_pairs(builder, awkward_floats());
  for (const Opcode opcode : kBinaryOpcodes) builder.store(builder.op(opcode, pair));
  for (const Opcode opcode : {Opcode::neg, Opcode::abs, Opcode::sign, Opcode::floor, Opcode::ceil, Opcode::round,
                              Opcode::sqrt, Opcode::ceil_pow2, Opcode::clip}) {
    builder.store(builder.op(opcode, {pair[0]}, 0, 6));
  }
  builder.store(builder.op(Opcode::select, {pair[0], pair[1], builder.constant(4)}));
  check_map(builder);
}

TEST_CASE("map: integer instructions wrap, and divide by zero to zero") {
  MapBuilder builder(14 * 14);
  const std::vector<Register> pair = load_pairs(builder, awkward_integers());
  for (const Opcode opcode : kBinaryOpcodes) builder.store(builder.op(opcode, pair));
  for (const Opcode opcode : {Opcode::neg, Opcode::abs, Opcode::sign}) builder.store(builder.op(opcode, {pair[0]}));
  builder.store(builder.op(Opcode::select, {builder.op(Opcode::less, pair), builder.index(), builder.integer(-5)}));
  check_map(builder);
}

TEST_CASE("map: quantization divides, rounds half to even and saturates") {
  MapBuilder builder(27 * 27);
  std::vector<Register> operands = load_pairs(builder, awkward_floats());
  operands.push_back(builder.constant(3));
  for (const Opcode opcode : {Opcode::quantize, Opcode::fake_quantize, Opcode::in_code_range})
    builder.store(builder.op(opcode, operands, -128, 127));
  check_map(builder);
}

TEST_CASE("map: every dtype casts to every other, and survives memory") {
  for (const Array& source : {vector_of(awkward_floats()), vector_of(awkward_integers())}) {
    for (const DType from : kAllTypes) {
      MapBuilder narrowing(source.layout.numel());
      narrowing.store(narrowing.cast(narrowing.load(source), from));
      check_map(narrowing);
      MapBuilder builder(40 * source.layout.numel());
      const Register loaded = builder.load(broadcast(narrowing.run()[0], {40, source.layout.numel()}));
      for (const DType to : kAllTypes) builder.store(builder.cast(loaded, to)).misaligned = true;
      check_map(builder);
    }
  }
}

TEST_CASE("map: an integer is rounded once on its way to bf16") {
  MapBuilder builder(1);
  builder.store(builder.cast(builder.integer((1LL << 40) + (1LL << 32) + 1), DType::bf16));
  CHECK(element_at(builder.run()[0], 0) == 0x1p40L + 0x1p33L);
}

TEST_CASE("map: a product is rounded before it is added to, at every length") {
  for (const std::int64_t count : {1, 3, 16, 65, 512, 513, 1500, 70001}) {
    CAPTURE(count);
    MapBuilder builder(count);
    const Register a = builder.load(random_array({count}, 1)), b = builder.load(random_array({count}, 2));
    builder.inputs[1].misaligned = true;
    builder.store(builder.op(Opcode::add, {builder.op(Opcode::mul, {a, b}), a}));
    builder.store(builder.op(Opcode::scale_shift, {a, builder.op(Opcode::sqrt, {builder.constant(3)}), b}));
    builder.store(builder.uniform(-987654321012345));
    builder.store(builder.index());
    builder.store(builder.constant(2.5F));
    check_map(builder);
  }
}

TEST_CASE("map: neighbouring instructions that share a pass give the bits that they give apart") {
  for (const Opcode first : {Opcode::add, Opcode::sub, Opcode::mul, Opcode::less, Opcode::less_equal}) {
    MapBuilder builder(27 * 27);
    const std::vector<Register> pair = load_pairs(builder, awkward_floats());
    const Register c = builder.load(random_array({27 * 27}, 1)), fixed = builder.constant(-2.5F);
    for (const Opcode second : {Opcode::add, Opcode::sub, Opcode::mul}) {
      builder.store(builder.op(second, {builder.op(first, pair), c}));
      builder.store(builder.op(second, {c, builder.op(first, {pair[0], c})}));
    }
    builder.store(builder.op(Opcode::select, {builder.op(first, pair), c, fixed}));
    builder.store(builder.op(Opcode::select, {builder.op(first, pair), fixed, c}));
    builder
        .store(builder.op(Opcode::select, {builder.op(Opcode::less, {builder.index(), builder.integer(99)}), c, fixed}))
        .shared_input = 2;
    check_map(builder);
  }
}

std::vector<Array> views_of_shape(const Shape& shape, DType dtype) {
  const auto filled = [&](const Shape& extents) {
    const std::int64_t bytes = extents.numel() * static_cast<std::int64_t>(dtype_size(dtype));
    return Array(extents, random_integers<std::uint8_t>(bytes, 7, 1, 100), dtype);
  };
  const std::int64_t a = shape[0], b = shape[1], c = shape[2];
  const Array wide = filled({a, b + 2, 2 * c + 3});
  return {filled(shape),
          broadcast(filled({}), shape),
          broadcast(filled({c}), shape),
          broadcast(filled({b, 1}), shape),
          broadcast(filled({b, c}), shape),
          broadcast(filled({a, 1, c}), shape),
          broadcast(filled({a, b, 1}), shape),
          permuted(filled({a, c, b}), {0, 2, 1}),
          permuted(filled({c, b, a}), {2, 1, 0}),
          permuted(filled({c, a, b}), {1, 2, 0}),
          wide.viewed(wide.layout.narrowed(1, 1, b).narrowed(2, 3, c)),
          wide.viewed(wide.layout.narrowed(1, 2, b).narrowed(2, 1, c, 2))};
}

TEST_CASE("map: inputs are walked in their own order, whatever their strides") {
  for (const Shape& shape : {Shape{2, 3, 5}, Shape{7, 49, 32}, Shape{3, 19, 601}, Shape{5, 700, 3}}) {
    for (const DType dtype : {DType::f32, DType::u8, DType::f16, DType::i64}) {
      INFO(shape.str(), " ", std::string(dtype_name(dtype)));
      MapBuilder together(shape.numel());
      for (const Array& view : views_of_shape(shape, dtype)) {
        MapBuilder copy(shape.numel());
        copy.store(copy.load(view));
        check_map(copy);
        together.store(together.op(Opcode::neg, {together.load(view)}));
      }
      check_map(together);
    }
  }
}

TEST_CASE("map: a large transpose is shared among threads") {
  MapBuilder builder(333 * 517);
  const Register transposed = builder.load(permuted(random_array({333, 517}, 1), {1, 0}));
  builder.store(transposed);
  check_map(builder);
  builder.store(builder.op(Opcode::abs, {transposed}));
  check_map(builder);
}

TEST_CASE("map: outputs may overwrite inputs that later instructions read") {
  for (const std::int64_t count : {7, 5000}) {
    MapBuilder builder(count);
    const Register a = builder.load(random_array({count}, 1)), b = builder.load(random_array({count}, 2));
    const Register c = builder.load(random_array({count}, 3)), d = builder.load(random_array({count}, 4));
    const Register sum = builder.op(Opcode::add, {c, d});
    builder.store(b).shared_input = 0;
    builder.store(builder.cast(a, DType::f32)).shared_input = 1;
    builder.store(sum).shared_input = 2;
    builder.store(builder.cast(builder.op(Opcode::div, {sum, c}), DType::i32)).shared_input = 3;
    check_map(builder);
    builder.store(d, Fold::max);
    check_map(builder);
  }
}

TEST_CASE("map: functions from bytes to bytes hold for every byte, in place and through strides") {
  const Shape shape{131, 70};
  const Array bytes(shape, random_integers<std::uint8_t>(shape.numel(), 1, 0, 255));
  const Array column({131, 1}, random_integers<std::uint8_t>(131, 2, 0, 255));
  for (const bool is_dense : {true, false}) {
    MapBuilder builder(shape.numel());
    const Register x = builder.cast(builder.load(is_dense ? bytes : broadcast(column, shape)), DType::f32);
    const Register step = builder.load(broadcast(Array(Shape{}, std::vector<float>{0.7F}), shape));
    builder.store(builder.cast(builder.op(Opcode::div, {x, step}), DType::u8)).shared_input = is_dense ? 0 : -1;
    check_map(builder);
    builder.store(builder.cast(builder.op(Opcode::sub, {builder.constant(255), x}), DType::u8));
    check_map(builder);
    builder.store(builder.cast(builder.index(), DType::u8));
    check_map(builder);
  }
}

// A value of any exact instruction on earlier ones.
Register random_instruction(MapBuilder& builder, std::uint64_t seed) {
  const auto pick = [&](std::uint64_t salt, std::size_t choices) {
    return static_cast<std::size_t>(torshq::detail::mix_bits(seed, salt) % choices);
  };
  const auto operand = [&](std::uint64_t salt, DType lane) {
    const auto chosen = static_cast<Register>(pick(salt, builder.map.program.code.size()));
    return in_integer_lane(builder.type_of(chosen)) == in_integer_lane(lane) ? chosen : builder.cast(chosen, lane);
  };
  const DType lane = pick(0, 5) == 0 ? DType::i64 : DType::f32;
  if (pick(1, 6) == 0) return builder.cast(operand(2, DType::f32), kAllTypes[pick(3, 8)]);
  if (pick(1, 6) == 1) return builder.op(Opcode::select, {operand(2, DType::f32), operand(3, lane), operand(4, lane)});
  return builder.op(kBinaryOpcodes[pick(4, 9)], {operand(2, lane), operand(3, lane)});
}

TEST_CASE("map: random programs agree with a plain interpreter") {
  for (std::uint64_t seed = 0; seed < 60; ++seed) {
    CAPTURE(seed);
    const Shape shape = seed % 3 == 0 ? Shape{4, 3, 11} : Shape{21, 6, 24};
    MapBuilder builder(shape[0], shape[1], shape[2]);
    for (const Shape& extents : {shape, shape, Shape{}, Shape{shape[2]}, Shape{shape[1], 1}, Shape{shape[0], 1, 1}}) {
      builder.load(broadcast(random_array(extents, seed * 9 + builder.inputs.size(), -9, 9), shape));
    }
    builder.constant(1.25F);
    builder.index();
    for (std::uint64_t step = 0; step < 20; ++step) {
      const Register result = random_instruction(builder, seed * 100 + step);
      if (step % 4 != 3) continue;
      Array& output = builder.store(result, step == 11 && seed % 2 == 0 ? Fold::min : Fold::none);
      if (dtype_size(output.dtype) == 4 && (step == 3 || step == 7)) output.shared_input = static_cast<int>(step / 4);
    }
    check_map(builder);
  }
}

TEST_CASE("map: folds are accurate, and the same bits on every instruction set and thread count") {
  for (const Shape& shape :
       {Shape{1, 1, 1}, Shape{300, 10, 1}, Shape{3, 512, 1}, Shape{5, 777, 1}, Shape{1, 70001, 1}, Shape{40, 7, 5},
        Shape{9, 1, 6}, Shape{1, 2100, 32}, Shape{2, 6000, 3}, Shape{3, 70, 300}, Shape{2, 37, 1100}}) {
    INFO(shape.str());
    MapBuilder builder(shape[0], shape[1], shape[2]);
    const Register x = builder.load(random_array(shape, 1, 1, 3));
    const Register centred =
        builder.op(Opcode::sub, {x, builder.load(broadcast(random_array({shape[2]}, 2, 1, 3), shape))});
    builder.store(x, Fold::sum);
    builder.store(builder.op(Opcode::mul, {centred, centred}), Fold::sum);
    builder.store(centred);
    builder.store(centred, Fold::min);
    builder.store(builder.cast(centred, DType::f16), Fold::max);
    builder.store(builder.op(Opcode::sign, {centred}), Fold::product);
    builder.store(builder.index(), Fold::sum);
    builder.store(builder.cast(builder.index(), DType::i32), Fold::max);
    builder.store(builder.constant(0.1F), Fold::sum);
    check_map(builder, 6e-7);
  }
}

TEST_CASE("map: one NaN anywhere makes an extreme NaN") {
  for (const std::size_t place : {0U, 17U, 600U, 39999U}) {
    std::vector<float> values = random_floats(40000, 1);
    values[place] = kNaN;
    MapBuilder builder(1, 40000, 1);
    const Register x = builder.load(vector_of(values));
    builder.store(x, Fold::min);
    builder.store(x, Fold::max);
    for_each_isa([&] {
      for (const Array& extreme : builder.run()) CHECK(std::isnan(extreme.values()[0]));
    });
  }
}

TEST_CASE("map: folding nothing gives the identities and the extremes") {
  MapBuilder builder(2, 0, 3);
  const Register x = builder.load(Array({2, 0, 3}, DType::f32));
  for (const Fold fold : {Fold::sum, Fold::product, Fold::min, Fold::max}) builder.store(x, fold);
  builder.store(builder.cast(x, DType::i8), Fold::max);
  builder.store(builder.cast(x, DType::i32), Fold::min);
  std::vector<std::vector<Exact>> wanted;
  for (const Exact value : std::vector<Exact>{0, 1, kInf, -kInf, -128, INT32_MAX}) wanted.emplace_back(6, value);
  builder.compare(builder.run(), wanted);
}

TEST_CASE("map: a sum over more than 2^31 elements keeps its precision") {
  const Shape shape{(1 << 21) + 3, 1024};
  MapBuilder builder(1, shape.numel(), 1);
  builder.store(builder.load(broadcast(vector_of(std::vector<float>(1024, 0.1F)), shape)), Fold::sum);
  CHECK(builder.run()[0].values()[0] == doctest::Approx(static_cast<double>(shape.numel()) * 0.1).epsilon(3e-7));
}

TEST_CASE("map: the host's rounding and flush-to-zero modes change nothing, and come back") {
  MapBuilder builder(200000);
  builder.store(
      builder.op(Opcode::mul, {builder.load(random_array({200000}, 1, -1e-38F, 1e-38F)), builder.constant(0.3F)}));
  const std::vector<Array> wanted = builder.run();
  for_each_thread_count([&] {
    std::fenv_t before;
    std::fegetenv(&before);
    std::fesetround(FE_UPWARD);
#if defined(__x86_64__)
    __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040U);
#endif
    const std::vector<Array> got = builder.run();
    const volatile float tiny = 1e-20F;
    const volatile float sum = 1 + tiny;
    std::fesetenv(&before);
    CHECK(sum > 1);
    CHECK((got[0].bytes == wanted[0].bytes));
  });
}

TEST_CASE("map: an instruction in the wrong lane is refused by name") {
  MapBuilder builder(4);
  builder.store(builder.op(Opcode::exp, {builder.index()}));
  CHECK_THROWS_WITH_AS(builder.run(), "map: exp does not take i64", torshq::Error);
}

// ---- Approximate functions ----

struct Approximation {
  Opcode opcode;
  double (*exact)(double);
  double most_ulps;
  float least = -kInf;  // below this, rounding the argument of its exponential costs more than a few ulp
};

double logistic(double x) { return x < 0 ? std::exp(x) / (1 + std::exp(x)) : 1 / (1 + std::exp(-x)); }
double times_gate(double x, double gate) { return gate == 0 ? -0.0 : x * gate; }

constexpr Approximation kApproximations[] = {
    {Opcode::exp, [](double x) { return std::exp(x); }, 2},
    {Opcode::log, [](double x) { return std::log(x); }, 2},
    {Opcode::log1p, [](double x) { return std::log1p(x); }, 2},
    {Opcode::expm1, [](double x) { return std::expm1(x); }, 3},
    {Opcode::sin, [](double x) { return std::sin(x); }, 3},
    {Opcode::cos, [](double x) { return std::cos(x); }, 3},
    {Opcode::tan, [](double x) { return std::tan(x); }, 3},
    {Opcode::asin, [](double x) { return std::asin(x); }, 2},
    {Opcode::acos, [](double x) { return std::acos(x); }, 2},
    {Opcode::atan, [](double x) { return std::atan(x); }, 2},
    {Opcode::tanh, [](double x) { return std::tanh(x); }, 4},
    {Opcode::erf, [](double x) { return std::erf(x); }, 3},
    {Opcode::sigmoid, logistic, 4},
    {Opcode::silu, [](double x) { return times_gate(x, logistic(x)); }, 5, -87},
    {Opcode::gelu, [](double x) { return times_gate(x, std::erfc(-x / std::sqrt(2.0)) / 2); }, 8, -12.9F},
    {Opcode::gelu_tanh,
     [](double x) { return times_gate(x, logistic(1.5957691216057308 * (x + 0.044715 * x * x * x))); }, 8, -1.5F},
};

double ulps_between(float got, double exact) {
  const auto rounded = static_cast<float>(exact);
  if (!std::isfinite(rounded) || !std::isfinite(got) || exact == 0) return same_value(got, rounded) ? 0 : 1e9;
  return std::fabs(got - exact) / std::ldexp(1.0, std::max(std::ilogb(exact), -126) - 23);
}

TEST_CASE("map: approximate functions are within a few ulp, and right at the special values") {
  std::vector<float> x = awkward_floats();
  for (int turn = -70; turn < 70; ++turn) x.push_back(static_cast<float>(turn * std::acos(0.0)));
  for (const float reach : {1.5F, 12.0F, 110.0F}) {
    for (const float value : random_floats(20000, 1, -reach, reach)) x.push_back(value);
  }
  for (const std::uint32_t bits : random_integers<std::uint32_t>(20000, 2, 0, UINT32_MAX))
    x.push_back(torshq::detail::bit_cast<float>(bits));
  for (const Approximation& function : kApproximations) {
    MapBuilder builder(static_cast<std::int64_t>(x.size()));
    builder.store(builder.op(function.opcode, {builder.load(vector_of(x))}));
    for_each_isa([&] {
      const std::vector<float> y = builder.run()[0].values();
      double worst = 0, worst_at = 0;
      for (std::size_t at = 0; at < x.size(); ++at) {
        const double exact = function.exact(x[at]);
        const bool near_enough = x[at] < function.least && std::fabs(y[at] - exact) <= 3e-5 * std::fabs(exact) + 1e-42;
        const double error = near_enough ? 0 : ulps_between(y[at], exact);
        if (error > worst) worst_at = x[at];
        worst = std::max(worst, error);
      }
      CHECK_MESSAGE(worst <= function.most_ulps, std::string(opcode_name(function.opcode)), " at ", worst_at);
    });
  }
}

TEST_CASE("map: pow follows the C library's special cases") {
  MapBuilder builder(27 * 27);
  const std::vector<float> values = awkward_floats();
  builder.store(builder.op(Opcode::pow, load_pairs(builder, values)));
  const std::vector<float> y = builder.run()[0].values();
  for (std::size_t at = 0; at < y.size(); ++at) {
    const double exact = std::pow(double{values[at / 27]}, double{values[at % 27]});
    CHECK(ulps_between(y[at], exact) <= 1);
  }
}

}  // namespace
}  // namespace harness
