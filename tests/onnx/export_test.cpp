#include <doctest/doctest.h>

#include <algorithm>

#include "io/file.hpp"
#include "onnx/export_models.hpp"
#include "onnx/proto/proto.hpp"
#include "support/temporary_folder.hpp"

namespace torshq {
namespace {

namespace proto = detail::onnx;
using doctest::Contains;
using export_models::calibrated;
using export_models::Function;
using export_models::Subject;
using testing::TemporaryFolder;

std::string error_of(const std::function<void()>& work) {
  try {
    work();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}
#define CHECK_REFUSED(call, words) CHECK(doctest::String(error_of([&] { call; }).c_str()) == Contains(words))

Function of_inputs(Tensor (*body)(const Tensor&)) {
  return Function([body](const Tensors& inputs, const Tensors&) { return Tensors{body(inputs[0])}; });
}

std::vector<proto::TensorProto> initializers_of(const std::string& path, detail::Element type) {
  std::vector<proto::TensorProto> found;
  for (const proto::TensorProto& tensor : proto::parse(detail::map_file(path)).graph.initializers) {
    if (tensor.type == type && tensor.dims.size() > 1) found.push_back(tensor);
  }
  return found;
}

std::vector<std::string> warnings_of(const std::function<void()>& work) {
  std::vector<std::string> warnings;
  set_log_sink([&](const std::string& message) { warnings.push_back(message); });
  const detail::AtExit restore([] { set_log_sink({}); });
  work();
  return warnings;
}

const SaveOnnxOptions kDynamicRows = {{}, {}, {{"input", {{0, "rows"}}}}};

TEST_CASE("an exported float model gives its outputs at other sizes, and is exported as in eval()") {
  const TemporaryFolder folder;
  for (const Subject& subject : export_models::subjects()) {
    CAPTURE(subject.name);
    save_onnx(folder / "model.onnx", *subject.model, {subject.example}, options_for(subject));
    CHECK(subject.model->is_training());
    subject.model->eval();
    const auto loaded = load_onnx(folder / "model.onnx");
    for (const Tensor& x : {subject.example, subject.other})
      CHECK(allclose((*loaded)(x), (*subject.model)(x), 1e-4, 1e-4));
  }
}

TEST_CASE("an exported quantized model gives its outputs, whether it was written by hand or loaded") {
  const TemporaryFolder folder;
  for (const Subject& subject : export_models::subjects()) {
    save_onnx(folder / "float.onnx", *subject.model, {subject.example}, options_for(subject));
    const std::shared_ptr<Module> loaded = load_onnx(folder / "float.onnx");
    for (const auto& entry : export_models::recipes()) {
      for (const bool by_hand : {true, false}) {
        INFO(subject.name, ", ", entry.first, ", by hand: ", by_hand);
        const auto quantized = calibrated(by_hand ? subject.model : loaded, entry.second, subject.other);
        quantized->convert();
        save_onnx(folder / "model.onnx", *quantized, {subject.example},
                  by_hand ? options_for(subject) : SaveOnnxOptions());
        const auto again = load_onnx(folder / "model.onnx");
        CHECK(snr_db((*quantized)(subject.other), (*again)(subject.other)) > 50);
        if (entry.first == "inputs" || entry.first == "dynamic") continue;
        // Every layer is on the integer kernels again, and quantizes its input as it did.
        const auto before = quantized->layers(), after = QuantizedModel(again).layers();
        // Each step of an unrolled LSTM may have a range of its own, and is then a layer of its own.
        CHECK((subject.name == "recurrent" ? after.size() >= before.size() : after.size() == before.size()));
        const auto is_dynamic = [](const QuantizedLayerInfo& layer) {
          return layer.precision.dynamic && layer.name != "words" && layer.name != "places";  // these have no input
        };
        if (subject.name == "products") continue;  // a stack's dynamic ranges stay as they are spelled out
        CHECK(std::count_if(after.begin(), after.end(), is_dynamic) ==
              std::count_if(before.begin(), before.end(), is_dynamic));
      }
    }
  }
}

TEST_CASE("names and dynamic axes are kept, through a load, quantization and a second export") {
  const TemporaryFolder folder;
  const Subject tokens = export_models::subjects()[1];
  save_onnx(folder / "a.onnx", *tokens.model, {tokens.example},
            {{"ids"}, {"logits"}, {{"ids", {{0, "batch"}, {-1, "time"}}}}});
  const auto quantized = calibrated(load_onnx(folder / "a.onnx"), {}, tokens.other);
  save_onnx(folder / "b.onnx", *quantized, {});
  const auto again = load_onnx(folder / "b.onnx");
  CHECK(again->inputs()[0].name == "ids");
  CHECK(again->inputs()[0].axis_names == std::vector<std::string>{"batch", "time"});
  CHECK(again->outputs()[0].name == "logits");
  CHECK(again->outputs()[0].axis_names == std::vector<std::string>{"batch", "time", ""});
  CHECK(again->outputs()[0].shape == std::vector<std::int64_t>{-1, -1, 19});

  save_onnx(folder / "c.onnx", *again, {}, {{"words"}, {"scores"}});
  const auto renamed = load_onnx(folder / "c.onnx");
  CHECK(renamed->input_names() == std::vector<std::string>{"words"});
  CHECK(renamed->output_names() == std::vector<std::string>{"scores"});
  CHECK(equal((*renamed)(tokens.other), (*again)(tokens.other)));
  CHECK_REFUSED(save_onnx(folder / "d.onnx", *again, {}, kDynamicRows), "keeps the dynamic axes of its file");
}

TEST_CASE("a loaded model is written with the weights that it has now") {
  const TemporaryFolder folder;
  nn::Linear layer(5, 3);
  const Tensor x = randn({2, 4, 5});
  save_onnx(folder / "model.onnx", layer, {x});
  const auto loaded = load_onnx(folder / "model.onnx");
  for (Tensor& parameter : loaded->parameters()) parameter.assign(parameter * 2);
  save_onnx(folder / "model.onnx", *loaded, {});
  CHECK(allclose((*load_onnx(folder / "model.onnx"))(x), layer(x) * 2, 1e-5, 1e-5));
}

TEST_CASE("sizes that follow two axes are computed in the graph") {
  const TemporaryFolder folder;
  Function model = of_inputs([](const Tensor& x) {
    const std::int64_t rows = x.size(0), columns = x.size(1);
    const Tensor cells = reshape(arange(rows * columns), {rows, columns}) + sum(ones({rows + columns, 2}));
    return slice(x + cells, 1, -3, -1) / (2 * rows - 1);
  });
  save_onnx(folder / "model.onnx", model, {randn({4, 4})}, {{}, {}, {{"input", {{0, "rows"}, {1, "columns"}}}}});
  const Tensor x = randn({7, 30});
  CHECK(allclose((*load_onnx(folder / "model.onnx"))(x), model(x)));
}

TEST_CASE("4-bit weights take half a byte, and what ONNX cannot hold at its size is widened with a warning") {
  const TemporaryFolder folder;
  const std::string path = folder / "model.onnx";
  const Tensor x = randn({4, 64});
  const auto warnings_for = [&](const Precision& precision) {
    return warnings_of([&] { save_onnx(path, *calibrated(std::make_shared<nn::Linear>(64, 3), {precision}, x), {x}); });
  };
  CHECK(warnings_for({}).empty());
  CHECK(initializers_of(path, detail::Element::f32).empty());
  CHECK(warnings_for({Scheme::per_group(4, 16)}).empty());
  CHECK(initializers_of(path, detail::Element::i4).at(0).data.size == 64 * 3 / 2);
  CHECK(initializers_of(path, detail::Element::f32).at(0).dims == std::vector<std::int64_t>{4, 3});
  CHECK(warnings_for({Scheme::per_group(8, 4)}).at(0).find("default optimizations") != std::string::npos);
  CHECK(warnings_for({Scheme::ternary()}).at(0).find("2-bit weights are widened to int4") != std::string::npos);
  CHECK(warnings_for({Scheme::per_channel_symmetric(6)}).at(0).find("6-bit weights are widened to int8") !=
        std::string::npos);
  CHECK(warnings_for({Scheme::per_channel_symmetric(), Scheme::per_tensor_affine(4)}).at(0).find("uint8") !=
        std::string::npos);
}

TEST_CASE("tied layers share their codes in the file") {
  const TemporaryFolder folder;
  const Subject tokens = export_models::subjects()[1];
  const Precision exact = {Scheme::per_channel_symmetric(), Scheme::per_tensor_affine(), false, false};
  save_onnx(folder / "model.onnx", *calibrated(tokens.model, {exact}, tokens.other), {tokens.example});
  const std::vector<proto::TensorProto> codes = initializers_of(folder / "model.onnx", detail::Element::i8);
  CHECK(std::count_if(codes.begin(), codes.end(), [](const auto& tensor) { return tensor.data.size == 19 * 24; }) == 1);
}

TEST_CASE("one error lists every op that cannot be exported, and the old file stays") {
  const TemporaryFolder folder;
  const std::string path = folder / "model.onnx";
  detail::write_file(path, "old");
  Function model = of_inputs([](const Tensor& x) {
    const CustomOp twice{"twice", [](const Tensors& inputs) { return Tensors{inputs[0] * 2}; }, {}};
    return twice({dropout(x, 0.5F, true)})[0] + mse_loss(x, x);
  });
  for (const char* op : {"twice: ", "dropout: ", "mse_loss: "})
    CHECK_REFUSED(save_onnx(path, model, {randn({2, 3})}), op);
  CHECK(detail::read_file(path) == "old");
  CHECK(folder.file_count() == 1);
}

TEST_CASE("what would be right for the example alone is refused") {
  const TemporaryFolder folder;
  const std::string path = folder / "model.onnx";
  const Tensor example = randn({4, 3});
  Function branching = of_inputs([](const Tensor& x) { return sum(x).item() > 0 ? x : -x; });
  CHECK_REFUSED(save_onnx(path, branching, {example}), "cannot read its tensors");
  nn::GRU looping(3, 2);
  CHECK_REFUSED(save_onnx(path, looping, {example}, kDynamicRows),
                "\"rows\" cannot be dynamic: the model runs other ops");
  Function fixed = of_inputs([](const Tensor& x) { return reshape(x, {12}); });
  CHECK_REFUSED(save_onnx(path, fixed, {example}, kDynamicRows), "cannot become [12]");
  Function from_host = of_inputs([](const Tensor& x) { return x + tensor({static_cast<float>(x.size(0))}, {}); });
  CHECK_REFUSED(save_onnx(path, from_host, {example}, kDynamicRows), "host values");
  Function halving = of_inputs([](const Tensor& x) { return narrow(x, 0, 0, x.size(0) / 2); });
  CHECK_REFUSED(save_onnx(path, halving, {example}, kDynamicRows), "narrow: a size or a number follows");
  QuantizedModel uncalibrated(std::make_shared<nn::Linear>(3, 2));
  CHECK_REFUSED(save_onnx(path, uncalibrated, {example}), "not calibrated");
  CHECK(folder.file_count() == 0);
}

TEST_CASE("options that do not fit the model are named") {
  const TemporaryFolder folder;
  nn::Linear layer(3, 2);
  const auto save = [&](const SaveOnnxOptions& options) {
    save_onnx(folder / "model.onnx", layer, {randn({4, 3})}, options);
  };
  CHECK_REFUSED(save({{"a", "b"}}), "input_names has 2 names, but the model has 1 input");
  CHECK_REFUSED(save({{"x"}, {"x"}}), "two inputs or outputs are named \"x\"");
  CHECK_REFUSED(save({{}, {}, {{"x", {{0, "n"}}}}}), "dynamic_axes names \"x\", but the inputs are \"input\"");
  CHECK_REFUSED(save({{}, {}, {{"input", {{2, "n"}}}}}), "has 2 axes, so no axis 2");
  CHECK_REFUSED(save({{}, {}, {{"input", {{0, "n"}, {1, "n"}}}}}), "of two sizes in the example, 4 and 3");
  CHECK_REFUSED(save_onnx(folder / "none/model.onnx", layer, {randn({4, 3})}), "none/model.onnx");
}

}  // namespace
}  // namespace torshq
