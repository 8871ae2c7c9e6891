// resave FROM TO [FROM TO]...: loads each FROM and saves it as TO. A FROM with "idx" in its name is read as IDX.
#include <cstdio>

#include "io/tensor_files.hpp"

int main(int count, char** arguments) {
  try {
    for (int index = 1; index + 1 < count; index += 2) {
      const std::string from = arguments[index];
      const bool is_idx = from.find("idx", from.rfind('/') + 1) != std::string::npos;
      torshq::save_tensors(arguments[index + 1],
                           is_idx ? torshq::TensorMap{{"", torshq::load_idx(from)}} : torshq::load_tensors(from));
    }
  } catch (const torshq::Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
