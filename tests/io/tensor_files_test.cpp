#include "io/tensor_files.hpp"

#include <cmath>

#include "io/helpers.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/views.hpp"
#include "support/temporary_folder.hpp"

namespace torshq::detail {
namespace {

using namespace std::string_literals;
using testing::TemporaryFolder;

Tensor one_to_six() { return tensor({1, 2, 3, 4, 5, 6}, {2, 3}); }

std::string bytes_in(const Tensor& values) {
  std::string bytes(static_cast<std::size_t>(values.numel()) * dtype_size(values.dtype()), '\0');
  values.copy_to(bytes.data());
  return bytes;
}

void check_same(const TensorMap& loaded, const TensorMap& saved) {
  REQUIRE(loaded.size() == saved.size());
  for (const auto& [name, original] : saved) {
    CHECK(loaded.at(name).shape() == original.shape());
    CHECK(loaded.at(name).dtype() == original.dtype());
    CHECK((bytes_in(loaded.at(name)) == bytes_in(original)));
  }
}

void check_unloadable(const std::string& contents, const std::string& cause) {
  const TemporaryFolder folder;
  write_file(folder / "model.bin", contents);
  check_refused([&] { load_tensors(folder / "model.bin"); }, {folder / "model.bin: ", cause});
}

TEST_CASE("f16 and bf16 round to even, keep NaN, and widen exactly") {
  const Tensor values = tensor({1.01171875F, 1.00390625F, 1 + 0x3p-11F, NAN}, {4});
  const std::string file = safetensors_bytes({{{"b", values.to(DType::bf16)}, {"h", values.to(DType::f16)}}, {}});
  const TensorMap loaded = load_tensors(file.data(), file.size());
  CHECK(bytes_in(loaded.at("b")).substr(0, 4) == raw_bytes<std::uint16_t>({0x3F82, 0x3F80}));
  CHECK(loaded.at("b").to_vector()[0] == 1.015625F);
  CHECK(loaded.at("h").to_vector()[2] == 1 + 0x1p-9F);
  CHECK(std::isnan(loaded.at("b").to_vector()[3]));
  CHECK(std::isnan(loaded.at("h").to_vector()[3]));
}

TEST_CASE("every dtype, a view, a scalar and an empty tensor come back from every format") {
  const TemporaryFolder folder;
  TensorMap tensors = {{"scalar", tensor({7}, {})}, {"empty", zeros({0, 3})}, {"row", tensor({1, 2, 3}, {3})}};
  tensors["caf\xC3\xA9/view"] = transpose(one_to_six(), 0, 1);
  for (const DType dtype : {DType::f16, DType::i8, DType::u8, DType::i32, DType::i64, DType::boolean}) {
    tensors[dtype_name(dtype)] = one_to_six().to(dtype);
  }
  for (const char* name : {"a.safetensors", "a.NPZ"}) {
    for (const TensorMap& saved : {tensors, TensorMap{}}) {
      save_tensors(folder / name, saved);
      check_same(load_tensors(folder / name), saved);
    }
  }
  CHECK(read_file(folder / "a.NPZ").substr(0, 2) == "PK");
  for (const auto& [name, values] : tensors) {
    save_tensors(folder / "a.npy", {{name, values}});
    check_same(load_tensors(folder / "a.npy"), {{"", values}});
  }
}

TEST_CASE("every type that PyTorch and NumPy wrote loads with the right values") {
  for (const auto& [file, count] : {std::pair{"types.safetensors", 16U}, {"types.npz", 22U}}) {
    const TensorMap loaded = load_tensors(sample_path(file));
    CHECK(loaded.size() == count);
    for (const auto& [name, values] : loaded) {
      CHECK(values.shape() == Shape{2, 3});
      CHECK(values.to_vector() == Floats{1, 2, 3, 4, 5, 6});
    }
  }
  check_same(load_tensors(sample_path("stored.npz")),
             {{"scalar", tensor({7}, {})},
              {"empty", zeros({0, 3})},
              {"mask", tensor({0, 0, 0, 0, 1, 1}, {2, 3}).to(DType::boolean)}});
  CHECK(load_idx(sample_path("labels.idx")).to_vector() == Floats{1, -2, 300});
}

TEST_CASE("a Fortran-order float64 array loads as row-major f32") {
  check_same(load_tensors(sample_path("fortran.npy")), {{"", tensor({1, 3, 5, 2, 4, 6}, {2, 3})}});
}

TEST_CASE("a PyTorch state dict loads as it is") {
  const TensorFile file = load_tensor_file(sample_path("state_dict.safetensors"));
  CHECK(file.tensors.size() == 7);
  CHECK(file.tensors.at("0.weight").to_vector() == Floats{1, 2, 3, 4, 5, 6});
  CHECK(file.tensors.at("1.num_batches_tracked").dtype() == DType::i64);
  CHECK(file.tensors.at("1.num_batches_tracked").item<int>() == 3);
  CHECK(file.metadata.at("format") == "pt");
}

TEST_CASE("a large file is mapped, not copied, and can be saved over while its tensors live") {
  const TemporaryFolder folder;
  const TensorMap saved = {{"w", full({700, 1000}, 2.5)}};
  save_tensors(folder / "a", saved);
  set_allocator({[](std::size_t, std::size_t) { return nullptr; }, [](void*, std::size_t) {}});
  const auto loaded = properties::unless_refused([&] { return load_tensors(folder / "a"); });
  set_allocator({});
  REQUIRE(loaded.has_value());
  save_tensors(folder / "a", {{"v", one_to_six()}, {"w", loaded->at("w")}});
  check_same(*loaded, saved);
}

TEST_CASE("tensors loaded from memory do not depend on it afterwards") {
  const TensorFile saved = {{{"w", full({70, 100}, 2.5)}}, {{"note", "<\"a\">\n"}}};
  std::string bytes = safetensors_bytes(saved);
  const TensorFile loaded = load_tensor_file(bytes.data(), bytes.size());
  bytes.assign(bytes.size(), 'x');
  check_same(loaded.tensors, saved.tensors);
  CHECK(loaded.metadata == saved.metadata);
}

TEST_CASE("shards are chosen by the index, not by their names") {
  const TemporaryFolder folder;
  const std::string index = folder / "model.safetensors.index.json";
  save_tensors(folder / "model-00001-of-00002.safetensors", {{"a", zeros({1})}, {"b", zeros({1})}});
  save_tensors(folder / "x", {{"a", one_to_six()}, {"b", zeros({1})}, {"unlisted", zeros({1})}});
  save_tensors(folder / "y", {{"b", ones({3, 1})}});
  write_file(folder / "pointer", "version https://git-lfs.github.com/spec/v1\n");
  const auto load_with = [&](const std::string& shard) {
    write_file(index, R"({"metadata": {"total_size": 36}, "weight_map": {"a": "x", "b": ")" + shard + "\"}}");
    return load_tensors(index);
  };
  check_same(load_with("y"), {{"a", one_to_six()}, {"b", ones({3, 1})}});

  check_refused([&] { load_with("z"); }, {"cannot read " + folder / "z"});
  check_refused([&] { load_with("pointer"); }, {index, folder / "pointer", "Git LFS"});
  check_refused([&] { load_with("../y"); }, {index, "not a file inside its folder"});
  save_tensors(folder / "y", {});
  check_refused([&] { load_with("y"); }, {index, "does not hold tensor \"b\""});
  const std::string bytes = read_file(index);
  check_refused([&] { load_tensors(bytes.data(), bytes.size()); }, {"only from its path"});
}

TEST_CASE("what is not a file of tensors is refused, with its name and what it is") {
  check_unloadable("", "it is empty");
  check_unloadable("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n", "Git LFS pointer");
  check_unloadable("\n<!DOCTYPE html><title>404</title>", "web page");
  check_unloadable("\x80\x02\x8A\x0Al\xFC\x9C\x46\xF9 j\xA8P\x19.", "pickle");
  check_unloadable("PK\3\4" + std::string(26, '\1') + "archive/data.pkl", "pickle");
  check_unloadable("GGUF\3\0\0\0\0\0\0\0"s, "it is GGUF");
  check_unloadable(sample("images.idx.gz"), "load_idx");
  check_unloadable(R"({"hidden_size": 768})", "no \"weight_map\"");
  check_unloadable("a,b\n1,2\n3,4\n", "it begins \"a,b\\x0a1,2");
  check_unloadable(patched(sample("types.safetensors"), 0, UINT64_MAX, 8), "header claims 18446744073709551615 bytes");
  check_unloadable(patched(sample("types.safetensors"), 0, 99'000'000, 8), "truncated");
  for (const char* name : {"types.safetensors", "types.npz", "fortran.npy"}) {
    const std::string whole = sample(name);
    for (const std::size_t size : {std::size_t{7}, whole.size() / 2, whole.size() - 1}) {
      check_unloadable(whole.substr(0, size), "truncated");
    }
  }
}

TEST_CASE("a header whose length looks like a pickle or like JSON is still safetensors") {
  for (const std::size_t length : {0x280U, 0x7BU}) {
    const std::string file = safetensors_file("{}" + std::string(length - 2, ' '), "");
    CHECK(load_tensors(file.data(), file.size()).empty());
  }
}

TEST_CASE("what cannot be saved is refused by name, and the old file stays") {
  const TemporaryFolder folder;
  const auto check_unsaved = [&](const std::string& name, const TensorMap& tensors, const std::string& cause) {
    write_file(folder / name, "old");
    check_refused([&] { save_tensors(folder / name, tensors); }, {folder / name, cause});
    CHECK(read_file(folder / name) == "old");
  };
  check_unsaved("a", {{"bias", Tensor()}}, "tensor \"bias\" is undefined");
  check_unsaved("a", {{"__metadata__", one_to_six()}}, "reserves");
  check_unsaved("a", {{"caf\xE9", one_to_six()}}, "\"caf\\xe9\" is not UTF-8");
  check_unsaved("a.npy", {{"a", one_to_six()}, {"b", one_to_six()}}, "one tensor, not 2");
  check_unsaved("a.npz", {{"a", one_to_six()}, {"b", one_to_six().to(DType::bf16)}}, "tensor \"b\" is bf16");
  CHECK(folder.file_count() == 3);
}

}  // namespace
}  // namespace torshq::detail
