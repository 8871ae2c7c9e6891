// An op's attributes by name. Saving, loading and comparing ops all go through these.
#pragma once
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/dtype.hpp"
#include "base/shape.hpp"
#include "tensor/scalar.hpp"

namespace torshq::detail {

struct Attribute {
  // With the numbers that ONNX gives them. A tensor or a graph is held elsewhere.
  enum class Kind : std::int32_t { undefined, real, integer, string, tensor, graph, reals, integers, strings };

  static Attribute of_real(std::string name, double value);
  static Attribute of_integer(std::string name, std::int64_t value);
  static Attribute of_string(std::string name, std::string value);
  static Attribute of_integers(std::string name, std::vector<std::int64_t> values);

  bool operator==(const Attribute& other) const;  // NaN equals itself

  std::string name;
  Kind kind = Kind::undefined;
  // A single real, integer or string is a list of one.
  std::vector<double> reals = {};
  std::vector<std::int64_t> integers = {};
  std::vector<std::string> strings = {};
};
using Attributes = std::vector<Attribute>;

// What Op::fields() shows its attributes to. One Fields either notes them down, or sets them from such notes. The names
// are a stored format: none ever changes its meaning.
class Fields {
 public:
  Fields() = default;
  explicit Fields(Attributes given) : attributes_(std::move(given)), sets_(true) {}
  // All that was noted, or what was given and not asked for.
  Attributes& attributes() { return attributes_; }
  // For one that is left out where it has its default, as it is in older files.
  bool is_given(const char* name) const;

  Fields& operator()(const char* name, bool& value);
  Fields& operator()(const char* name, std::int32_t& value);
  Fields& operator()(const char* name, std::uint32_t& value);
  Fields& operator()(const char* name, std::int64_t& value);
  Fields& operator()(const char* name, float& value);
  Fields& operator()(const char* name, Scalar& value);
  Fields& operator()(const char* name, std::optional<Scalar>& value);
  Fields& operator()(const char* name, DType& value);
  Fields& operator()(const char* name, Shape& values);
  Fields& operator()(const char* name, std::int32_t (&pair)[2]);
  Fields& operator()(const char* name, std::vector<std::int64_t>& values);
  Fields& operator()(const char* name, std::vector<double>& values);
  // `words` are the enumerators' names in order, between bars. An empty one cannot be stored.
  template <class Enum>
  Fields& operator()(const char* name, Enum& value, const char* words) {
    value = static_cast<Enum>(choose(name, static_cast<int>(value), words));
    return *this;
  }

 private:
  // `own` itself, or the given one in its place, which is of the same kind.
  Attribute exchange(Attribute own);
  std::int64_t whole(const char* name, std::int64_t value, std::int64_t lo, std::int64_t hi);
  int choose(const char* name, int value, const char* words);

  Attributes attributes_;
  bool sets_ = false;
};

}  // namespace torshq::detail
