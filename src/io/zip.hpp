// Zip archives, with the 64-bit extensions, as PKWARE's APPNOTE.TXT describes them.
#pragma once
#include <cstdint>
#include <string>
#include <vector>

#include "base/bytes.hpp"

namespace torshq::detail {

inline constexpr std::uint64_t kMaxZipMembers = 1'000'000;

struct ZipMember {
  std::string name;
  Bytes packed;
  bool deflated = false;
  std::uint64_t size = 0;
  std::uint32_t checksum = 0;

  Bytes first_bytes(std::uint64_t most) const;
  Bytes contents() const;  // checked against the size and the checksum
};

inline bool is_zip(const Bytes& bytes) { return bytes.starts_with("PK\3\4") || bytes.starts_with("PK\5\6"); }

// Refuses members that overlap, so that an archive cannot unpack the same bytes many times.
std::vector<ZipMember> zip_members(const Bytes& archive);

// Stores without compression, each member starting at a multiple of 64, so that a mapped archive is used in place.
class ZipWriter {
 public:
  explicit ZipWriter(ByteSink& sink) : sink_(sink) {}
  void add(const std::string& name, std::string_view head, const Bytes& body);
  void finish();

 private:
  ByteSink& sink_;
  std::string directory_;
  std::uint64_t members_ = 0;
  std::uint64_t written_ = 0;
};

}  // namespace torshq::detail
