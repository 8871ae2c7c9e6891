#include "io/json.hpp"

#include <cfloat>
#include <clocale>
#include <cmath>

#include "base/random.hpp"
#include "io/helpers.hpp"

namespace torshq::detail {
namespace {

Json parsed(const std::string& document) { return Json::parse(document, "config.json"); }

void check_invalid(const std::string& document, const std::string& cause) {
  check_refused([&] { parsed(document); }, {"config.json: invalid JSON at line ", cause});
}

bool has_german_locale() {
  const bool found = std::setlocale(LC_NUMERIC, "de_DE.UTF-8") != nullptr;
  std::setlocale(LC_NUMERIC, "C");
  return found;
}

TEST_CASE("JSON that Python wrote is read, escapes and all") {
  const Json document = parsed(sample("document.json"));
  CHECK(document.at("name").as_string() == "caf\xC3\xA9 \xF0\x9F\x98\x80 \"\n");
  CHECK(document.at("sizes").dump() == "[0,-1,18446744073709551615,0.5,1e-9]");
  CHECK(document.at("more").dump() == R"({"a":null,"b":[true,{}]})");
  CHECK(document.keys() == std::vector<std::string>{"name", "sizes", "more"});
  CHECK(document.find("absent") == nullptr);
}

TEST_CASE("JSON integers are exact over all of int64 and uint64") {
  CHECK(parsed("-9223372036854775808").as_int64() == INT64_MIN);
  CHECK(parsed("9007199254740993").as_int64() == 9007199254740993);
  CHECK(parsed("18446744073709551615").as_uint64() == UINT64_MAX);
  CHECK(parsed("18446744073709551616").as_double() == 0x1p64);
  CHECK(parsed("-9223372036854775809").as_double() == -0x1p63);
  CHECK(parsed("-0").as_uint64() == 0);
  CHECK(Json(INT64_MIN).dump() == "-9223372036854775808");
}

TEST_CASE("JSON numbers are written with the fewest digits") {
  CHECK(Json::array_of(std::vector<double>{1200, 0.5, 0.1, -0.000025, 1e-7, 1.5e300, 5e-324, -0.0}).dump() ==
        "[1200,0.5,0.1,-0.000025,1e-7,1.5e300,5e-324,-0.0]");
  CHECK(Json::array_of(Floats{0.1F, 99.99F, FLT_MAX}).dump() == "[0.1,99.99,3.4028235e38]");
  check_refused([] { return Json(NAN); }, {"cannot hold the number"});
  check_refused([] { return Json(-HUGE_VAL); }, {"cannot hold the number -inf"});
}

TEST_CASE("every finite float and double comes back from JSON with the same bits") {
  int changed = 0;
  for (std::uint64_t trial = 0; trial < 2000; ++trial) {
    const std::uint64_t bits = mix_bits(1, trial);
    const auto narrow_bits = static_cast<std::uint32_t>(bits);
    const auto wide = bit_cast<double>(bits);
    const auto narrow = bit_cast<float>(narrow_bits);
    if (!std::isfinite(wide) || !std::isfinite(narrow)) continue;
    changed += bit_cast<std::uint64_t>(parsed(Json(wide).dump()).as_double()) != bits;
    changed += bit_cast<std::uint32_t>(parsed(Json(narrow).dump()).as_float()) != narrow_bits;
  }
  CHECK(changed == 0);
  CHECK(parsed(Json(FLT_MAX).dump()).as_float() == FLT_MAX);
  CHECK(parsed("0.000e99999999999999999999").as_double() == 0);
}

TEST_CASE("a German locale changes no number that is written or read" * doctest::skip(!has_german_locale())) {
  const AtExit restore([] { std::setlocale(LC_ALL, "C"); });
  REQUIRE(std::setlocale(LC_ALL, "de_DE.UTF-8") != nullptr);
  REQUIRE(std::string(std::localeconv()->decimal_point) == ",");
  CHECK(Json::array().push(1200).push(1200.0).push(0.5).push(0.5F).dump() == "[1200,1200,0.5,0.5]");
  CHECK(parsed("1200").as_int() == 1200);
  CHECK(parsed("0.5").as_double() == 0.5);
  CHECK(parsed("1.25e2").as_float() == 125);
  CHECK(text(1200, " ", 0.5) == "1200 0.5");
}

TEST_CASE("written JSON is valid UTF-8, and safe inside a script element") {
  CHECK(Json(std::string("</script>\t\0\xFF", 12)).dump() == "\"\\u003c/script>\\t\\u0000\xEF\xBF\xBD\"");
  Json document = Json::object();
  document.set("a", 1).set("b", Json::array().push("x")).set("c", Json::array()).set("a", false);
  CHECK(document.dump(2) == "{\n  \"a\": false,\n  \"b\": [\n    \"x\"\n  ],\n  \"c\": []\n}");
}

TEST_CASE("JSON values are equal whatever the order of their members or the spelling of their numbers") {
  CHECK(parsed(R"({"a": 1, "b": [2.0]})") == parsed("\xEF\xBB\xBF\r\n{\"b\": [2], \"a\": 1e0}\r\n"));
  CHECK(parsed(R"({"a": 1, "b": 2})") != parsed(R"({"a": 1, "c": 2})"));
  CHECK(parsed("[1, 2]") != parsed("[2, 1]"));
  CHECK(parsed("-1") != parsed("18446744073709551615"));
}

TEST_CASE("invalid JSON is refused with its place and cause") {
  check_invalid("{\n \"\xC3\xA9\": tru}", "line 2, column 7: expected a value");
  check_invalid("", "found the end of the text");
  check_invalid("[1,]", "expected a value, found \"]\"; JSON allows no comma after the last item");
  check_invalid("// note\n{}", "JSON has no comments");
  check_invalid("[1 2]", "expected ',' or ']'");
  check_invalid("[01]", "expected ',' or ']'");
  check_invalid("{'a': 1}", "a key in double quotes");
  check_invalid("{\"a\" 1}", "expected ':'");
  check_invalid("{} {}", "expected the end");
  check_invalid("1.", "expected a digit");
  check_invalid("-Infinity", "JSON has no NaN or infinity");
  check_invalid("1e999", "too large");
  check_invalid("\"a", "a closing quote");
  check_invalid("\"a\n\"", "a closing quote");
  check_invalid(R"("\x")", "after a backslash");
  check_invalid(R"("\u12g4")", "hexadecimal");
  check_invalid(R"("\ud800x")", "surrogate");
  check_invalid(R"({"a": 1, "b": 2, "\u0061": 3})", "the key \"a\" twice");
  check_invalid("\xFF\xFE{", "UTF-16");
  for (const char* bytes : {"\xC0\x80", "\xE0\x80\x80", "\xED\xA0\x80", "\xF4\x90\x80\x80", "\xE2\x82", "\x80"}) {
    check_invalid(text('"', bytes, '"'), "expected UTF-8");
  }
}

TEST_CASE("JSON is limited in depth and in the number of values") {
  CHECK(parsed(std::string(Json::kMaxDepth, '[') + std::string(Json::kMaxDepth, ']')).is_array());
  check_invalid(std::string(100'000, '['), "column 65: values are nested more than 64 deep");
  std::string many(2 * Json::kMaxValues, '0');
  for (std::size_t at = 1; at < many.size(); at += 2) many[at] = ',';
  check_invalid("[" + many + "0]", "more than 4000000 values");
  CHECK(parsed("\"\\\"" + many + "\"").as_string().size() == many.size() + 1);
}

TEST_CASE("a JSON value of the wrong kind names the file, the value and what was found") {
  const ErrorSubject subject("model.json");
  check_refused([] { Json("8").as_int("bits"); }, {"model.json: bits should be an integer, but is the string \"8\""});
  check_refused([] { Json(-1).as_uint64("size"); }, {"size should be a non-negative integer, but is -1"});
  check_refused([] { Json(1LL << 31).as_int(); }, {"32 bits"});
  check_refused([] { Json(UINT64_MAX).as_int64(); }, {"below 2^63"});
  check_refused([] { Json(1e39).as_float(); }, {"range of f32"});
  check_refused([] { Json::object().at("layers"); }, {"model.json: the key \"layers\" is missing"});
  check_refused([] { Json::array().at("layers"); }, {"an object with the key \"layers\", but is an array"});
}

}  // namespace
}  // namespace torshq::detail
