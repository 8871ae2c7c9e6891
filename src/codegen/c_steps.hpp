// The C of each kernel, and what they share.
#pragma once
#include "codegen/c_function.hpp"

namespace torshq::detail::c {

// c_maps.cpp
void write_map(Function& f, const Map& map);
void write_paste(Function& f, const Paste& paste);
void write_gather(Function& f);
void write_scatter_add(Function& f);
// Gives the index, once it is known to lie within the extent.
Text checked_index(Function& f, const Text& element, std::int64_t extent);
// Of an instruction with operands, the last of which has the type `source`.
Text expression_of(const Instruction& instruction, DType source, const std::vector<Text>& operands);

// c_layers.cpp
// With this one more input, a convolution's image is a ring, and its taps are the rows that these name.
inline constexpr std::size_t kTapRows = Conv::kInputs;
void write_matmul(Function& f, const Matmul& matmul);
void write_conv(Function& f, const Conv& conv);
void write_pooling(Function& f, const Pooling& pooling);
void write_softmax(Function& f, const Softmax& softmax);
void write_normalize(Function& f, const Normalize& normalize);
void write_attention(Function& f, const Attention& attention);

// Takes the block's products, in terms of the lane that it is given, to the outputs. `start` is where the row begins
// there, and `channel` is the block's first.
void write_epilogue(Function& f, const Epilogue& epilogue, const Block& block, const Text& channel, const Text& start,
                    FunctionRef<Text(const Text& lane)> product);

// One place of a window over an image.
struct Tap {
  Text ky, kx, iy, ix;
  Text inside;  // the condition; empty if it always holds
};
// Opens the loops over the window of the output position y, x. The shapes are [n, h, w, c].
Tap open_taps(Function& f, const Window& window, const Shape& image, const Shape& result, const Text& y, const Text& x);

// c_integer_layers.cpp
void write_integer_layer(Function& f, const IntegerLayer& layer);
void write_unpacking(Function& f, const UnpackWeights& unpack);

// c_routines.cpp: what a file begins with, and those routines that `code` calls.
Text routines_for(const Text& code);

}  // namespace torshq::detail::c
