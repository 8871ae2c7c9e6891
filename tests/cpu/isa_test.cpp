#include "base/error.hpp"
#include "support/map_builder.hpp"
#include "tile_model.hpp"

namespace harness {
namespace {

using torshq::detail::Epilogue;

TEST_CASE("isa: any available one can be chosen, and another is refused by name") {
  CHECK(torshq::available_cpu_isas().front() == "portable");
  std::vector<std::string> seen;
  for_each_isa([&] { seen.push_back(torshq::cpu_isa()); });
  CHECK(seen == torshq::available_cpu_isas());
  std::string choices;
  for (const std::string& name : seen) choices += (choices.empty() ? "" : ", ") + name;
  CHECK_THROWS_WITH_AS(
      torshq::set_cpu_isa("mmx"),
      ("set_cpu_isa: \"mmx\" is not an instruction set of this processor, which has " + choices).c_str(),
      torshq::Error);
}

TEST_CASE("isa: amx is never the default, and a system that refuses its registers is named") {
  const std::vector<std::string> isas = torshq::available_cpu_isas();
  CHECK(isas.back() != "amx");
#if TORSHQ_AMX
  if (std::count(isas.begin(), isas.end(), "amx") != 0) return;
  CHECK_THROWS_WITH_AS(torshq::detail::request_tile_permission("set_cpu_isa"),
                       doctest::Contains("set_cpu_isa: Linux refuses this process the registers of \"amx\": "),
                       torshq::Error);
#endif
}

TEST_CASE("isa: the model of AMX multiplies and faults as the instructions do") {
  using torshq::detail::TileShapes;
  TileShapes shapes;
  for (const int tile : {0, 1, 2}) shapes.rows[tile] = 1, shapes.row_bytes[tile] = 4;
  const std::uint8_t x[] = {255, 1, 2, 128};
  const std::int8_t w[] = {-128, 3, 5, 127};
  std::int32_t sum = 7;
  TileRegisters tiles;
  CHECK_THROWS_WITH(tiles.zero(0), "#UD: the tiles are not configured");
  tiles.configure(&shapes);
  tiles.load(0, &sum, 0), tiles.load(1, x, 0), tiles.load(2, w, 0);
  tiles.multiply_add(0, 1, 2);
  tiles.store(0, &sum, 0);
  CHECK(sum == 7 - 255 * 128 + 3 + 10 + 128 * 127);

  CHECK_THROWS_WITH(tiles.multiply_add(0, 1, 1), "#UD: a tile is named twice");
  CHECK_THROWS_WITH(tiles.zero(3), "#UD: no such tile");
  const auto multiply_after = [&](void (*change)(TileShapes&)) {
    TileShapes changed = shapes;
    change(changed);
    tiles.configure(&changed);
    tiles.multiply_add(0, 1, 2);
  };
  CHECK_THROWS_WITH(multiply_after([](TileShapes& s) { s.palette = 2; }), "#GP: no such palette");
  CHECK_THROWS_WITH(multiply_after([](TileShapes& s) { s.rows[8] = 1; }), "#GP: a reserved byte is set");
  CHECK_THROWS_WITH(multiply_after([](TileShapes& s) { s.rows[0] = 17; }), "#GP: a tile is too large");
  CHECK_THROWS_WITH(multiply_after([](TileShapes& s) { s.rows[0] = 0; }), "#GP: a tile has one extent alone");
  CHECK_THROWS_WITH(multiply_after([](TileShapes& s) { s.row_bytes[1] = 6; }), "#UD: a row is not of whole quads");
  CHECK_THROWS_WITH(multiply_after([](TileShapes& s) { s.rows[2] = 2; }), "#UD: the tiles' shapes do not fit");
}

TEST_CASE("epilogue: gives exactly the bits of the same stages as a Map") {
  const Shape shape{9, 37};
  const Array a = random_array({9, 5}, 1), b = random_array({5, 37}, 2), y(shape, DType::f32);
  const std::vector<Array> inputs{random_array({37}, 3),
                                  random_array({37}, 4),
                                  random_array({37}, 5),
                                  random_array(shape, 6),
                                  vector_of<float>({0.013F}),
                                  vector_of<float>({20}),
                                  a,
                                  b};
  const std::pair<Epilogue::Activation, Opcode> activations[] = {{Epilogue::Activation::clip, Opcode::clip},
                                                                 {Epilogue::Activation::gelu, Opcode::gelu},
                                                                 {Epilogue::Activation::gelu_tanh, Opcode::gelu_tanh},
                                                                 {Epilogue::Activation::silu, Opcode::silu},
                                                                 {Epilogue::Activation::hardswish, Opcode::hardswish}};
  for_each_isa([&] {
    const Array product = run(torshq::detail::Matmul{}, {{}, {}, {}, {}, {}, {}, a, b}, {y, {}})[0];
    for (const auto& [activation, opcode] : activations) {
      MapBuilder builder(shape.numel());
      const auto stage = [&](std::size_t input) { return builder.load(broadcast(inputs[input], shape)); };
      Register v = builder.op(Opcode::add, {builder.load(product), stage(Epilogue::kBias)});
      v = builder.op(Opcode::scale_shift, {v, stage(Epilogue::kScale), stage(Epilogue::kShift)});
      v = builder.op(opcode, {builder.op(Opcode::add, {v, stage(Epilogue::kResidual)})}, 0, 1.5F);
      builder.store(v);
      builder.store(builder.cast(
          builder.op(Opcode::quantize, {v, stage(Epilogue::kCodeScale), stage(Epilogue::kCodeZero)}, 0, 127),
          DType::u8));
      const std::vector<Array> apart = builder.run();
      const std::vector<Array> fused =
          run(torshq::detail::Matmul{{}, {activation, 0, 1.5F, 0, 127}}, inputs, {y, {shape, DType::u8}});
      CHECK((fused[0].bytes == apart[0].bytes && fused[1].bytes == apart[1].bytes));
    }
  });
}

}  // namespace
}  // namespace harness
