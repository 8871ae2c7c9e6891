// A graph in a safetensors file. docs/formats.md has the format.
#pragma once
#include "base/bytes.hpp"
#include "graph/form_file.hpp"

namespace torshq::detail {

inline constexpr int kModelFormatVersion = 2;
// In the metadata: the graph, and a QuantizedModel's own account of its layers.
inline constexpr const char *kGraphKey = "torshq.model", *kManifestKey = "torshq.quantized";
inline constexpr const char* kWhyNoGraphKey = "torshq.no_graph";
// Begins the names of the tensors that only the graph needs.
inline constexpr const char* kGraphTensors = "torshq.model/";

// Adds the graph's tensors, less those that `forms` or the file has already, and its description. Throws, listing them,
// for ops that cannot be saved.
void write_graph(const Graph& graph, FormWriter& forms, TensorFile& file);

// A saved model of any version, intact if it has a checksum. Its large tensors refer to `bytes`.
TensorFile open_model_file(const Bytes& bytes);
// On the CPU, and needing nothing of the file afterwards. The state's tensors are new parameters and buffers.
Graph read_graph(const TensorFile& file, FunctionRef<void()> consumed);

// Throws for a version that this release does not know.
int format_version_of(const Json& description);
Shape shape_member(const Json& entry, const char* key);
DType dtype_member(const Json& entry);
Span<Json> list_member(const Json& entry, const char* key);  // empty if it is absent

}  // namespace torshq::detail
