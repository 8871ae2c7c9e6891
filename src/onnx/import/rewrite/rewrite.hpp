// Rewriting a file into the standard ops that the library runs: local functions, the old forms of ops, ops that are
// defined by others, and ONNX Runtime's own.
#pragma once
#include <map>

#include "onnx/import/importer.hpp"

namespace torshq::detail::onnx {

// Puts each local function's body in place of its calls.
void inline_functions(ModelProto& model);
// Replaces each node that has an Expansion, which raises the model's opset. False if there is none. The model has
// passed require_supported().
bool expand_nodes(ModelProto& model, int opset);

// What a node can read.
struct NameScope {
  const TensorProto* constant(const std::string& name) const;
  const NodeProto* producer(const std::string& name, const char* op) const;

  const NameScope* outer;
  std::map<std::string, const TensorProto*> constants = {};
  std::map<std::string, const NodeProto*> producers = {};
};

// Writes the nodes that replace one, from formulas such as "h=Relu($0); Mul(h,~@alpha)".
//
// Statements stand between semicolons. Each assigns to letters, or to the node's outputs "#0", "#1"; one that does not
// assign gives output 0. A value is one of these:
//   Op<name=setting,...>(value,...)  Add, Sub and Mul give their first operand if the second is absent
//   $2, a, #1, _                     an input, a letter, an output, and nothing
//   $2|value, $2?value               the value in place of an absent input; and the value only if the input is there
//   1, 0.5, [1,2], @name             constants, of i64 or f32. The last is an attribute of the node
//   ~value                           with the type of input 0
// A setting is a constant, a word, or {statements} for a branch. A "*" passes on those attributes that the op takes.
class Rewrite {
 public:
  Rewrite(NodeProto replaced, const NameScope& names, std::vector<NodeProto>& written, std::size_t& fresh_names)
      : node(std::move(replaced)), scope(names), written_(written), fresh_names_(fresh_names) {}

  void operator()(std::string_view formula);
  void add_defaults(std::string_view settings);
  void store(char letter, const std::string& stem, TensorProto tensor);

  std::string input(std::size_t position) const { return position < node.inputs.size() ? node.inputs[position] : ""; }
  bool has(std::size_t position) const { return !input(position).empty(); }
  const TensorProto* constant(std::size_t position) const { return scope.constant(input(position)); }
  std::int64_t integer(const char* attribute) const;  // 0 if it is left out

  NodeProto node;
  const NameScope& scope;
  std::map<std::string, std::string> named;  // the values of letters and outputs

 private:
  bool take(char mark);
  std::string word();
  std::string fresh(const std::string& stem = "/rewritten");
  std::string statements(bool in_branch);
  std::string value();
  std::string call(const std::string& op);
  std::string write(std::string op, std::vector<std::string> inputs, std::vector<AttributeProto> attributes = {});
  AttributeProto setting();

  std::vector<NodeProto>& written_;
  std::size_t& fresh_names_;
  std::string_view text_;
};

// How an op is rewritten. The first five members are those of a StandardOp.
struct Expansion {
  const char* name;
  std::uint8_t least_inputs, most_inputs;
  const char* attributes;
  std::uint8_t most_outputs;
  const char* defaults;  // settings
  const char* formula;
  void (*prepare)(Rewrite&) = nullptr;  // runs before the formula
  int before_opset = INT32_MAX;
};
Span<Expansion> standard_expansions();
// Of either domain.
Span<Expansion> quantized_expansions(bool of_runtime);
Span<Expansion> fused_expansions();
const Expansion* find_expansion(const NodeProto& node, std::int64_t opset);

// Where the node turns an integer product into floats, writes that as a product of dequantized values.
bool rewrite_scaled_product(Rewrite& rewrite);
// ONNX Runtime's attention, from the letters x (the three projections, side by side), m (a mask), p (the past) and
// b (added to the scores).
void write_packed_attention(Rewrite& rewrite);

// In a node's metadata: its layers measure one range for each of their inputs.
inline constexpr const char* kQuantizesInputs = "torshq.quantizes_inputs";
// In a DequantizeLinear's: its layer rounds the input of each block of weights.
inline constexpr const char* kQuantizesGroups = "torshq.quantizes_groups";

}  // namespace torshq::detail::onnx
