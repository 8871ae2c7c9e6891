// Inputs and their expected outputs, in a form that a runtime-only program can read: for each tensor a line with its
// dtype, rank and extents, and then its bytes.
#pragma once
#include <fstream>
#include <string>

#include "torshq.hpp"

inline std::string bytes_in(const torshq::Tensor& tensor) {
  std::string bytes(static_cast<std::size_t>(tensor.numel()) * torshq::dtype_size(tensor.dtype()), '\0');
  tensor.copy_to(bytes.data());
  return bytes;
}

inline void write_tensors(std::ostream& file, const torshq::Tensors& tensors) {
  for (const torshq::Tensor& tensor : tensors) {
    file << static_cast<int>(tensor.dtype()) << ' ' << tensor.rank();
    for (const std::int64_t extent : tensor.shape()) file << ' ' << extent;
    file << '\n' << bytes_in(tensor);
  }
  if (!file.flush()) throw torshq::Error("the cases cannot be written");
}

inline torshq::Tensors read_tensors(std::istream& file, std::size_t count) {
  torshq::Tensors tensors;
  while (tensors.size() < count) {
    int number = 0, rank = 0;
    file >> number >> rank;
    torshq::Shape shape;
    for (std::int64_t extent = 0; shape.rank() < rank && file >> extent;) shape.push_back(extent);
    const auto dtype = static_cast<torshq::DType>(number);
    std::string bytes(static_cast<std::size_t>(shape.numel()) * torshq::dtype_size(dtype), '\0');
    if (!file.ignore().read(bytes.data(), static_cast<std::streamsize>(bytes.size())))
      throw torshq::Error("the cases are missing or cut short");
    tensors.push_back(torshq::from_memory(bytes.data(), shape, dtype));
  }
  return tensors;
}
