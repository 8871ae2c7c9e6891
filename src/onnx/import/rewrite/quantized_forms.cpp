// Ops on codes, as float ops between DequantizeLinear and QuantizeLinear. That form is what the integer kernels take.
#include "onnx/import/rewrite/rewrite.hpp"

namespace torshq::detail::onnx {
namespace {

// Of a MatMulInteger or a ConvInteger: the scale of its input, if that was quantized as the model runs.
std::string measured_scale(const Rewrite& r, const NodeProto& product) {
  const NodeProto* source = r.scope.producer(product.inputs[0], "DynamicQuantizeLinear");
  const bool fits = source != nullptr && source->outputs.size() == 3 && product.inputs.size() > 2 &&
                    source->outputs[0] == product.inputs[0] && source->outputs[2] == product.inputs[2];
  return fits ? source->outputs[1] : "";
}

bool has_stored_weight(const Rewrite& r, const NodeProto& product) {
  std::string codes = product.inputs[1];
  for (const char* op : {"Transpose", "Cast"}) {
    if (const NodeProto* step = r.scope.producer(codes, op)) codes = step->inputs[0];
  }
  const TensorProto* weight = r.scope.constant(codes);
  return weight != nullptr && (product.op == "ConvInteger" || weight->dims.size() == 2);
}

// With the letters s and w as the scales of the input and of the weight.
std::string dequantized_product(Rewrite& r) {
  r("x=DequantizeLinear($0,s,$2)");
  if (r.has(3)) r("w=Expand(w,Shape($3))");
  return r.node.op == "ConvInteger" ? "Conv<*>(x,DequantizeLinear<axis=0>($1,w,$3))"
                                    : "MatMul(x,DequantizeLinear<axis=1>($1,w,$3))";
}

void prepare_integer_product(Rewrite& r) {
  if (!(r.named["s"] = measured_scale(r, r.node)).empty() && has_stored_weight(r, r.node)) {
    r("w=1.0");
    return r("Cast<to=6>(Round(Div(" + dequantized_product(r) + ",s)))");
  }
  // Exactly. In halves of a byte, a convolution's sums fit an f32.
  r(r.node.op == "ConvInteger"
        ? "x=DequantizeLinear($0,1.0,$2); w=DequantizeLinear<axis=0>($1,Expand(1.0,Shape($3|1)),$3); "
          "h=Round(Div(x,16.0));"
          "Add(Mul(Cast<to=6>(Conv<*>(h,w)),Cast<to=6>(16)),Cast<to=6>(Conv<*>(Sub(x,Mul(h,16.0)),w)))"
        : "z=$2?Cast<to=6>($2); z=z?If<then_branch={Unsqueeze(z,[1])},else_branch={z}>(Equal(Size(Shape(z)),1));"
          "MatMul(Sub(Cast<to=6>($0),z),Sub(Cast<to=6>($1),$3?Cast<to=6>($3)))");
}

// Each row of the input has at least `count` codes, the first one lowest. They become 4-bit or 8-bit elements.
void store_unpacked(Rewrite& r, char letter, std::size_t position, std::int64_t rows, std::int64_t count) {
  const TensorProto* packed = r.constant(position);
  const auto bits = static_cast<std::size_t>(r.integer("bits")), width = static_cast<std::size_t>(count);
  if (packed == nullptr || packed->type != Element::u8)
    fail_on_input("input ", position, " is supported only as stored uint8 codes");
  const std::size_t row_bytes = rows > 0 ? packed->data.size / static_cast<std::size_t>(rows) : 0;
  if (count < 1 || row_bytes * static_cast<std::size_t>(rows) != packed->data.size || row_bytes * 8 / bits < width)
    fail_on_input("input ", position, " does not hold ", rows, " rows of ", count, " codes");
  TensorProto codes{packed->name, bits == 8 ? Element::u8 : Element::u4, {rows, count}, packed->data};
  if (bits == 2 || row_bytes * 8 / bits != width) {
    const std::size_t total = static_cast<std::size_t>(rows) * width, wide = bits == 8 ? 8 : 4;
    std::string bytes((total * wide + 7) / 8, '\0');
    for (std::size_t at = 0; at < total; ++at) {
      const std::size_t from = at / width * row_bytes * 8 + at % width * bits;
      const unsigned code = (static_cast<unsigned>(packed->data.data[from / 8]) >> (from % 8)) & ((1U << bits) - 1);
      char& byte = bytes[at * wide / 8];
      byte = static_cast<char>(static_cast<unsigned char>(byte) | code << (at * wide % 8));
    }
    codes.data = make_tensor("", codes.type, {}, bytes.data(), bytes.size()).data;
  }
  r.store(letter, r.input(position) + "_quantized", std::move(codes));
}

// Gives the letter w: the weight [rows, depth] of codes in blocks along its rows, with the scales at input 2.
void write_blocked_weight(Rewrite& r, std::size_t position, std::int64_t rows, std::int64_t depth) {
  const std::int64_t block = window_size("block_size", r.integer("block_size"));
  if (block == 0) fail_on_input("its block_size is 0");
  store_unpacked(r, 'c', position, rows, depth);
  const auto middle = static_cast<std::uint8_t>(1 << (r.integer("bits") - 1));
  if (r.has(3)) {
    store_unpacked(r, 'z', 3, rows, (depth + block - 1) / block);
  } else {
    r.store('z', "/middle", make_tensor("", middle == 128 ? Element::u8 : Element::u4, {}, &middle, 1));
  }
  r(text("w=DequantizeLinear<axis=1,block_size=@block_size>(c,Reshape(Cast<to=1>($2),[", rows, ",-1]),z)"));
}

void prepare_matmul_n_bits(Rewrite& r) {
  if (r.has(4)) fail_on_input("the input g_idx is not supported");
  if (r.integer("accuracy_level") == 4) r.node.metadata.emplace_back(kQuantizesGroups, "");
  write_blocked_weight(r, 1, r.integer("N"), r.integer("K"));
  const bool is_f32 = r.constant(2) != nullptr && r.constant(2)->type == Element::f32;
  r(is_f32 ? "Add(MatMul($0,Transpose(w)),$5)" : "Add(~MatMul(Cast<to=1>($0),Transpose(w)),$5)");
}

void prepare_gather_blocks(Rewrite& r) {
  const TensorProto* table = r.constant(0);
  if (table == nullptr || table->type != Element::u8)
    return r("w=DequantizeLinear<axis=@quantize_axis,*>($0,Cast<to=1>($2),$3)");
  if (table->dims.size() != 2 || r.integer("quantize_axis") % 2 == 0)
    fail_on_input("packed codes are supported only in a matrix, in blocks along its rows");
  write_blocked_weight(r, 0, table->dims[0], window_size("a width", table->dims[1]) * 8 / r.integer("bits"));
}

// The file's matrices are transposed, and have a scale for each direction or for each gate.
void prepare_dynamic_lstm(Rewrite& r) {
  const NodeProto given = r.node;
  for (const std::size_t which : {0U, 1U}) {
    r.node.inputs = {given.inputs[1 + which], given.inputs[8 + 2 * which], given.inputs[9 + 2 * which]};
    r("t=Transpose<perm=[0,2,1]>($0); g=Shape<end=2>(t); e=Concat<axis=0>(Shape<end=1>(t),[-1]);"
      "s=Reshape(Expand(Reshape($1,e),g),[-1]); z=Reshape(Expand(Reshape($2,e),g),[-1])");
    r(text(which == 0 ? 'w' : 'r', "=Reshape(DequantizeLinear<axis=0>(Flatten<axis=2>(t),s,z),Shape(t))"));
  }
  r.node = given;
  r.node.metadata.emplace_back(kQuantizesInputs, "");
}

void prepare_linear_concat(Rewrite& r) {
  const std::vector<std::string> given = r.node.inputs;
  if (given.size() % 3 != 2) fail_on_input("it needs a scale and a zero point for each input");
  for (std::size_t at = 2; at < given.size(); at += 3) {
    r.node.inputs = {given[0], given[1], given[at], given[at + 1], given[at + 2]};
    r(at == 2 ? "y=DequantizeLinear($2,$3,$4)" : "y=Concat<*>(y,DequantizeLinear($2,$3,$4))");
  }
}

void prepare_linear_softmax(Rewrite& r) {
  r("x=DequantizeLinear($0,$1,$2)");
  r(r.integer("opset") < 13 ? "y=Reshape(Softmax(Flatten<*>(x)),Shape(x))" : "y=Softmax<*>(x)");
}

#define TORSHQ_CONV_ATTRIBUTES "auto_pad=NOTSET|SAME_UPPER|SAME_LOWER|VALID pads:I strides:W kernel_shape:W "
// Of one input and of two. Without a zero point the result has the input's type.
#define TORSHQ_ON_CODES(op) "QuantizeLinear(" op "(DequantizeLinear($0,$1,$2)),$3,$4|~0)"
#define TORSHQ_ON_PAIR(op) "QuantizeLinear(" op "(DequantizeLinear($0,$1,$2),DequantizeLinear($3,$4,$5)),$6,$7|~0)"

constexpr Expansion kStandardQuantizedExpansions[] = {
    {"MatMulInteger", 2, 4, "", 1, "", "", prepare_integer_product},
    {"ConvInteger", 2, 4, TORSHQ_CONV_ATTRIBUTES "dilations:W group", 1, "", "", prepare_integer_product},
    {"QLinearMatMul", 8, 8, "", 1, "",
     "QuantizeLinear<axis=-2>(MatMul(DequantizeLinear<axis=-2>($0,Cast<to=1>($1),$2),"
     "DequantizeLinear<axis=-1>($3,Cast<to=1>($4),$5)),Cast<to=1>($6),$7)"},
    {"QLinearConv", 8, 9, TORSHQ_CONV_ATTRIBUTES "dilations:W group", 1, "",
     "QuantizeLinear(Conv<*>(DequantizeLinear($0,$1,$2),DequantizeLinear<axis=0>($3,$4,$5),"
     "$8?Mul(Cast<to=1>($8),Mul($1,$4))),$6,$7)"},
};

constexpr Expansion kRuntimeQuantizedExpansions[] = {
    {"QuantizeLinear", 2, 3, "axis", 1, "", "QuantizeLinear<*>($0,$1,$2)"},
    {"DequantizeLinear", 2, 3, "axis", 1, "", "DequantizeLinear<*>($0,$1,$2)"},
    {"MatMulNBits", 3, 6, "!K !N bits=2|4|8 !block_size accuracy_level weight_prepacked=0", 1, "bits=4", "",
     prepare_matmul_n_bits},
    {"GatherBlockQuantized", 3, 4, "bits=2|4|8 block_size gather_axis quantize_axis", 1,
     "bits=4,block_size=128,quantize_axis=1", "CastLike(Gather<axis=@gather_axis>(w,$1),$2)", prepare_gather_blocks},
    {"DynamicQuantizeMatMul", 3, 5, "", 1, "",
     "c,s,z=DynamicQuantizeLinear($0); Add(MatMul(DequantizeLinear(c,s,z),DequantizeLinear<axis=-1>($1,$2,$3)),$4)"},
    {"MatMulIntegerToFloat", 4, 7, "", 1, "",
     "Add(MatMul(DequantizeLinear<axis=-2>($0,$2,$4),DequantizeLinear<axis=-1>($1,$3,$5)),$6)"},
    {"QGemm", 6, 9, "alpha:f transA transB", 1, "alpha=1.0,transB=0", "",
     [](Rewrite& r) {
       r(text("y=Gemm<*>(DequantizeLinear($0,$1,$2),DequantizeLinear<axis=", r.integer("transB") != 0 ? 0 : 1,
              ">($3,$4,$5),$6?Mul(Cast<to=1>($6),Mul(Mul($1,$4),@alpha)))"));
       r(r.has(7) ? "QuantizeLinear(y,$7,$8)" : "y");
     }},
    {"QAttention", 5, 9,
     "!num_heads scale:f mask_filter_value:f unidirectional do_rotary=0 past_present_share_buffer=0", 2,
     "mask_filter_value=-10000.0", "",
     [](Rewrite& r) {
       r("x=Add(MatMul(DequantizeLinear($0,$3,$6),DequantizeLinear($1,$4,$7)),$2); m=$5; p=$8");
       write_packed_attention(r);
     }},
    {"DynamicQuantizeLSTM", 3, 12, "hidden_size direction=forward|reverse|bidirectional activations:S input_forget=0",
     3, "", "#0,#1,#2=LSTM<*>($0,w,r,$3,$4,$5,$6,$7)",
     [](Rewrite& r) {
       r.node.inputs.resize(12);
       prepare_dynamic_lstm(r);
     }},
    {"QLinearAdd", 2, 8, "", 1, "", TORSHQ_ON_PAIR("Add")},
    {"QLinearMul", 2, 8, "", 1, "", TORSHQ_ON_PAIR("Mul")},
    {"QLinearSigmoid", 2, 5, "", 1, "", TORSHQ_ON_CODES("Sigmoid")},
    {"QLinearLeakyRelu", 2, 5, "alpha:f", 1, "", TORSHQ_ON_CODES("LeakyRelu<*>")},
    {"QLinearGlobalAveragePool", 2, 5, "channels_last=0", 1, "", TORSHQ_ON_CODES("GlobalAveragePool")},
    {"QLinearAveragePool", 2, 5, TORSHQ_CONV_ATTRIBUTES "ceil_mode count_include_pad channels_last=0", 1, "",
     TORSHQ_ON_CODES("AveragePool<*>")},
    {"QLinearSoftmax", 2, 5, "axis !opset", 1, "axis=-1", "QuantizeLinear(y,$3,$4|~0)", prepare_linear_softmax},
    {"QLinearConcat", 5, StandardOp::kMany, "!axis", 1, "", "QuantizeLinear(y,$0,$1)", prepare_linear_concat},
    {"QLinearWhere", 9, 9, "", 1, "",
     "QuantizeLinear(Where($0,DequantizeLinear($1,$2,$3),DequantizeLinear($4,$5,$6)),$7,$8)"},
};

#undef TORSHQ_CONV_ATTRIBUTES
#undef TORSHQ_ON_CODES
#undef TORSHQ_ON_PAIR

// The integer product that this cast makes f32, if its weight is stored.
const NodeProto* product_under_cast(const Rewrite& r, const NodeProto* cast) {
  if (cast == nullptr || cast->op != "Cast" || cast->find("to")->integers[0] != 1) return nullptr;
  const NodeProto* product = r.scope.producer(cast->inputs[0], "MatMulInteger");
  if (product == nullptr) product = r.scope.producer(cast->inputs[0], "ConvInteger");
  return product != nullptr && has_stored_weight(r, *product) ? product : nullptr;
}

void write_in_place_of(Rewrite& r, NodeProto product) {
  product.outputs = r.node.outputs;
  r.node = std::move(product);
  r(dequantized_product(r));
}

}  // namespace

// The integer product has been rewritten too, and dies unless something else reads it.
bool rewrite_scaled_product(Rewrite& r) {
  if (const NodeProto* product = product_under_cast(r, &r.node)) {
    const std::string zero = product->inputs.size() > 2 ? product->inputs[2] : "";
    if (!zero.empty() && (r.scope.constant(zero) == nullptr || r.scope.constant(zero)->data.size != 1)) return false;
    r("s=1.0; w=s");
    write_in_place_of(r, *product);
    return true;
  }
  for (std::size_t sides = 0; r.node.op == "Mul" && sides < 4; ++sides) {
    const NodeProto* product = product_under_cast(r, r.scope.producer(r.input(sides / 2), "Cast"));
    const NodeProto* scales = r.scope.producer(r.input(1 - sides / 2), "Mul");
    if (product == nullptr || scales == nullptr || scales->inputs[sides % 2] != measured_scale(r, *product)) continue;
    const TensorProto* own = r.scope.constant(scales->inputs[1 - sides % 2]);
    if (own == nullptr || own->dims.size() > 1 || (product->op == "ConvInteger" && own->data.size != 4)) continue;
    r.named = {{"s", scales->inputs[sides % 2]}, {"w", scales->inputs[1 - sides % 2]}};
    write_in_place_of(r, *product);
    return true;
  }
  return false;
}

Span<Expansion> quantized_expansions(bool of_runtime) {
  if (of_runtime) return {kRuntimeQuantizedExpansions, std::size(kRuntimeQuantizedExpansions)};
  return {kStandardQuantizedExpansions, std::size(kStandardQuantizedExpansions)};
}

}  // namespace torshq::detail::onnx
