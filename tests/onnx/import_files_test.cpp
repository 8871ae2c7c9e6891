#include "fuzz/onnx_property.hpp"
#include "io/file.hpp"
#include "onnx/builder.hpp"
#include "ops/layers/products.hpp"
#include "support/mutate.hpp"
#include "support/temporary_folder.hpp"

namespace torshq::detail::onnx::importing {
namespace {

std::string sample_path(const std::string& name) { return TORSHQ_TESTS_DIR "/onnx/files/" + name + ".onnx"; }

TEST_CASE("a file from the onnx package is parsed, with elements that are listed one by one") {
  const std::string bytes = read_file(sample_path("images"));
  const ModelProto model = parse(properties::bytes_of(bytes));
  CHECK(model.ir_version == 10);
  CHECK(model.opsets.at(0).version == 21);
  CHECK(model.graph.inputs.at(0).shape.at(0).name == "n");
  CHECK(model.graph.inputs.at(0).shape.at(2).extent == 5);
  CHECK(model.graph.nodes.at(3).find("strides")->integers == Integers{2, 1});
  CHECK(model.graph.nodes.at(6).inputs == Names{"p", "", "up"});
  CHECK(constant_value(model.graph.initializers.at(0)).tensor.to_vector<int>() ==
        std::vector<int>{1, -2, 3, 4, 5, -128, 7, 8});
  CHECK(constant_value(model.graph.initializers.at(1)).tensor.to_vector() == std::vector<float>{0.5, 0.25});
}

TEST_CASE("an If takes the branch that its input's shape chooses") {
  const auto model = load_onnx(sample_path("branches"));
  // One step from a state of 0 gives (1 - sigmoid(x)) * tanh(3 x).
  const Tensor first = full({1, 2, 1}, 0.26761143);
  check_close((*model)(ones({1, 2, 1})), -first);
  const Tensors longer = model->call({ones({4, 2, 1})});
  CHECK(longer[0].shape() == Shape{4, 2, 1});
  CHECK(longer[0].to_vector()[0] == doctest::Approx(first.to_vector()[0]));
  CHECK(longer[1].to_vector<int>() == std::vector<int>{3, 3});
}

TEST_CASE("one error lists all that is not supported, each with a node's name") {
  Builder graph(6);
  std::string x = graph.input("x", {1, 2}, Element::f64);
  x = graph.op("StringSplit", {graph.op("StringSplit", {x}, {}, "first split")});
  x = graph.op("Relu", {x}, {whole("slope", 1)}, "odd relu");
  x = graph.op("RNN", {x, x, x}, {whole("layout", 2), whole("direction", 3)}, "cell");
  x = graph.op("ConvTranspose", {x, x}, {wholes("kernel_shape", {3, 3, 3})}, "volume");
  x = graph.op("Conv", {x, x}, {wholes("kernel_shape", {3, 3, 3, 3}), wholes("strides", {1, 1, 1, 1})}, "film");
  x = graph.op("Cast", {x}, {whole("to", 8)}, "words");
  x = graph.op("Concat", {x}, {}, "joint");
  x = graph.op("BeamSearch", {x}, {}, "theirs");
  graph.model.graph.nodes.back().domain = "com.microsoft";
  graph.output(graph.op("Add", {x}, {}, "lonely"));
  check_refused([&] { graph.load(); },
                {"opset 6", "the input 'x': the type double", "StringSplit node 'first split': the op (and 1 more)",
                 "Relu node 'odd relu': the attribute 'slope'", "RNN node 'cell': the attribute 'layout' = 2",
                 "the attribute 'direction' with a value of this type",
                 "ConvTranspose node 'volume': a window of 3 axes", "Conv node 'film': a window of 4 axes\n",
                 "Cast node 'words': a cast to string", "Concat node 'joint': leaving out 'axis'",
                 "com.microsoft.BeamSearch node 'theirs': the op", "Add node 'lonely': 1 inputs"});
}

TEST_CASE("a broken graph is refused with the cause") {
  Builder graph;
  graph.output(graph.op("Add", {graph.input("x", {2}), "w"}, {}, "sum"));
  check_refused([&] { graph.load(); }, {"Add node 'sum' needs 'w'"});
  graph.stored("w", ones({3}));
  check_refused([&] { (*graph.load())(placed(ones({2}))); }, {"Add node 'sum'", "[2]", "[3]"});
  graph.model.graph.initializers[0].dims = {std::int64_t{1} << 40};
  check_refused([&] { graph.load(); }, {"tensor 'w'", "12"});
  graph.model.graph.initializers[0].dims = {3};
  graph.stored("w", ones({2}));
  check_refused([&] { graph.load(); }, {"two values are named 'w'"});
}

TEST_CASE("external data is read from inside the model's folder, and from nowhere else") {
  const testing::TemporaryFolder folder;
  const Tensor weight = randn({3, 2}), x = randn({4, 3});
  Builder graph;
  graph.output(graph.op("MatMul", {graph.input("x", {4, 3}), graph.stored("fc.weight", weight)}));
  TensorProto& stored = graph.model.graph.initializers[0];
  write_file(folder / "weights.bin", "odd" + std::string(stored.data.view()) + "more");
  const auto load = [&](const std::string& location, const char* offset) {
    stored.external = {{"location", location}, {"offset", offset}, {"length", "24"}};
    write_file(folder / "model.onnx", serialize(graph.model));
    return load_onnx(folder / "model.onnx");
  };
  check_close((*load("weights.bin", "3"))(x), matmul(x, weight));
  check_refused([&] { graph.load(); }, {"'weights.bin'; load the model from its path"});
  check_refused([&] { load("weights.bin", "8"); }, {"model.onnx", "tensor 'fc.weight'", "needs 24 bytes"});
  check_refused([&] { load("weights.bin", "-1"); }, {"its offset is '-1'"});
  check_refused([&] { load("missing.bin", "3"); }, {"missing.bin"});
  check_refused([&] { load("../weights.bin", "3"); }, {"not a file inside its folder"});
  check_refused([&] { load(folder / "weights.bin", "3"); }, {"not a file inside its folder"});

  stored.external = {{"location", "weights.bin"}, {"offset", "3"}};
  write_file(folder / "model.onnx", serialize(graph.model));
  check_close((*load_onnx(folder / "model.onnx"))(x), matmul(x, weight));
}

TEST_CASE("what is not a model, or is beyond the limits, is refused") {
  const auto load = [](const std::string& bytes) { load_onnx(bytes.data(), bytes.size()); };
  check_refused([&] { load("version https://git-lfs.github.com/spec/v1\n"); }, {"LFS"});
  check_refused([&] { load("PK\3\4archive/data.pkl"); }, {"zip archive", "torch.onnx.export"});
  check_refused([&] { load(std::string("\2\0\0\0\0\0\0\0{}", 10)); }, {"safetensors", "torch.onnx.export"});
  check_refused([&] { load("\x1F\x8B\x08"); }, {"gzipped"});
  check_refused([&] { load("\x08\x07"); }, {"it has no graph"});
  check_refused([&] { load(read_file(sample_path("tokens")).substr(0, 99)); }, {"truncated"});

  ModelProto nested;
  for (int depth = 0; depth <= kMaxGraphNesting; ++depth) {
    nested.graph = {"", {{"If", {}, {}, {AttributeProto::of_graph("then_branch", nested.graph)}}}};
  }
  check_refused([&] { load(serialize(nested)); }, {"nested more than 16 deep"});
  std::string producers;
  for (std::size_t count = 0; count <= kMaxEntries; ++count) producers.append("\x12", 2);
  check_refused([&] { load(producers); }, {"more than 2000000"});
}

TEST_CASE("every truncation of a model is refused, and a mutated one is refused or runs") {
  const auto judge = [](const std::string& bytes) {
    const std::vector<char> exact(bytes.begin(), bytes.end());
    return properties::onnx_model(Bytes::borrowed(exact.data(), exact.size()));
  };
  for (const char* name : {"images", "tokens", "branches"}) {
    INFO(name);
    const std::string original = read_file(sample_path(name));
    REQUIRE(judge(original) == properties::Verdict::read);
    for (std::size_t size = 0; size < original.size(); ++size) {
      if (judge(original.substr(0, size)) != properties::Verdict::refused) FAIL("it was read when cut to ", size);
    }
    for (std::uint64_t seed = 0; seed < 1000; ++seed) {
      if (judge(testing::mutated(original, seed)) == properties::Verdict::broken) FAIL("seed ", seed);
    }
  }
}

}  // namespace
}  // namespace torshq::detail::onnx::importing
