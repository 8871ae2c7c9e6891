#include <doctest/doctest.h>

#include "fuzz/csv_property.hpp"
#include "io/file.hpp"
#include "support/mutate.hpp"

namespace torshq {
namespace {

using Column = std::vector<double>;
using Times = std::vector<std::int64_t>;
constexpr std::int64_t kLeapDay = 1709164800;  // 2024-02-29

std::string csv_sample(const std::string& name) { return detail::read_file(TORSHQ_TESTS_DIR "/nn/files/" + name); }

std::string replaced(std::string text, const std::string& old_text, const std::string& new_text) {
  for (std::size_t at = 0; (at = text.find(old_text, at)) != std::string::npos; at += new_text.size())
    text.replace(at, old_text.size(), new_text);
  return text;
}

void check_is_the_sample(const std::string& bytes) {
  CAPTURE(bytes);
  const csv::Table table = csv::parse(bytes);
  CHECK(table.names == std::vector<std::string>{"load", "temperature"});
  CHECK(table.columns == std::vector<Column>{{1250.5, 980, 1100.25, 1005}, {-3.25, 0.5, 12, 7.75}});
  CHECK(table.times == Times{kLeapDay - 7200, kLeapDay - 3600, kLeapDay, kLeapDay + 3600});
}

void check_csv_error(const std::string& bytes, const char* message) {
  CHECK_THROWS_WITH_AS(csv::parse(bytes), doctest::Contains(message), csv::Error);
}

TEST_CASE("a CSV file reads the same however it was saved") {
  const std::string plain = csv_sample("plain.csv");
  check_is_the_sample(plain);
  check_is_the_sample(csv_sample("spreadsheet.csv"));
  for (const char* separator : {";", "\t", "|", " , "}) check_is_the_sample(replaced(plain, ",", separator));
  for (const char* end : {"\r\n", "\r", "\n\n", ",,\n,,\n", "\n# checked\n"})
    check_is_the_sample(replaced(plain, "\n", end));
  for (const char* title : {"sep=,\n", "\"Load,\n\"\"hourly\"\"\"\n", "2024\nExported,2024-03-01\n\n"})
    check_is_the_sample(title + plain);
  check_is_the_sample(replaced(plain, "1250.5,-3.25",
                               "\"1,250.5\",\xE2\x88\x92"
                               "325e-2"));
  check_is_the_sample(replaced(plain, "1250.5",
                               "1\xA0"
                               "250.5"));
  check_is_the_sample(replaced(replaced(plain, " ", ","), "time,", "day,time,"));
  check_is_the_sample(replaced(plain, "\n2024-02-29 00", "\ntime,load,temperature\n2024-02-29 00"));
  std::string wide = "\xFF\xFE";
  for (const char c : plain) wide += {c, '\0'};
  check_is_the_sample(wide);
}

TEST_CASE("dates are read in their usual forms") {
  for (const char* date : {"2024-02-29T13:30:00Z", "2024/2/29 13:30", "2/29/2024 1:30 PM", "29/02/24 13:30:00.000",
                           "29-Feb-24 13:30", "\"February 29, 2024 13:30\"", "2024-02-29 15:00+01:30"}) {
    CAPTURE(date);
    CHECK(csv::parse("when,x\n" + std::string(date) + ",1").times == Times{kLeapDay + 48600});
  }
  CHECK(csv::parse("month,x\n2024-03-01,3\n2024-02-01,2\n2024-01-01,1\n").columns[0] == Column{1, 2, 3});
}

TEST_CASE("text and row numbers are not features") {
  const csv::Table table = csv::parse(
      ",site,notes,\xB0"
      "C\n0,north,,5\n1,south,,6\n");
  CHECK(table.names == std::vector<std::string>{"\xC2\xB0"
                                                "C"});
  CHECK(table.ignored == std::vector<std::string>{"site", "notes"});
  CHECK(table.times.empty());
  CHECK(csv::parse("Title\ndate,0,1\n2024-01-01,5,6\n").names == std::vector<std::string>{"0", "1"});
}

TEST_CASE("a gap or a stray cell is named by row and column") {
  const std::string plain = csv_sample("plain.csv");
  check_csv_error(replaced(plain, "980", "N/A"), "row 3, column 2 ('load'): there is a gap");
  check_csv_error(replaced(plain, "1250.5,-3.25", ""), "row 2, column 2 ('load'): there is a gap");
  check_csv_error(replaced(plain, ",12\n", "\n"), "row 4, column 3 ('temperature'): there is a gap");
  check_csv_error(replaced(plain, "980", "9.8.0"), "row 3, column 2 ('load'): '9.8.0' is not a number");
  check_csv_error(replaced(plain, "0.5\n", "0,5\n"), "row 3, column 4");
  check_csv_error(replaced(plain, "01:00:00", "02:00:00"), "row 5, column 1 ('time'): '2024-02-29 02:00:00' follows");
  check_csv_error(replaced(plain, "01:00:00", "00:00:00"), "repeated");
  check_csv_error(replaced(plain, "2024-02-29", "2023-02-29"),
                  "row 4, column 1 ('time'): '2023-02-29 00:00:00' is not a date");
  check_csv_error(replaced(plain, "2024-02-28 22:00:00,1250.5", "first,?"), "row 2, column 2");
  check_csv_error("index,x\n1,5\n2,5\n3,5\n5,5\n", "row 5, column 1 ('index')");
  check_csv_error("x,share\n1,5%\n2,6%\n", "row 2, column 2 ('share'): '5%' is not a number");
  check_csv_error("site,x\na,1\nTotal,1\n", "row 3, column 1");
  check_csv_error("x,x\n1,2\n", "used twice");
  check_csv_error("x,y\n1,\"2\n3,4\n", "row 2: a quote is never closed");
  check_csv_error("1,2\n3,4\n", "no row of column names");
  check_csv_error("\r\n", "empty");
  check_csv_error("x,y\n", "no row of numbers");
  check_csv_error("PK\3\4", "workbook");
  CHECK_THROWS_WITH(csv::read("no such.csv"), "no such.csv: it cannot be opened");
}

TEST_CASE("what could be read in two ways is refused until an option settles it") {
  const std::string marks = "x;y\n1,250;3\n", dates = "day,x\n01/02/2024,1\n";
  check_csv_error(marks, "row 2, column 1 ('x'): '1,250' may have a decimal mark or a thousands mark");
  CHECK(csv::parse(marks, {0, ','}).columns[0] == Column{1.25});
  CHECK(csv::parse(marks, {0, '.'}).columns[0] == Column{1250});
  CHECK(csv::parse("x,y\n1.250,3\n").columns[0] == Column{1.25});
  check_csv_error("x;y\n1,5;2.5\n", "row 2, column 2 ('y'): '2.5' is not a number with a decimal comma");
  check_csv_error(dates, "row 2, column 1 ('day'): '01/02/2024' may begin with the day or the month");
  CHECK(csv::parse(dates, {0, 0, csv::DateOrder::day_first}).times == Times{kLeapDay - 28 * 86400});
  CHECK(csv::parse(dates, {0, 0, csv::DateOrder::month_first}).times == Times{kLeapDay - 58 * 86400});
}

TEST_CASE("a damaged CSV file is refused or read soundly") {
  for (const char* name : {"plain.csv", "spreadsheet.csv"}) {
    const std::string original = csv_sample(name);
    for (std::uint64_t seed = 0; seed < 1000; ++seed) {
      if (!csv::is_refused_or_read_soundly(testing::mutated(original, seed))) FAIL(name, ", seed ", seed);
    }
  }
}

}  // namespace
}  // namespace torshq
