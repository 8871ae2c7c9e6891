// What an op is, and the one function through which every op passes.
//
// An op is a class with its attributes, its lowering and its derivative, and a public function that applies it:
//
//   struct SoftmaxOp : OpOf<SoftmaxOp> {
//     const char* name() const override { return "softmax"; }
//     void fields(Fields& show) override { show("axis", axis); }
//     void lower(Lowering& call) const override;       // checks the operands, submits kernels, gives the results
//     bool saves_results() const override { return true; }
//     void derive(Derivation& step) const override;    // in ops
//   };
#pragma once
#include <cstddef>
#include <memory>

#include "base/small_vector.hpp"
#include "base/span.hpp"
#include "tensor/fields.hpp"
#include "tensor/handle.hpp"

namespace torshq::detail {

using Results = SmallVector<Tensor, 2>;

// One application of an op. Ops called from within a lowering are part of it: no hook sees them.
struct Lowering {
  Lowering(const char* name, Span<Tensor> operands, bool needs_fields)
      : op(name), inputs(operands), differentiated(needs_fields) {}

  const char* op;
  Span<Tensor> inputs;  // an optional one is undefined
  bool differentiated;  // a tape will record it, so the fields are needed
  Results results;
  Results fields;  // saved only for the derivative: masks, indices, statistics

  bool has(std::size_t input) const { return inputs[input].defined(); }
  const Value& value(std::size_t input) const { return value_of(inputs[input], op); }
  void give(Value&& result) { results.push_back(TensorAccess::make(std::move(result))); }
  void give(const Value& result) { give(Value(result)); }
  void give(const Tensor& result) { give(value_of(result)); }
  void keep(Value field) { fields.push_back(TensorAccess::make(std::move(field))); }
  void keep(const Tensor& field) { keep(value_of(field)); }
};

// One step of a backward pass.
class Derivation : Pinned {
 public:
  // Of the loss by a float result; zeros if the loss does not depend on that one.
  virtual const Tensor& grad(std::size_t result) = 0;
  const Tensor& grad() { return grad(0); }
  virtual std::size_t input_count() const = 0;
  virtual std::size_t result_count() const = 0;
  virtual bool needs(std::size_t input) const = 0;
  virtual const Shape& shape(std::size_t input) const = 0;
  virtual Device device(std::size_t input) const = 0;
  // As they were in the forward pass. Undefined unless the op saves them.
  virtual const Tensor& input(std::size_t position) const = 0;
  virtual const Tensor& result(std::size_t position) const = 0;
  virtual const Tensor& field(std::size_t position) const = 0;
  // For an input that needs(). It may still be broadcast, or of another float dtype: the driver undoes both.
  virtual void add(std::size_t input, const Tensor& gradient) = 0;
  // Takes away what the input has collected so far, if anything, for a derivative that adds to only a part of it.
  virtual Tensor take_sum(std::size_t input) = 0;

 protected:
  Derivation() = default;
  ~Derivation() = default;
};

// An op is replayed by captures and checkpoints, so all that varies between calls, a random key too, is an attribute.
// Attributes stay as the caller gave them, and lower() checks them: then a saved op runs at any size.
class Op {
 public:
  enum class Form {
    primitive,
    composite,     // lowers to several kernels, which are fused in eager mode too
    view,          // its results are views of its first input, and remain views of a parameter
    compound,      // issues other ops, which tapes and interceptors see. A saved graph keeps it whole
    user_defined,  // lowers to the user's code
  };

  virtual ~Op() = default;
  virtual const char* name() const = 0;  // lives for ever
  virtual Form form() const { return Form::primitive; }
  virtual void fields(Fields& /*show*/) {}  // of an op that can be saved: graph/op_table.cpp lists them
  virtual void lower(Lowering& call) const = 0;

  // Gradients flow from the float results of a differentiable op. `needs` says which inputs want one.
  virtual bool differentiable() const { return true; }
  virtual bool saves_input(std::size_t /*input*/, Span<bool> /*needs*/) const { return false; }
  virtual bool saves_results() const { return false; }
  virtual void derive(Derivation& step) const;

  virtual std::unique_ptr<Op> clone() const = 0;
  virtual const void* class_tag() const = 0;
  // Null for an op of another class.
  template <class Class>
  const Class* as() const {
    return class_tag() == &Class::tag ? static_cast<const Class*>(this) : nullptr;
  }

 protected:
  Op() = default;
  Op(const Op&) = default;
  Op& operator=(const Op&) = default;
};

template <class Class>
class OpOf : public Op {
 public:
  static inline char tag = 0;  // not const, so that no linker folds two of them
  std::unique_ptr<Op> clone() const final { return std::make_unique<Class>(static_cast<const Class&>(*this)); }
  const void* class_tag() const final { return &tag; }
};

Results apply_op(const Op& op, Span<Tensor> inputs);
// The part of apply_op() between the interceptor and the recorders: lowers the op, and launches as the mode says.
void issue_op(const Op& op, Lowering& call);
// Hands over a gradient that a derivative made with kernels of its own, which no hook has seen.
void add_gradient(Derivation& step, std::size_t input, Value gradient);
inline Tensor apply_one(const Op& op, Span<Tensor> inputs) { return std::move(apply_op(op, inputs)[0]); }

}  // namespace torshq::detail
