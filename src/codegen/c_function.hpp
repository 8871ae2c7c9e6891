// One step of a plan, as it becomes a C function.
#pragma once
#include <map>
#include <string>
#include <vector>

#include "base/error.hpp"
#include "plan/frozen_draft.hpp"

namespace torshq::detail::c {

using Text = std::string;

const char* type_name(DType dtype);
Text literal(float value);
Text literal(std::int64_t value);
// For a comment. No text from a file can then end the comment, or join the next line to it.
Text inert(const std::string& words);

struct Term {
  Text variable;
  std::int64_t factor = 1;
};
// "i * 4 + j", without the terms that are 0. A variable is a name, a number or a product.
Text sum_of(const std::vector<Term>& terms, std::int64_t offset = 0);

// The read-only arrays of a file. Equal ones are kept once.
class Tables {
 public:
  Text name_of(DType dtype, std::string bytes);
  std::size_t bytes() const;
  Text definitions() const;

 private:
  std::map<std::pair<DType, std::string>, std::size_t> numbers_;
};

struct Array {
  Text name;
  Layout layout;  // with no offset
  DType dtype = DType::f32;

  std::int64_t extent(int axis) const { return layout.shape[axis]; }
  Text element(const Text& offset) const { return name + '[' + offset + ']'; }
  Text at(const std::vector<Text>& indices) const;
};

// A stretch of channels, short enough for its sums to stay in registers.
struct Block {
  Text first, width;  // the last block may be narrower
  std::int64_t most;
};

class Function {
 public:
  struct Argument {
    DType dtype;
    bool is_written;
    Text table = {};                       // or else
    std::int32_t slot = SlotUse::kAbsent;  // or else scratch memory
    std::size_t offset = 0, scratch_bytes = 0;
  };

  Function(const FrozenDraft& frozen, const DraftStep& written, Tables& tables)
      : step(written), frozen_(frozen), tables_(tables) {}

  // Each adds a parameter. A weight is stored densely, with its axes in `order` if there is one.
  Array input(std::size_t position, const Text& name, const Shape& order = {});
  Array output(std::size_t position, const Text& name);
  Text scratch(const Text& name, DType dtype, std::int64_t count);
  template <class T>
  Text table(const Text& name, DType dtype, const std::vector<T>& values) {
    return add_table(name, dtype, {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)});
  }
  // An f32 input's element, which is a literal if all are one known number.
  bool is_literal(std::size_t position) const;
  Text number(std::size_t position, const Text& name, const Text& index = "0");

  bool has(std::size_t position) const { return position < step.inputs.size() && step.inputs[position].present(); }
  bool gives(std::size_t position) const { return position < step.outputs.size() && step.outputs[position].present(); }
  const std::byte* known(std::size_t position) const { return frozen_.known(step.inputs[position]); }
  Constant constant(std::uint32_t slot) const { return frozen_.constants[slot]; }

  template <class... Parts>
  void line(const Parts&... parts) {
    add_line({parts...});
  }
  template <class... Parts>
  void open(const Parts&... parts) {
    add_line({parts..., " {"});
    ++depth_;
  }
  // Gives the index. With a count of 1 that is "0", and nothing opens.
  Text loop(const Text& name, std::int64_t count);
  Text loop(const Text& name, const Text& count);
  // The same, for a loop that should become vectors.
  Text lanes(const Text& name, const Text& count);
  // Blocks of up to `most`. Unless they are `fixed`, a smaller size that divides the count is preferred.
  Block blocks(const Text& name, std::int64_t count, std::int64_t most, bool fixed = false);
  // Gives the name, which is the value itself if that is as simple.
  Text let(const Text& name, const Text& value);
  int depth() const { return depth_; }
  void close_to(int depth);
  void return_if(const Text& failure);

  // A small step of a stream may be inlined, so that its results reach the next one in registers.
  bool is_inlined() const;
  void refuse(const std::string& cause) { refusal = cause; }
  bool can_fail() const { return can_fail_; }
  // From the parameters on.
  Text finish();

  const DraftStep& step;
  std::vector<Argument> arguments;
  std::string refusal;

 private:
  void add_line(std::initializer_list<Piece> pieces);
  Text add_table(const Text& name, DType dtype, std::string bytes);
  void add_parameter(const Text& name, Argument argument);

  const FrozenDraft& frozen_;
  Tables& tables_;
  std::vector<Text> parameters_;
  Text body_;
  int depth_ = 1;
  bool can_fail_ = false;
};

}  // namespace torshq::detail::c
