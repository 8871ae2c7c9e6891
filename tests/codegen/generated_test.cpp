// Generated C gives the library's bits.
#include "autograd/op_cases.hpp"
#include "codegen/compiled.hpp"
#include "portability/exact_models.hpp"

namespace torshq::testing {
namespace {

TEST_CASE("every op gives the library's bits as C, and in a Runner") {
  op_cases::Table table;
  add_pointwise_cases(table);
  add_arrangement_cases(table);
  add_layer_cases(table);
  Tensors inputs;
  for (const op_cases::Case& item : table.cases) {
    for (const Tensor& input : random_inputs(item, 3)) inputs.push_back(input);
  }
  std::vector<const op_cases::Case*> cases;
  Function model([&](const Tensors& all, const Tensors&) {
    Tensors outputs;
    auto next = all.begin();
    cases.clear();
    for (const op_cases::Case& item : table.cases) {
      const auto first = std::exchange(next, next + static_cast<std::ptrdiff_t>(item.inputs.size()));
      outputs.push_back(item.call({first, next}));
      cases.push_back(&item);
    }
    return outputs;
  });
  Compiled compiled;
  compiled.add("ops", model, inputs);
  compiled.build(c_compilers().back() + " -std=c99");
  const int wrong = compiled.first_difference("ops", model, inputs);
  CHECK_MESSAGE(wrong == -1, cases[static_cast<std::size_t>(std::max(wrong, 0))]->name);

  // These steps are small enough for a Runner to call the loops directly.
  const ExactScope exact;
  for (const op_cases::Case& item : table.cases) {
    Function one([&](const Tensors& given, const Tensors&) { return Tensors{item.call(given)}; });
    const Tensors given = random_inputs(item, 1);
    std::vector<std::vector<std::int64_t>> buffers;
    std::vector<const void*> from;
    for (const Tensor& input : given) {
      input.copy_to(buffers.emplace_back(static_cast<std::size_t>(input.numel()) + 1).data());
      from.push_back(buffers.back().data());
    }
    const Tensor expected = item.call(given);
    void* const to[] = {buffers.emplace_back(static_cast<std::size_t>(expected.numel()) + 1).data()};
    REQUIRE(Runner(one, given).run(from.data(), to));
    CHECK_MESSAGE(same_bits(from_memory(to[0], expected.shape(), expected.dtype()), expected), item.name);
  }
}

TEST_CASE("every kind of layer, in every format, gives the library's bits as C") {
  std::vector<std::pair<std::string, Recipe>> recipes = export_models::recipes();
  recipes.push_back({"odd groups", {{Scheme::per_group(3, 6)}}});
  recipes.push_back({"16-bit inputs", {{Scheme::per_channel_symmetric(), Scheme::per_tensor_affine(16)}}});
  for (const char* name : {"uneven_groups(3, 8)", "nested_groups(4, 8)"})
    recipes.push_back({name, {{Scheme::parse(name)}}});
  recipes.push_back({"binary weights", {Precision::weight_only(Scheme::binary())}});
  recipes.push_back({"affine weights", {Precision::weight_only(Scheme::per_channel_affine())}});
  const auto depthwise = [](const Tensors& x, const Tensors& p) {
    const Tensor y = conv2d(x[0], p[0], {}, 2, 1, 1, 20);
    return Tensors{linear(flatten(conv2d(y, p[1], {}, 1, 0, 1, 20), 1), p[2])};
  };
  std::vector<export_models::Subject> subjects = export_models::subjects();
  const std::vector<Shape> weights = {{20, 1, 3, 3}, {40, 1, 1, 1}, {19, 360}};
  subjects.push_back(
      {"depthwise", std::make_shared<Function>(depthwise, weights), {}, randn({2, 20, 5, 6}), randn({3, 20, 5, 6})});
  Recipe attending;
  attending.attention["*"] = {};
  Tensors inputs = {subjects[1].example};
  std::vector<std::shared_ptr<Module>> models = {
      export_models::calibrated(subjects[1].model, attending, subjects[1].other)};
  std::vector<std::string> names = {"integer attention"};
  for (const export_models::Subject& subject : subjects) {
    for (const auto& [name, recipe] : recipes) {
      models.push_back(export_models::calibrated(subject.model, recipe, subject.other));
      names.push_back(subject.name + ", " + name);
      inputs.push_back(subject.example);
    }
  }
  Function all([&](const Tensors& given, const Tensors&) {
    Tensors outputs;
    for (const auto& model : models) outputs.push_back((*model)(given[outputs.size()]));
    return outputs;
  });
  Compiled compiled;
  compiled.add("layers", all, inputs);
  compiled.build(c_compilers().back() + " -std=c99 -march=native");
  const int wrong = compiled.first_difference("layers", all, inputs);
  CHECK_MESSAGE(wrong == -1, names[static_cast<std::size_t>(std::max(wrong, 0))]);
}

// Every exponent, with zeros, infinities and NaN, and many ordinary values.
Tensor awkward_floats() {
  std::vector<std::uint32_t> bits = {0, 0x80000000, 0x7F800000, 0xFF800000, 0x7FC00000, 1, 0x3F800000, 0x3F000000};
  bits.insert(bits.end(), {0xC219E0F1, 0xC2300F34, 0xC2A2E3BC});  // halfway between two exponents of e^x
  while (bits.size() < 4096) bits.push_back(static_cast<std::uint32_t>(bits.size() * 2654435761U));
  return concat({from_memory(bits.data(), {4096}, DType::f32), randn({2048}) * 3, randn({2048}) * 60}, 0);
}

TEST_CASE("compilers and their flags change no bit") {
  manual_seed(3);
  Function functions([](const Tensors& in, const Tensors&) {
    const Tensor &x = in[0], &y = in[1], rows = reshape(x, {-1, 512});
    return Tensors{exp(x),
                   expm1(x),
                   log(x),
                   log1p(x),
                   sin(x),
                   cos(x),
                   tan(x),
                   asin(x),
                   acos(x),
                   atan(x),
                   tanh(x),
                   erf(x),
                   sigmoid(x),
                   silu(x) + y,
                   gelu(x),
                   gelu(x, GeluForm::tanh),
                   pow(x, y),
                   x * y + x,
                   x / 4 + y,
                   floor(x),
                   ceil(x),
                   round(x),
                   minimum(x, y),
                   x.to(DType::f16),
                   x.to(DType::bf16),
                   x.to(DType::i8),
                   x.to(DType::i64).to(DType::bf16),
                   softmax(rows, 1),
                   layer_norm(rows, {512}),
                   sum(rows, 1),
                   amax(rows, 1)};
  });
  const Tensors floats = {awkward_floats(), flip(awkward_floats(), {0})};
  const exact_models::Case cnn = exact_models::cases()[2];
  const auto quantized = cnn.calibrated();
  Compiled compiled;
  compiled.add("functions", functions, floats);
  compiled.add("cnn", *quantized, {cnn.input});
  std::vector<std::string> commands = {c_compilers()[0] + " -std=c99 -Os"};
  for (const std::string& compiler : c_compilers())
    commands.push_back(compiler + " -O3 -march=native -ffp-contract=fast");
  const std::vector<std::string> isas = available_cpu_isas();
  if (std::count(isas.begin(), isas.end(), "avx2") != 0) commands.push_back(c_compilers().back() + " -O1 -mavx2");
  for (const std::string& command : commands) {
    INFO(command);
    compiled.build(command);
    CHECK(compiled.first_difference("functions", functions, floats) == -1);
    CHECK(compiled.first_difference("cnn", *quantized, {cnn.input}) == -1);
  }
  const std::string refused = c_compilers()[0] + " -ffast-math -E '" + compiled.folder / "cnn.c" + "' 2>&1";
  CHECK(std::system((refused + " | grep -q 'error.*fno-fast-math'").c_str()) == 0);
}

TEST_CASE("a model's names stay text, an index is checked, and what no input changes is given too") {
  Function model(
      [](const Tensors& x, const Tensors& p) {
        return Tensors{embedding(x[0], p[0]), p[0] * 2, x[0]};
      },
      {{5, 3}});
  const Tensors ids = {index_tensor({4, 0}, {2})};
  const auto loaded = reloaded(model, ids, {{"*/ #error\n#error \\"}, {"?\?/", "/*", "\"\xC3\xA9"}});
  loaded->to(Device::cpu());
  Compiled compiled;
  compiled.add("named", *loaded, ids);
  compiled.build(c_compilers()[0] + " -std=c99");
  CHECK(compiled.first_difference("named", *loaded, ids) == -1);
  CHECK(compiled.run("named", {index_tensor({5, 0}, {2})}, loaded->call(ids)).empty());
  const std::string header = detail::read_file(compiled.folder / "named.h");
  CHECK(header.find("#define NAMED_INPUT_0_BYTES 16 /* \"\\x2a/ #error\\x0a") != std::string::npos);
}

TEST_CASE("weights stay packed, and the workspace holds only what is alive") {
  const auto three = [](const Tensors& x, const Tensors& p) {
    return Tensors{linear(linear(linear(linear(x[0], p[0]), p[1]), p[2]), p[3])};
  };
  const auto model = std::make_shared<Function>(three, std::vector<Shape>(4, {256, 256}));
  const Tensor x = randn({1, 256});
  Compiled compiled;
  const auto footprint = [&](const Precision& precision) {
    return compiled.add("sized", *export_models::calibrated(model, {precision}, x), {x});
  };
  CHECK(compiled.add("floats", *model, {x}).workspace_bytes == 2 * 256 * 4);
  CHECK(footprint({}).workspace_bytes == 2 * 256);
  CHECK(footprint({}).weight_bytes == 4 * (256 * 256 + 256 * 8));
  CHECK(footprint({Scheme::per_channel_symmetric(3)}).weight_bytes == 4 * (256 * 256 * 3 / 8 + 1 + 256 * 8));
  CHECK(footprint({Scheme::parse("uneven_groups(4, 64)")}).weight_bytes == 4 * (256 * 256 / 2 + 1 + 256 * 4 * 8) + 16);
  CHECK(detail::read_file(compiled.folder / "floats.h").find("#define FLOATS_WORKSPACE_BYTES 2048\n") !=
        std::string::npos);
}

TEST_CASE("what cannot be written as C is refused by name, and leaves no file") {
  const TemporaryFolder folder;
  const Tensors x = {randn({2, 3})};
  Function noisy([](const Tensors& in, const Tensors&) { return Tensors{dropout(in[0], 0.5F, true)}; });
  Function reads([](const Tensors& in, const Tensors&) { return Tensors{in[0] * sum(in[0]).item()}; });
  CHECK_ERROR_SAYS(save_c(folder / "net.c", noisy, x), "dropout");
  CHECK_THROWS_AS(save_c(folder / "net.c", reads, x), Error);
  CHECK_ERROR_SAYS(save_c(folder / "net.cpp", noisy, x), "must end in .c");
  CHECK_ERROR_SAYS(save_c(folder / "3d.c", noisy, x), "must begin with a letter");
  CHECK(folder.file_count() == 0);
}

TEST_CASE("the search keeps to a limit on the workspace") {
  manual_seed(5);
  const auto network = [](const Tensors& x, const Tensors& p) {
    return Tensors{linear(relu(linear(relu(linear(x[0], p[0])), p[1])), p[2])};
  };
  const auto model = std::make_shared<Function>(network, std::vector<Shape>{{512, 16}, {24, 512}, {8, 24}});
  const Dataset data(randn({96, 16}), Tensor(), 32);
  QuantizeOptions options;
  options.candidates = {{Scheme::per_channel_symmetric(8)}, {Scheme::per_channel_symmetric(4)}};
  options.recipe = {};
  const TemporaryFolder folder;
  const auto workspace_under = [&](const Budget& budget) {
    const QuantizeResult result = quantize_model(model, data, Metric::divergence(), budget, options);
    return save_c(folder / "net.c", *result.model, {zeros({1, 16})}).workspace_bytes;
  };
  // Narrow weights are widened in the workspace, and float layers pass floats on.
  for (Budget budget : {Budget().max_drop(0.5), Budget().max_bytes(1000000)}) {
    CHECK(workspace_under(budget) > 1500);
    CHECK(workspace_under(budget.max_workspace_bytes(1500)) <= 1500);
  }
  CHECK_ERROR_SAYS(workspace_under(Budget().max_workspace_bytes(100)), "workspace");
}

}  // namespace
}  // namespace torshq::testing
