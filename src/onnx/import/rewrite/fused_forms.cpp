// The fused ops of ONNX Runtime's own domain, which its optimizer writes.
#include "onnx/import/rewrite/rewrite.hpp"

namespace torshq::detail::onnx {
namespace {

// [batch, time, heads * width], from that or from [batch, heads, time, width].
std::string with_joined_heads(const char* x) {
  return text("Reshape(Transpose<perm=[0,2,1,3]>(Reshape(", x, ",Concat<axis=0>([0],ReduceProd(Shape<start=1,end=-2>(",
              x, ")),Shape<start=-2>(", x, ")))),[0,0,-1])");
}

// From the letters q, k and v, the past keys and values i and j, the mask m and the scores' bias b. It gives the
// present keys and values as k and v. A mask of one axis has the samples' ends, and then perhaps their starts.
void write_masked_attention(Rewrite& r) {
  if (!r.named["m"].empty()) {
    r("n=Shape<end=1>(q); t=Add(Shape<start=-2,end=-1>(k),i?Shape<start=2,end=3>(i));"
      "s=If<then_branch={e=Reshape(Cast<to=7>(m),Concat<axis=0>([-1],n,[1,1,1])); c=Range(0,Squeeze(t),1);"
      "  And(Less(c,Gather(e,0)),GreaterOrEqual(c,Mul(Gather(e,-1),Gather([0,0,1],Shape<end=1>(e)))))},"
      "else_branch={u=ReduceProd(Shape<start=1,end=-1>(m)); w=ReduceProd(Slice(Shape<start=1>(m),[-1],[8]));"
      "  Greater(Reshape(Cast<to=7>(m),Concat<axis=0>(n,[1],u,w)),0)}>(Equal(Size(Shape(m)),1));"
      "b=Add(Expand(CastLike(Where(s,0.0,@mask_filter_value),q),Concat<axis=0>(Shape<start=1,end=2>(q),[1])),b)");
  }
  r("#0,k,v=Attention<q_num_heads=@num_heads,kv_num_heads=@num_heads,is_causal=@unidirectional,scale=@scale>"
    "(q,k,v,b,i,j)");
}

// ONNX Runtime reads a scale of 0 as the usual one.
void drop_zero_scale(Rewrite& r) {
  const AttributeProto* scale = r.node.find("scale");
  if (scale != nullptr && scale->reals[0] == 0)
    r.node.attributes.erase(r.node.attributes.begin() + (scale - r.node.attributes.data()));
}

void prepare_multi_head_attention(Rewrite& r) {
  drop_zero_scale(r);
  r("q=$0; k=" + with_joined_heads("$1") + "; v=" + with_joined_heads("$2") + "; m=$4; b=$5; i=$6; j=$7");
  // Keys and values that come in heads have their bias already.
  if (r.has(3)) {
    r("h=Shape<start=2>(q); g=Add(h,h); f=Mul($3,~Equal(Size(Shape($1)),3));"
      "q=Add(q,Slice($3,[0],h)); k=Add(k,Slice(f,h,g)); v=Add(v,Slice(f,g,Shape($3)))");
  }
  write_masked_attention(r);
}

// The cache has room for all of the tokens, and the new ones go in after each sample's own past.
void prepare_grouped_attention(Rewrite& r) {
  drop_zero_scale(r);
  const int heads = window_size("num_heads", r.integer("num_heads"));
  const int shared = window_size("kv_num_heads", r.integer("kv_num_heads"));
  const auto in_heads = [](const char* x, int count) {
    return text("Transpose<perm=[0,2,1,3]>(Reshape(", x, ",[0,0,", count, ",-1]))");
  };
  r(r.has(1) ? text("q=", in_heads("$0", heads), "; k=", in_heads("$1", shared), "; v=", in_heads("$2", shared))
             : text("q,k,v=Split<axis=1>(", in_heads("$0", heads + 2 * shared), ",[", heads, ',', shared, ',', shared,
                    "])"));
  r("s=Gather(Shape($0),1); t=Reshape(Cast<to=7>($6),[1]); e=Reshape(Add(Cast<to=7>($5),1),[-1,1]);"
    "f=Mul(Max(Sub(e,s),0),Cast<to=7>(Greater(t,s))); p=Add(f,Range(0,s,1))");
  if (r.integer("do_rotary") != 0) {
    const TensorProto* table = r.constant(7);
    const std::int64_t half = table != nullptr && table->dims.size() == 2 ? window_size("a width", table->dims[1]) : 0;
    const std::string turn =
        text("=RotaryEmbedding<interleaved=@rotary_interleaved,rotary_embedding_dim=", 2 * half, ">(");
    r("q" + turn + "q,$7,$8,$9|p); k" + turn + "k,$7,$8,$9|p)");
  }
  r("i=$3|Slice(k,[0],[0],[2]); j=$4|Slice(v,[0],[0],[2]); w=Reshape(f,[-1]);"
    "g=Concat<axis=0>([0],Max(Sub(t,Shape<start=2,end=3>(i)),0));"
    "#1=TensorScatter(Pad(i,g,_,[2]),k,w); #2=TensorScatter(Pad(j,g,_,[2]),v,w);"
    "c=Range(0,Squeeze(t),1); p=Unsqueeze(p,[1,3]); m=And(LessOrEqual(c,p),Less(c,Unsqueeze(e,[2,3])))");
  if (r.integer("local_window_size") >= 0) r("m=And(m,Greater(c,Sub(p,@local_window_size)))");
  r("y=Attention<scale=@scale,softcap=@softcap>(q,Slice(#1,[0],t,[2]),Slice(#2,[0],t,[2]),m);"
    "Reshape(Transpose<perm=[0,2,1,3]>(y),[0,0,-1])");
}

// A single position is where the sequence starts. Without a number of heads, the tables tell their width.
void prepare_rotary_embedding(Rewrite& r) {
  r("s=Shape<start=-2,end=-1>($0); o=Mul(Range(0,Squeeze(s),1),Cast<to=7>(Equal(Size($1),1)));"
    "p=Expand(Add($1,o),Concat<axis=0>(Shape<end=1>($0),s))");
  r(r.integer("num_heads") > 0
        ? "RotaryEmbedding<*>($0,$2,$3,p)"
        : "h=Mul(Shape<start=1>($2),2); b=Concat<axis=0>([0],ReduceProd(Shape<start=1,end=-2>($0)),s,[-1],h);"
          "x=Transpose<perm=[0,1,3,2,4]>(Reshape($0,b)); "
          "y=RotaryEmbedding<*>(Reshape(x,Concat<axis=0>([0,-1],s,h)),$2,$3,p);"
          "Reshape(Transpose<perm=[0,1,3,2,4]>(Reshape(y,Shape(x))),Shape($0))");
}

void prepare_fused_matmul(Rewrite& r) {
  const auto turned = [&](const char* x, const char* attribute) {
    const TensorProto* stored = r.constant(x[1] == '0' ? 0 : 1);
    if (r.integer(attribute) == 0) return std::string(x);
    if (stored != nullptr && stored->dims.size() == 2) return text("Transpose(", x, ')');
    r.node.attributes.emplace_back(Attribute::of_string("turn", "...ij->...ji"));
    return text("Einsum<equation=@turn>(", x, ')');
  };
  r(text("y=MatMul(", turned("$0", "transA"), ',', turned("$1", "transB"), ')'));
}

constexpr Expansion kFusedExpansions[] = {
    {"Gelu", 1, 1, "", 1, "", "Gelu($0)"},
    {"BiasGelu", 2, 2, "", 1, "", "Gelu(Add($0,$1))"},
    {"FastGelu", 1, 2, "", 1, "", "Gelu<approximate=tanh>(Add($0,$1))"},
    {"QuickGelu", 1, 1, "alpha:f", 1, "alpha=1.702", "Mul($0,Sigmoid(Mul($0,~@alpha)))"},
    {"FusedMatMul", 2, 2, "alpha:f transA transB transBatchA=0 transBatchB=0", 1, "alpha=1.0", "Mul(y,~@alpha)",
     prepare_fused_matmul},
    {"SkipLayerNormalization", 3, 5, "epsilon:f", 4, "epsilon=1.0e-12",
     "#3=Add(Add($0,$4),$1); #0,#1,#2=LayerNormalization<*>(#3,$2,$3)"},
    {"SkipSimplifiedLayerNormalization", 3, 4, "epsilon:f", 4, "epsilon=1.0e-12",
     "#3=Add(Add($0,$3),$1); RMSNormalization<*>(#3,$2)"},
    {"EmbedLayerNormalization", 1, 9, "epsilon:f mask_index_type", 3, "epsilon=1.0e-12",
     "#2=Add(Add(Gather($2,$0),Gather($3,$8|Range(0,Gather(Shape($0),1),1))),$1?Gather($4,$1));"
     "#1=ReduceSum<keepdims=0>($7|Mul($0,~0),[1]); LayerNormalization<*>(#2,$5,$6)"},
    {"Attention", 2, 6,
     "!num_heads scale:f mask_filter_value:f unidirectional qkv_hidden_sizes:I do_rotary=0 past_present_share_buffer=0",
     2, "mask_filter_value=-10000.0", "",
     [](Rewrite& r) {
       r("x=Add(MatMul($0,$1),$2); m=$3; p=$4; b=$5");
       write_packed_attention(r);
     }},
    {"MultiHeadAttention", 3, 8, "!num_heads scale:f mask_filter_value:f unidirectional", 3,
     "mask_filter_value=-10000.0", "#1=k; #2=v", prepare_multi_head_attention},
    {"GroupQueryAttention", 1, 10,
     "!num_heads !kv_num_heads scale:f softcap:f local_window_size do_rotary rotary_interleaved causal=1 "
     "smooth_softmax=-1|0 qk_output=0",
     3, "local_window_size=-1", "", prepare_grouped_attention},
    {"RotaryEmbedding", 4, 4, "interleaved num_heads rotary_embedding_dim is_packed_batching=0 scale:f", 1, "scale=1.0",
     "",
     [](Rewrite& r) {
       if (r.node.find("scale")->reals[0] != 1) fail_on_input("a scale other than 1 is not supported");
       prepare_rotary_embedding(r);
     }},
};

}  // namespace

void write_packed_attention(Rewrite& r) {
  drop_zero_scale(r);
  r(r.node.find("qkv_hidden_sizes") != nullptr ? "q,k,v=Split<axis=2>(x,@qkv_hidden_sizes)"
                                               : "q,k,v=Split<axis=2,num_outputs=3>(x)");
  r("i=p?Gather(p,0); j=p?Gather(p,1)");
  write_masked_attention(r);
  if (r.node.outputs.size() > 1) r("#1=Concat<axis=0>(Unsqueeze(k,[0]),Unsqueeze(v,[0]))");
}

Span<Expansion> fused_expansions() { return {kFusedExpansions, std::size(kFusedExpansions)}; }

}  // namespace torshq::detail::onnx
