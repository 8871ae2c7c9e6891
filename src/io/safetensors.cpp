#include "io/safetensors.hpp"

#include <algorithm>

#include "base/host.hpp"
#include "io/file.hpp"
#include "io/json.hpp"

namespace torshq::detail {
namespace {

constexpr const char* kSafetensorsMetadataKey = "__metadata__";

// In the order of StoredType. The format has no long double.
constexpr const char* kSafetensorsTypes[] = {
    "F32", "F16", "BF16",  "I8",      "U8",      "I32",         "I64",         "BOOL",    "I16",     "U16",     "U32",
    "U64", "F64", nullptr, "F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "F8_E8M0", "F6_E2M3", "F6_E3M2", "F4"};
static_assert(std::size(kSafetensorsTypes) == static_cast<std::size_t>(StoredType::f4_e2m1) + 1);

StoredType safetensors_type(const std::string& name) {
  for (const char* const& known : kSafetensorsTypes) {
    if (known != nullptr && name == known) return static_cast<StoredType>(&known - kSafetensorsTypes);
  }
  fail_on_input("its dtype ", excerpt(name), name == "C64" ? " is complex, which cannot be loaded" : " is not known");
}

struct SafetensorsEntry {
  const std::string* name;
  StoredLayout layout;
  Bytes stored;
};

SafetensorsEntry read_safetensors_entry(const std::string& name, const Json& entry, const Bytes& data) {
  const ErrorSubject subject("tensor " + excerpt(name));
  StoredLayout layout;
  layout.type = safetensors_type(entry.at("dtype").as_string("dtype"));
  for (const Json& extent : entry.at("shape").as_array("shape")) layout.add_axis(extent.as_uint64("an extent"));

  const std::vector<Json>& offsets = entry.at("data_offsets").as_array("data_offsets");
  if (offsets.size() != 2) fail_on_input("data_offsets has ", offsets.size(), " numbers, not 2");
  const std::uint64_t begin = offsets[0].as_uint64("an offset");
  const std::uint64_t end = offsets[1].as_uint64("an offset");
  const std::uint64_t size = layout.bytes();
  if (end < begin || end - begin != size) {
    fail_on_input("shape ", layout.shape, " needs ", size, " bytes, but data_offsets is [", begin, ", ", end, "]");
  }
  return {&name, layout, data.slice(begin, size, "its data")};
}

// The format forbids gaps and overlaps, which also keeps a small file from loading the same bytes many times.
void check_safetensors_coverage(const std::vector<SafetensorsEntry>& entries, const Bytes& data) {
  std::vector<const SafetensorsEntry*> in_order;
  for (const SafetensorsEntry& entry : entries) {
    if (entry.stored.size > 0) in_order.push_back(&entry);
  }
  std::sort(in_order.begin(), in_order.end(),
            [](const SafetensorsEntry* a, const SafetensorsEntry* b) { return a->stored.data < b->stored.data; });
  const std::uint8_t* next = data.data;
  for (const SafetensorsEntry* entry : in_order) {
    if (entry->stored.data != next) {
      fail_on_input("tensor ", excerpt(*entry->name),
                    entry->stored.data < next ? " overlaps another" : " follows a gap");
    }
    next += entry->stored.size;
  }
  if (next != data.data + data.size) fail_on_input(data.data + data.size - next, " bytes follow the last tensor");
}

ArrayFile read_safetensors_shard(const std::string& path) {
  const Bytes file = map_file(path);
  const ErrorSubject subject("shard " + path);
  return read_safetensors(file);
}

}  // namespace

bool is_safetensors(const Bytes& bytes) {
  return bytes.size > 8 && bytes.little_endian(4, 4, {}) == 0 &&
         std::string_view("{ \t\r\n").find(bytes.view()[8]) != std::string_view::npos;
}

ArrayFile read_safetensors(const Bytes& file) {
  if (!is_safetensors(file)) refuse_lookalikes(file);
  const std::uint64_t header_size = file.little_endian(0, 8, "the header's length");
  if (header_size > kMaxSafetensorsHeader) {
    fail_on_input("it is not safetensors, or is damaged: its header claims ", header_size, " bytes, and the most is ",
                  kMaxSafetensorsHeader);
  }
  const Json header = Json::parse(file.slice(8, header_size, "the header").view(), "the header");
  const Bytes data = file.slice(8 + header_size, file.size - 8 - header_size, "the data");

  ArrayFile result;
  std::vector<SafetensorsEntry> entries;
  const std::vector<std::string>& names = header.keys("the header");
  for (std::size_t index = 0; index < names.size(); ++index) {
    const Json& member = header.values()[index];
    if (names[index] != kSafetensorsMetadataKey) {
      entries.push_back(read_safetensors_entry(names[index], member, data));
    } else if (!member.is_null()) {
      const Json* value = member.values(kSafetensorsMetadataKey).data();
      for (const std::string& key : member.keys())
        result.metadata[key] = value++->as_string("metadata " + excerpt(key));
    }
  }
  check_safetensors_coverage(entries, data);
  for (const SafetensorsEntry& entry : entries) {
    const ErrorSubject subject("tensor " + excerpt(*entry.name));
    result.arrays[*entry.name] = load_array(entry.layout, entry.stored);
    // A file whose tensors are all misaligned, as GPT-2's are, would otherwise be in memory twice.
    if (result.arrays[*entry.name].bytes.owner != file.owner) release_mapped_pages(file);
  }
  return result;
}

ArrayFile read_sharded_safetensors(const Bytes& index, const std::string& path) {
  const Json document = Json::parse(index.view(), {});
  const Json* const weight_map = document.find("weight_map");
  if (weight_map == nullptr)
    fail_on_input("it is JSON, but not the index of a sharded model: it has no \"weight_map\"");
  if (path.empty()) fail_on_input("it is the index of a sharded model, which can be loaded only from its path");

  std::map<std::string, std::vector<const std::string*>> names_by_shard;
  const Json* shard_name = weight_map->values("weight_map").data();
  for (const std::string& name : weight_map->keys()) {
    names_by_shard[file_beside(path, shard_name++->as_string("the shard of " + excerpt(name)))].push_back(&name);
  }

  ArrayFile result;
  for (const auto& [shard_path, names] : names_by_shard) {
    const ArrayFile shard = read_safetensors_shard(shard_path);
    for (const std::string* name : names) {
      const auto found = shard.arrays.find(*name);
      if (found == shard.arrays.end()) fail_on_input("shard ", shard_path, " does not hold tensor ", excerpt(*name));
      result.arrays.insert(*found);
    }
    result.metadata.insert(shard.metadata.begin(), shard.metadata.end());
  }
  return result;
}

void write_safetensors(ByteSink& sink, const std::vector<ArrayToSave>& arrays,
                       const std::map<std::string, std::string>& metadata) {
  Json header = Json::object();
  Json strings = Json::object();
  for (const auto& [key, value] : metadata) {
    require_utf8(key, "the metadata key");
    require_utf8(value, "the metadata value");
    strings.add(key, value);
  }
  if (!metadata.empty()) header.add(kSafetensorsMetadataKey, std::move(strings));

  // Wider types come first, so that every tensor is aligned although there are no gaps.
  std::vector<const ArrayToSave*> in_order;
  std::uint64_t offset = 0;
  for (std::size_t width = 8; width > 0; width /= 2) {
    for (const ArrayToSave& array : arrays) {
      if (dtype_size(array.dtype) != width) continue;
      require_utf8(array.name, "the tensor name");
      if (array.name == kSafetensorsMetadataKey) fail_on_input("safetensors reserves the name ", array.name);
      const std::uint64_t end = offset + static_cast<std::uint64_t>(array.shape.numel()) * width;
      Json entry = Json::object();
      entry.add("dtype", kSafetensorsTypes[static_cast<int>(array.dtype)]).add("shape", Json::array_of(array.shape));
      entry.add("data_offsets", Json::array().push(offset).push(end));
      header.add(array.name, std::move(entry));
      in_order.push_back(&array);
      offset = end;
    }
  }

  std::string written = header.dump();
  written.resize(aligned_size(8 + written.size()) - 8, ' ');
  if (written.size() > kMaxSafetensorsHeader) {
    fail_on_input("the header takes ", written.size(), " bytes, but safetensors allows at most ",
                  kMaxSafetensorsHeader);
  }
  // Only so long a header can have too many values to be read back.
  if (written.size() > Json::kMaxValues) Json::parse(written, "the header");
  std::string length;
  append_little_endian(length, written.size(), 8);
  sink.put(length);
  sink.put(written);
  for (const ArrayToSave* array : in_order) sink.put(array->bytes().view());
}

}  // namespace torshq::detail
