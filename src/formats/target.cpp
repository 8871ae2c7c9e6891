#include "formats/target.hpp"

#include <iterator>

#include "base/bytes.hpp"

namespace torshq {
namespace detail {
constexpr const char* kTargetNames[] = {"torshq", "onnxruntime", "openvino", "tensorrt"};
}

const char* target_name(Target target) { return detail::kTargetNames[static_cast<std::size_t>(target)]; }

Target parse_target(const std::string& name) {
  for (std::size_t index = 0; index < std::size(detail::kTargetNames); ++index) {
    if (name == detail::kTargetNames[index]) return static_cast<Target>(index);
  }
  detail::fail_on_input(detail::excerpt(name),
                        " is not a target; those are torshq, onnxruntime, openvino and tensorrt");
}

}  // namespace torshq
