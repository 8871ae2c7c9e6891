// The GGUF container, version 3: named values, and then tensors. All numbers are little-endian.
#pragma once
#include <filesystem>
#include <fstream>
#include <functional>

#include "../language/files.hpp"

namespace llm {

class GgufFile {
 public:
  // Of uint32, int32, float, bool or string, or a vector of one of those.
  template <class Value>
  void set(const std::string& key, const Value& value) {
    ++value_count_;
    put(values_, key);
    put(values_, type_of(value));
    put(values_, value);
  }

  // `fill` is called as the file is written, and gives the tensor's `size` bytes.
  void add(const std::string& name, const torshq::Shape& shape, std::uint32_t type, std::int64_t size,
           std::function<std::string()> fill) {
    put(listing_, name);
    put(listing_, static_cast<std::uint32_t>(shape.rank()));
    for (int axis = shape.rank(); axis-- > 0;) put(listing_, static_cast<std::uint64_t>(shape[axis]));
    put(listing_, type);
    put(listing_, data_size_);
    data_size_ += aligned(static_cast<std::size_t>(size));
    fills_.push_back(std::move(fill));
  }

  // A file that is there already stays whole until the new one is.
  void save(const std::string& path) const {
    const std::string unfinished = path + ".unfinished";
    try {
      std::ofstream file(unfinished, std::ios::binary);
      const auto write = [&](std::string bytes) {
        bytes.resize(aligned(bytes.size()));
        if (!(file << bytes << std::flush)) throw torshq::Error(path + " could not be written");
      };
      std::string head = "GGUF";
      put(head, std::uint32_t{3});
      put(head, std::uint64_t{fills_.size()});
      put(head, value_count_);
      write(head + values_ + listing_);
      for (const auto& fill : fills_) write(fill());
      file.close();
      std::filesystem::rename(unfinished, path);
    } catch (...) {
      std::remove(unfinished.c_str());
      throw;
    }
  }

  template <class Value>
  static void put(std::string& out, const Value& value) {
    if constexpr (std::is_same_v<Value, float>) {
      std::uint32_t bits = 0;
      std::memcpy(&bits, &value, sizeof bits);
      put(out, bits);
    } else if constexpr (std::is_integral_v<Value>) {
      for (std::size_t byte = 0; byte < sizeof value; ++byte)
        out += static_cast<char>(static_cast<std::uint64_t>(value) >> (8 * byte));
    } else {
      if constexpr (!std::is_same_v<Value, std::string>) put(out, type_of(typename Value::value_type{}));
      put(out, std::uint64_t{value.size()});
      for (const auto& element : value) put(out, element);
    }
  }

 private:
  static std::size_t aligned(std::size_t size) { return (size + 31) / 32 * 32; }

  static std::uint32_t type_of(std::uint32_t) { return 4; }
  static std::uint32_t type_of(std::int32_t) { return 5; }
  static std::uint32_t type_of(float) { return 6; }
  static std::uint32_t type_of(bool) { return 7; }
  static std::uint32_t type_of(const std::string&) { return 8; }
  template <class Element>
  static std::uint32_t type_of(const std::vector<Element>&) {
    return 9;
  }

  std::string values_, listing_;
  std::uint64_t value_count_ = 0, data_size_ = 0;
  std::vector<std::function<std::string()>> fills_;
};

}  // namespace llm
