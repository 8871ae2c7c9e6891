#include "codegen/save_c.hpp"

#include <algorithm>

#include "codegen/c_program.hpp"
#include "io/file.hpp"

namespace torshq {

CFootprint save_c(const std::string& path, Module& model, const Tensors& example_inputs, const SaveCOptions& options) {
  if (detail::file_extension(path) != ".c") detail::fail("save_c: the name ", path, " must end in .c");
  const std::size_t start = path.find_last_of("/\\") + 1;
  const std::string stem = path.substr(start, path.size() - 2 - start);
  const auto is_letter = [](char letter) { return (letter | 32) >= 'a' && (letter | 32) <= 'z'; };
  std::string name = stem;
  std::replace_if(
      name.begin(), name.end(), [](char letter) { return letter == '-' || letter == '.' || letter == ' '; }, '_');
  const auto fits = [&](char letter) { return is_letter(letter) || letter == '_' || (letter >= '0' && letter <= '9'); };
  if (name.empty() || !is_letter(name[0]) || !std::all_of(name.begin(), name.end(), fits)) {
    detail::fail("save_c: the functions are named after the file, so \"", stem,
                 "\" must begin with a letter, and have only ASCII letters, digits, spaces and _ - .");
  }
  const detail::c::Source source(
      "save_c", model, [&](const Tensors& inputs) { return model.call(inputs); }, example_inputs,
      options.state ? *options.state : declared_state(model), options.fixed_inputs);

  const std::string code = source.code(name, stem + ".h"), header = source.header(name);
  detail::AtomicFile code_file(path), header_file(path.substr(0, start) + stem + ".h");
  code_file.write(code.data(), code.size());
  header_file.write(header.data(), header.size());
  code_file.commit();
  header_file.commit();
  return {source.weight_bytes(), source.workspace_bytes()};
}

}  // namespace torshq
