// A whole model as C: its steps, their places in one workspace, and the two files.
#pragma once
#include "codegen/c_function.hpp"
#include "runtime/frozen_model.hpp"

namespace torshq::detail::c {

class Source {
 public:
  // `forward` runs the model. Throws, with their names, for ops that cannot be written.
  Source(const char* who, Module& model, Forward forward, const Tensors& example_inputs,
         const std::vector<StateLink>& state, const std::vector<std::size_t>& fixed_inputs = {});

  std::size_t weight_bytes() const { return tables_.bytes(); }
  std::size_t workspace_bytes() const { return workspace_bytes_; }

  // `name` is an identifier, and `header_file` is what the code includes.
  Text header(const Text& name) const;
  Text code(const Text& name, const Text& header_file) const;

 private:
  struct Call {
    Text function, comment;
    std::vector<Function::Argument> arguments;
    bool can_fail;
  };

  void write_steps(const char* who);
  void place_in_workspace();
  Text argument_text(const Function::Argument& argument) const;
  Text run_body() const;

  FrozenModel model_;
  Tables tables_;
  Text functions_, starting_state_;
  std::vector<Call> calls_;
  std::vector<Text> fixed_outputs_;
  std::vector<std::size_t> offsets_;  // of the temporary slots
  std::size_t workspace_bytes_ = 0;
};

}  // namespace torshq::detail::c
