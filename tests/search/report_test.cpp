#include "io/file.hpp"
#include "io/json.hpp"
#include "quant/recipe_json.hpp"
#include "search/models.hpp"
#include "support/temporary_folder.hpp"

namespace torshq::testing {
namespace {

using detail::Json;

SensitivityResults results_for(const std::string& name) {
  const auto score = [&](const std::string& layer, const Precision& precision) {
    if (layer == name && precision.weights.bits() == 1) throw Error(name);
    return precision.weights.bits() == 8 ? 0.749 : 0.25;
  };
  return analyze_layers({"first", name}, 0.75, score, {{{}, {Scheme::binary()}}});
}

TEST_CASE("the table has a row for each layer and a column for each precision") {
  CHECK(results_for("zweite Lage ä").str() ==
        "Drop in score with one layer quantized at a time: measured, where float has 0.75.\n"
        "\n"
        "layer               w8  binary  recommended\n"
        "               channel\n"
        "                    a8      a8\n"
        "first          0.00100   0.500  w8 channel, a8\n"
        "zweite Lage ä  0.00100  failed  w8 channel, a8\n"
        "zweite Lage ä at binary, a8 failed: zweite Lage ä\n");
}

TEST_CASE("layer names and messages stay text in every form") {
  const std::string name = "</td><script>alert('&\"')</script>\x1b[2J";
  const SensitivityResults results = results_for(name);
  CHECK_FALSE(contains(results.html(), "<script"));
  CHECK_FALSE(contains(results.html(), "alert('"));
  CHECK(contains(results.html(), "&lt;script&gt;alert(&#39;&amp;&quot;&#39;)"));
  CHECK_FALSE(contains(results.str(), "\x1b"));
  const Json json = Json::parse(results.json(), "report");
  const Json& layer = json.at("layers").as_array()[1];
  CHECK(layer.at("layer").as_string() == name);
  CHECK(layer.at("trials").as_array()[1].at("failure").as_string() == name);
  CHECK(layer.at("trials").as_array()[1].at("drop").is_null());
}

TEST_CASE("a search's report holds the recipe, the frontier and the histograms") {
  const auto model = seeded_model<SmallClassifier>();
  const SearchReport report =
      quantize_model(model, classifier_data(*model, 300), Metric::accuracy(), Budget().max_bytes(2500)).report;
  const TemporaryFolder folder;
  for (const char* name : {"report.json", "report.HTML", "report.txt"}) report.save(folder / name);
  CHECK_FAILS_WITH(report.save(folder / "report.pdf"), "report.pdf");
  CHECK(contains(detail::read_file(folder / "report.txt"), "Budget: at most 2.5 KB"));

  const Json json = Json::parse(detail::read_file(folder / "report.json"), "report");
  CHECK(detail::recipe_from(json.at("recipe")) == report.recipe);
  CHECK(json.at("chosen").at("bytes").as_uint64() == report.chosen.bytes);
  CHECK(json.at("frontier").as_array().back().at("bytes").as_uint64() == report.original.bytes);
  for (std::size_t point = 1; point < report.frontier.size(); ++point) {
    CHECK(report.frontier[point].bytes > report.frontier[point - 1].bytes);
    CHECK(report.frontier[point].drop < report.frontier[point - 1].drop);
  }

  const std::string page = detail::read_file(folder / "report.HTML");
  for (const char* part : {"class='chosen'", "class='predicted'", "class='bars'", "class='covered'", " picked"}) {
    CHECK(contains(page, part));
  }
  for (const char* part : {"http", "src=", "href=", "nan", "inf"}) CHECK_FALSE(contains(page, part));
}

}  // namespace
}  // namespace torshq::testing
