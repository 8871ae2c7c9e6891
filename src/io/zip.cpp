#include "io/zip.hpp"

#include <algorithm>
#include <initializer_list>

#include "base/host.hpp"
#include "io/inflate.hpp"

namespace torshq::detail {
namespace {

constexpr std::string_view kZipLocalHeader = "PK\3\4";
constexpr std::string_view kZipDirectoryEntry = "PK\1\2";
constexpr std::string_view kZipEnd = "PK\5\6";
constexpr std::string_view kZip64End = "PK\6\6";
constexpr std::string_view kZip64Locator = "PK\6\7";
constexpr std::uint64_t kSeeZip64 = 0xFFFFFFFF;  // the real value is in the extra field with the next tag
constexpr std::uint64_t kZip64Tag = 1;
constexpr std::size_t kZipLocalHeaderSize = 30;
constexpr std::size_t kZipDirectoryEntrySize = 46;
constexpr std::size_t kZipEndSize = 22;
constexpr std::size_t kZip64LocatorSize = 20;

// The fixed part of a record.
class ZipRecord {
 public:
  ZipRecord(const Bytes& archive, std::uint64_t at, std::string_view signature, std::size_t size, const char* what)
      : bytes_(archive.slice(at, size, what)) {
    if (!bytes_.starts_with(signature)) fail_on_input(what, " is not where it should be: the archive is damaged");
  }
  std::uint64_t field(std::size_t offset, std::size_t width) const {
    return bytes_.little_endian(offset, width, "a zip record");
  }

 private:
  Bytes bytes_;
};

Bytes find_zip_directory(const Bytes& archive) {
  // The end record is followed by a comment of up to 64 KB, which may itself hold the signature.
  const std::size_t tail_start = archive.size - std::min<std::size_t>(archive.size, kZipEndSize + 0xFFFF);
  std::size_t at = archive.size - std::min(archive.size, kZipEndSize - 1);
  const auto is_end_record = [&] {
    return archive.view().substr(at, kZipEnd.size()) == kZipEnd &&
           archive.little_endian(at + 20, 2, "the zip end record") <= archive.size - at - kZipEndSize;
  };
  do {
    if (at-- <= tail_start) fail_on_input("the zip directory is missing: the file is truncated");
  } while (!is_end_record());

  const ZipRecord end(archive, at, kZipEnd, kZipEndSize, "the zip end record");
  if (at >= kZip64LocatorSize && archive.view().substr(at - kZip64LocatorSize, 4) == kZip64Locator) {
    const std::uint64_t offset = archive.little_endian(at - kZip64LocatorSize + 8, 8, "the zip64 locator");
    const ZipRecord end64(archive, offset, kZip64End, 56, "the zip64 end record");
    return archive.slice(end64.field(48, 8), end64.field(40, 8), "the zip directory");
  }
  if (end.field(4, 4) != 0) fail_on_input("it is one part of a split zip archive");
  if (end.field(10, 2) != 0 && end.field(12, 4) == 0) fail_on_input("the zip directory is damaged: it has no size");
  return archive.slice(end.field(16, 4), end.field(12, 4), "the zip directory");
}

Bytes find_zip64_field(const Bytes& extra) {
  constexpr const char* kWhat = "the zip64 field";
  for (std::uint64_t at = 0;;) {
    Bytes field = extra.slice(at + 4, extra.little_endian(at + 2, 2, kWhat), kWhat);
    if (extra.little_endian(at, 2, kWhat) == kZip64Tag) return field;
    at += 4 + field.size;
  }
}

std::string zip_method_name(std::uint64_t method) {
  switch (method) {
    case 9: return "Deflate64";
    case 12: return "bzip2";
    case 14: return "LZMA";
    case 93: return "Zstandard";
    case 95: return "xz";
    default: return text("method ", method);
  }
}

// Reads the entry at `at`, and moves past it.
ZipMember read_zip_member(const Bytes& archive, const Bytes& directory, std::uint64_t& at) {
  constexpr const char* kWhat = "a zip directory entry";
  const ZipRecord entry(directory, at, kZipDirectoryEntry, kZipDirectoryEntrySize, kWhat);
  const Bytes name = directory.slice(at + kZipDirectoryEntrySize, entry.field(28, 2), kWhat);
  const Bytes extra = directory.slice(at + kZipDirectoryEntrySize + name.size, entry.field(30, 2), kWhat);
  at += kZipDirectoryEntrySize + name.size + extra.size + entry.field(32, 2);

  const ErrorSubject subject("member " + excerpt(name.view()));
  if ((entry.field(8, 2) & 1U) != 0) fail_on_input("it is encrypted");
  const std::uint64_t method = entry.field(10, 2);
  if (method != 0 && method != 8) {
    fail_on_input("it is compressed with ", zip_method_name(method), "; only stored and deflated members can be read");
  }

  std::size_t wide_fields = 0;
  const auto wide_field = [&](std::size_t offset) {
    const std::uint64_t value = entry.field(offset, 4);
    return value == kSeeZip64 ? find_zip64_field(extra).little_endian(8 * wide_fields++, 8, "the zip64 field") : value;
  };
  const std::uint64_t size = wide_field(24);
  const std::uint64_t packed_size = wide_field(20);
  const std::uint64_t start = wide_field(42);

  const ZipRecord local(archive, start, kZipLocalHeader, kZipLocalHeaderSize, "its header");
  if (archive.slice(start + kZipLocalHeaderSize, local.field(26, 2), "its header").view() != name.view()) {
    fail_on_input("its header has another name: the archive is damaged");
  }
  Bytes packed = archive.slice(start + kZipLocalHeaderSize + name.size + local.field(28, 2), packed_size, "its data");
  if (method == 0 && size != packed_size) fail_on_input("it claims ", size, " bytes, but stores ", packed_size);
  check_expansion(packed_size, size);
  return {std::string(name.view()), std::move(packed), method == 8, size,
          static_cast<std::uint32_t>(entry.field(16, 4))};
}

struct ZipField {
  std::uint64_t value;
  std::size_t width;
};

std::string zip_fields(std::string_view start, std::initializer_list<ZipField> fields) {
  std::string out(start);
  for (const ZipField& field : fields) append_little_endian(out, field.value, field.width);
  return out;
}

constexpr ZipField kZip64Version = {45, 2};

}  // namespace

Bytes ZipMember::first_bytes(std::uint64_t most) const {
  return deflated ? inflate_at_most(packed, most) : packed.slice(0, std::min(most, size), "its data");
}

Bytes ZipMember::contents() const {
  Bytes result = first_bytes(size + 1);
  if (result.size != size) fail_on_input("it does not unpack to the ", size, " bytes that it claims");
  if (crc32_of(result) != checksum) fail_on_input("its checksum does not match: the file is damaged");
  return result;
}

std::vector<ZipMember> zip_members(const Bytes& archive) {
  const Bytes directory = find_zip_directory(archive);
  std::vector<ZipMember> members;
  const std::uint8_t* used_up_to = archive.data;
  for (std::uint64_t at = 0; at < directory.size;) {
    if (members.size() == kMaxZipMembers) fail_on_input("it has more than ", kMaxZipMembers, " members");
    members.push_back(read_zip_member(archive, directory, at));
  }
  std::sort(members.begin(), members.end(),
            [](const ZipMember& a, const ZipMember& b) { return a.packed.data < b.packed.data; });
  for (const ZipMember& member : members) {
    if (member.packed.data <= used_up_to) fail_on_input("member ", excerpt(member.name), " overlaps another");
    used_up_to = member.packed.data + member.packed.size;
  }
  return members;
}

// Always in the 64-bit form, so that large archives take no path of their own.
void ZipWriter::add(const std::string& name, std::string_view head, const Bytes& body) {
  constexpr std::uint64_t kUtf8Flag = 0x800;
  constexpr std::uint64_t kFirstOf1980 = 0x210000;
  constexpr std::uint64_t kAlignmentTag = 0xD935;
  if (members_ == kMaxZipMembers) fail_on_input("it would have more than ", kMaxZipMembers, " members");
  if (name.size() > 0xFFFF) fail_on_input("the name ", excerpt(name), " is too long for a zip archive");
  const std::uint64_t size = std::uint64_t{head.size()} + body.size;
  const std::uint32_t checksum = crc32_of(body, crc32_of(Bytes::borrowed(head.data(), head.size())));
  const std::string common = zip_fields({}, {kZip64Version, {kUtf8Flag, 2}, {0, 2}, {kFirstOf1980, 4}, {checksum, 4}}) +
                             zip_fields({}, {{kSeeZip64, 4}, {kSeeZip64, 4}, {name.size(), 2}});

  std::string extra = zip_fields({}, {{kZip64Tag, 2}, {16, 2}, {size, 8}, {size, 8}, {kAlignmentTag, 2}});
  const std::uint64_t unpadded = written_ + kZipLocalHeaderSize + name.size() + extra.size() + 4;
  const auto padding = static_cast<std::size_t>((0 - unpadded) % kAlignment);
  extra += zip_fields({}, {{2 + padding, 2}, {kAlignment, 2}}) + std::string(padding, '\0');
  const std::string local = std::string(kZipLocalHeader) + zip_fields(common, {{extra.size(), 2}}) + name + extra;
  sink_.put(local);
  sink_.put(head);
  sink_.put(body.view());

  directory_ += zip_fields(kZipDirectoryEntry, {kZip64Version});
  directory_ += zip_fields(common, {{28, 2}, {0, 2}, {0, 8}, {kSeeZip64, 4}});
  directory_ += zip_fields(name, {{kZip64Tag, 2}, {24, 2}, {size, 8}, {size, 8}, {written_, 8}});
  written_ += local.size() + size;
  ++members_;
}

void ZipWriter::finish() {
  const std::uint64_t size = directory_.size();
  sink_.put(directory_);
  if (members_ > 0) {  // an empty archive is known by beginning with the plain end record
    sink_.put(zip_fields(kZip64End, {{44, 8}, kZip64Version, kZip64Version, {0, 8}}));
    sink_.put(zip_fields({}, {{members_, 8}, {members_, 8}, {size, 8}, {written_, 8}}));
    sink_.put(zip_fields(kZip64Locator, {{0, 4}, {written_ + size, 8}, {1, 4}}));
  }
  const ZipField count = {std::min<std::uint64_t>(members_, 0xFFFF), 2};
  sink_.put(zip_fields(kZipEnd, {{0, 4}, count, count}));
  sink_.put(zip_fields({}, {{std::min(size, kSeeZip64), 4}, {std::min(written_, kSeeZip64), 4}, {0, 2}}));
}

}  // namespace torshq::detail
