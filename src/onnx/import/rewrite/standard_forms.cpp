// ONNX's ops in their old forms, and those that a few others can spell out.
#include "onnx/import/rewrite/rewrite.hpp"

namespace torshq::detail::onnx {
namespace {

std::string word_of_attribute(const Rewrite& r, const char* attribute) { return r.node.find(attribute)->strings[0]; }

// Before opset 11 the nearest pixel is the one before when an axis grows, and the one after when it shrinks.
void prepare_old_resize(Rewrite& r) {
  r("s=$1|@scales");
  r(word_of_attribute(r, "mode") != "nearest"
        ? "Resize<mode=linear,coordinate_transformation_mode=asymmetric>($0,_,s)"
        : "Resize<nearest_mode=ceil,coordinate_transformation_mode=asymmetric>("
          "Resize<nearest_mode=floor,coordinate_transformation_mode=asymmetric>($0,_,Max(s,1.0)),_,Min(s,1.0))");
}

void prepare_old_grid_sample(Rewrite& r) {
  const std::string mode = word_of_attribute(r, "mode");
  r("GridSample<align_corners=@align_corners,padding_mode=@padding_mode,mode=" + mode.substr(mode[0] == 'b' ? 2 : 0) +
    ">($0,$1)");
}

// The letter x is the angle of each place, and c its cosine.
void prepare_window(Rewrite& r) {
  r("n=Cast<to=1>($0); x=Mul(Range(0.0,n,1.0),Div(6.283185307179586,Sub(n,Cast<to=1>(Equal(@periodic,0))))); c=Cos(x)");
}

void prepare_lrn(Rewrite& r) {
  const int size = window_size("its size", r.integer("size"));
  r(text("x=Cast<to=1>($0); m=AveragePool<count_include_pad=1,kernel_shape=[", size, ",1],pads=[", (size - 1) / 2,
         ",0,", size / 2, ",0]>(Unsqueeze(Reshape(Mul(x,x),[0,0,-1]),[1]))"));
}

void prepare_reverse_sequence(Rewrite& r) {
  if (r.integer("time_axis") == r.integer("batch_axis")) fail_on_input("its time and its batch have one axis");
  r(r.integer("time_axis") == 0 ? "t=[-1,1,1]; b=[1,-1,1]" : "t=[1,-1,1]; b=[-1,1,1]");
}

void prepare_causal_conv(Rewrite& r) {
  const TensorProto* weight = r.constant(1);
  const std::int64_t dilation = window_size("its dilation", r.integer("dilation"));
  r("h=Mul(Sub(Shape<start=2>($1),1),@dilation); n=Shape<start=2>($0);"
    "p=Concat<axis=2>($3|Expand(~0.0,Concat<axis=0>(Shape<end=2>($0),h)),$0); #1=Slice(p,n,Add(n,h),[2])");
  // The number of groups is an attribute, so only a stored weight can be a convolution's.
  r(weight != nullptr && weight->dims.size() == 3
        ? text("z=Conv<group=", weight->dims[0], ",dilations=[", dilation, "]>(p,$1,$2)")
        : "k=Mul(Range(0,Gather(Shape($1),2),1),@dilation); "
          "w=Gather<axis=2>(p,Add(Unsqueeze(Range(0,Squeeze(n),1),[1]),k));"
          "z=Add(ReduceSum<keepdims=0>(Mul(Cast<to=1>(w),Cast<to=1>($1)),[3]),$2?Unsqueeze(Cast<to=1>($2),[1]))");
  r(word_of_attribute(r, "activation") == "none" ? "~z" : "~Mul(z,Sigmoid(z))");
}

void prepare_grouped_matmul(Rewrite& r) { r(r.integer("transB") != 0 ? "w=Transpose<perm=[0,2,1]>($1)" : "w=$1"); }

constexpr const char* kSignalWindowAttributes = "periodic output_datatype alpha:f beta:f";
constexpr const char* kHammingFormula = "Cast<to=@output_datatype>(Sub(@alpha,Mul(@beta,c)))";

// Where an op has several rows, the oldest comes first.
constexpr Expansion kStandardExpansions[] = {
    {"BatchNormalization", 5, 5, "epsilon:f momentum:f spatial=1", 1, "", "BatchNormalization<*>($0,$1,$2,$3,$4)",
     nullptr, 9},
    {"Dropout", 1, 1, "ratio:f", 2, "", "#1=Expand(~1.0,Shape($0)); $0", nullptr, 10},
    {"Slice", 1, 1, "!starts:I !ends:I axes:I", 1, "", "Slice($0,@starts,@ends,@axes)", nullptr, 10},
    {"TopK", 1, 1, "!k axis", 2, "", "#0,#1=TopK<*>($0,Unsqueeze(@k,[0]))", nullptr, 10},
    {"Upsample", 1, 1, "!scales:F mode=nearest|linear", 1, "mode=nearest", "", prepare_old_resize, 9},
    {"Upsample", 2, 2, "mode=nearest|linear", 1, "mode=nearest", "", prepare_old_resize},
    {"Resize", 2, 2, "mode=nearest|linear", 1, "mode=nearest", "", prepare_old_resize, 11},
    {"Clip", 1, 1, "min:f max:f", 1, "min=-3.4028234e38,max=3.4028234e38", "Clip($0,~@min,~@max)", nullptr, 11},
    {"Pad", 1, 1, "!pads:I value:f mode=constant|reflect|edge", 1, "value=0.0", "Pad<*>($0,@pads,~@value)", nullptr,
     11},
    {"Scatter", 3, 3, "axis", 1, "", "ScatterElements<*>($0,$1,$2)"},
    {"RoiAlign", 3, 3, "mode=avg|max output_height output_width sampling_ratio spatial_scale:f", 1, "",
     "RoiAlign<*,coordinate_transformation_mode=output_half_pixel>($0,$1,$2)", nullptr, 16},
    {"GridSample", 2, 2, "align_corners mode=bilinear|nearest|bicubic padding_mode=zeros|border|reflection", 1,
     "mode=bilinear", "", prepare_old_grid_sample, 20},
    {"DFT", 1, 2, "axis inverse onesided", 1, "axis=1", "DFT<*>($0,$1,@axis)", nullptr, 20},
    {"Hardmax", 1, 1, "axis", 1, "axis=1",
     "x=Flatten<*>($0); Reshape(~OneHot(ArgMax<axis=1,keepdims=0>(x),Shape<start=1>(x),[0,1]),Shape($0))", nullptr, 13},
    {"Hardmax", 1, 1, "axis", 1, "axis=-1", "~OneHot<*>(ArgMax<*,keepdims=0>($0),Gather(Shape($0),@axis),[0,1])"},
    {"Compress", 2, 2, "axis", 1, "", "Gather<*>(x,Squeeze(NonZero($1),[0]))",
     [](Rewrite& r) { r(r.node.find("axis") != nullptr ? "x=$0" : "x=Reshape($0,[-1])"); }},
    {"EyeLike", 1, 1, "dtype k", 1, "k=0", "",
     [](Rewrite& r) {
       r("s=Shape($0); e=Equal(Unsqueeze(Add(Range(0,Gather(s,0),1),@k),[1]),Range(0,Gather(s,1),1))");
       r(r.node.find("dtype") != nullptr ? "Cast<to=@dtype>(e)" : "~e");
     }},
    {"Bernoulli", 1, 1, "dtype seed:f", 1, "", "",
     [](Rewrite& r) {
       r("e=Less(RandomUniformLike<dtype=1,seed=@seed>($0),Cast<to=1>($0))");
       r(r.node.find("dtype") != nullptr ? "Cast<to=@dtype>(e)" : "~e");
     }},
    {"Multinomial", 1, 1, "dtype=6|7 sample_size seed:f", 1, "dtype=6,sample_size=1",
     "c=Unsqueeze(CumSum(Softmax(Cast<to=1>($0)),1),[1]);"
     "u=RandomUniformLike<seed=@seed>(Expand(0.0,Concat<axis=0>(Shape<end=1>($0),Unsqueeze(@sample_size,[0]),[1])));"
     "ReduceSum<keepdims=0>(Cast<to=@dtype>(LessOrEqual(c,Mul(u,ReduceMax(c,[2])))),[2])"},
    {"Shrink", 1, 1, "bias:f lambd:f", 1, "bias=0.0,lambd=0.5",
     "x=Cast<to=1>($0); ~Where(Less(x,Neg(@lambd)),Add(x,@bias),Where(Greater(x,@lambd),Sub(x,@bias),0.0))"},
    {"SwiGLU", 2, 2, "alpha:f", 1, "", "x=Cast<to=1>($0); ~Mul(Mul(x,Sigmoid(Mul(x,@alpha))),Cast<to=1>($1))"},
    {"GeGLU", 2, 2, "approximate=none|tanh", 1, "", "~Mul(Gelu<*>(Cast<to=1>($0)),Cast<to=1>($1))"},
    {"LRN", 1, 1, "!size alpha:f beta:f bias:f", 1, "alpha=0.0001,beta=0.75,bias=1.0",
     "~Div(x,Pow(Add(Mul(Reshape(m,Shape(x)),@alpha),@bias),@beta))", prepare_lrn},
    {"MeanVarianceNormalization", 1, 1, "axes:I epsilon:f", 1, "axes=[0,2,3],epsilon=1.0e-9",
     "x=Cast<to=1>($0); c=Sub(x,ReduceMean(x,@axes)); ~Div(c,Add(Sqrt(ReduceMean(Mul(c,c),@axes)),@epsilon))"},
    {"SimplifiedLayerNormalization", 2, 2, "axis epsilon:f stash_type=1", 1, "", "RMSNormalization<*>($0,$1)"},
    {"CenterCropPad", 2, 2, "axes:I", 1, "",
     "d=Sub(Cast<to=7>($1),s); h=Div(d,2); Pad($0,Concat<axis=0>(h,Sub(d,h)),_,@axes)",
     [](Rewrite& r) { r(r.node.find("axes") != nullptr ? "s=Gather(Shape($0),@axes)" : "s=Shape($0)"); }},
    {"ReverseSequence", 2, 2, "batch_axis=0|1 time_axis=0|1", 1, "batch_axis=1,time_axis=0",
     "x=Reshape($0,[0,0,-1]); i=Reshape(Range(0,Gather(Shape(x),@time_axis),1),t); j=Sub(Sub(Reshape($1,b),1),i);"
     "Reshape(GatherElements<axis=@time_axis>(x,Expand(Where(Less(j,0),i,j),Shape(x))),Shape($0))",
     prepare_reverse_sequence},
    {"CausalConvWithState", 2, 4, "dilation activation=none|silu|swish", 2, "dilation=1,activation=none", "",
     prepare_causal_conv},
    {"GroupedMatMul", 3, 4, "transB", 1, "",
     "Add(Squeeze(MatMul(Unsqueeze($0,[1,2]),Gather(w,$2)),[2]),$3?Gather($3,$2))", prepare_grouped_matmul},
    {"HannWindow", 1, 1, "periodic output_datatype", 1, "periodic=1,output_datatype=1,alpha=0.5,beta=0.5",
     kHammingFormula, prepare_window},
    {"HammingWindow", 1, 1, "periodic output_datatype", 1,
     "periodic=1,output_datatype=1,alpha=0.54347826,beta=0.45652174", kHammingFormula, prepare_window, 29},
    {"HammingWindow", 1, 1, kSignalWindowAttributes, 1, "periodic=1,output_datatype=1,alpha=0.54,beta=0.46",
     kHammingFormula, prepare_window},
    {"BlackmanWindow", 1, 1, "periodic output_datatype", 1, "periodic=1,output_datatype=1",
     "Cast<to=@output_datatype>(Mul(Sub(1.0,c),Sub(0.34,Mul(0.16,c))))", prepare_window},
    // Each band is a triangle over three of the edges e, which are whole bins.
    {"MelWeightMatrix", 5, 5, "output_datatype", 1, "output_datatype=1",
     "n=Add(Cast<to=1>($0),2.0); w=Cast<to=1>($1); a=Log(Add(Div(Cast<to=1>($3),700.0),1.0));"
     "m=Add(Mul(Range(0.0,n,1.0),Div(Sub(Log(Add(Div(Cast<to=1>($4),700.0),1.0)),a),n)),a);"
     "e=Floor(Div(Mul(Mul(Sub(Exp(m),1.0),700.0),Add(w,1.0)),Cast<to=1>($2)));"
     "l=Slice(e,[0],[-2]); c=Slice(e,[1],[-1]); h=Slice(e,[2],Shape(e)); "
     "j=Unsqueeze(Range(0.0,Add(Floor(Div(w,2.0)),1.0),1.0),[1]);"
     "Cast<to=@output_datatype>(Max(Sub(1.0,Div(Abs(Sub(j,c)),Max(Where(Less(j,c),Sub(c,l),Sub(h,c)),1.0))),0.0))"},
};

}  // namespace

Span<Expansion> standard_expansions() { return {kStandardExpansions, std::size(kStandardExpansions)}; }

}  // namespace torshq::detail::onnx
