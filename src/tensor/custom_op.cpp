#include "tensor/custom_op.hpp"

#include <set>

#include "base/instances.hpp"
#include "plan/lock.hpp"
#include "tensor/hooks.hpp"

namespace torshq {
namespace detail {
namespace {

struct UserOpNames {
  GraphMutex mutex;
  std::set<std::string> names;
};

const char* lasting_op_name(const std::string& name) {
  auto& known = process_instance<UserOpNames>();
  const GraphLock lock(known.mutex);
  return known.names.insert(name).first->c_str();
}

class UserOp final : public OpOf<UserOp> {
 public:
  explicit UserOp(const CustomOp& definition) : definition_(definition), name_(lasting_op_name(definition.name)) {}

  const char* name() const override { return name_; }
  Form form() const override { return Form::user_defined; }

  void lower(Lowering& call) const override {
    for (const Tensor& output : definition_.forward(Tensors(call.inputs.begin(), call.inputs.end()))) {
      if (!output.defined()) fail(name_, ": forward returned an undefined tensor");
      call.give(output);
    }
  }

  bool differentiable() const override { return definition_.backward != nullptr; }
  bool saves_input(std::size_t /*input*/, Span<bool> /*needs*/) const override { return true; }
  bool saves_results() const override { return true; }

  void derive(Derivation& step) const override {
    Tensors inputs;
    Tensors outputs;
    Tensors output_gradients;
    for (std::size_t input = 0; input < step.input_count(); ++input) inputs.push_back(step.input(input));
    for (std::size_t result = 0; result < step.result_count(); ++result) {
      outputs.push_back(step.result(result));
      output_gradients.push_back(step.grad(result));
    }
    const Tensors gradients = definition_.backward(inputs, outputs, output_gradients);
    if (gradients.size() != inputs.size()) {
      fail(name_, ": backward returned ", gradients.size(), " gradients for ", inputs.size(), " inputs");
    }
    for (std::size_t input = 0; input < inputs.size(); ++input) {
      if (step.needs(input) && gradients[input].defined()) step.add(input, gradients[input]);
    }
  }

 private:
  CustomOp definition_;
  const char* name_;
};

}  // namespace
}  // namespace detail

Tensors CustomOp::operator()(const Tensors& inputs) const {
  if (name.empty()) detail::fail("a custom op needs a name");
  if (forward == nullptr) detail::fail(name, ": a custom op needs a forward function");
  const detail::Results results = detail::apply_op(detail::UserOp(*this), inputs);
  return {results.begin(), results.end()};
}

NanCheckScope::NanCheckScope() : outer_(std::exchange(detail::op_hooks().checks_nan, true)) {}
NanCheckScope::~NanCheckScope() { detail::op_hooks().checks_nan = outer_; }

}  // namespace torshq
