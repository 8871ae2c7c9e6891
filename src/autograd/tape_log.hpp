// What a tape has recorded.
#pragma once
#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "autograd/tape.hpp"
#include "tensor/hooks.hpp"

namespace torshq::detail {

// A variable is a float tensor whose gradient may be wanted.
using VariableIndex = std::uint32_t;
inline constexpr VariableIndex kNoVariable = ~VariableIndex{0};

struct TensorType {
  Shape shape;
  DType dtype = DType::f32;
  Device device = Device::cpu();
};

// Flat arrays of indices, so that a tape of any length is walked and freed by loops.
struct Recording {
  struct Operand {
    VariableIndex variable = kNoVariable;
    std::uint32_t type = 0;
    Tensor saved;
  };
  // Its operands are its inputs, then its results, then its fields.
  struct Entry {
    std::unique_ptr<Op> op;
    std::size_t first_operand = 0;
    std::uint32_t inputs = 0, results = 0, fields = 0;
    // Set within a checkpoint, whose entries save only what enters it: the index of its first entry.
    std::optional<std::uint32_t> checkpoint;
  };
  struct Leaf {
    VariableIndex variable;
    Tensor parameter;
  };

  VariableIndex find(const Tensor& tensor) const;
  const Operand* operands_of(const Entry& entry) const { return &operands[entry.first_operand]; }

  std::vector<Entry> entries;
  std::vector<Operand> operands;
  std::vector<TensorType> types;
  std::vector<Leaf> leaves;
  std::unordered_map<std::uint64_t, VariableIndex> variables;  // by the handle's id
  std::string refusal;                                         // why the graph backward cannot take it, if it cannot
};

// A buffer that a recording keeps alive. It is named by its address, which is never followed.
struct HeldBuffer {
  enum class Kind { field, snapshot, input };  // where a buffer is several, the last wins
  const void* buffer;
  std::size_t bytes;
  Kind kind;
  std::size_t entry;
};

// All that the memory report needs, which is cheap enough to take at every backward.
struct TapeHoldings {
  std::vector<const char*> ops;  // of each entry
  std::vector<HeldBuffer> buffers;
};
TapeHoldings holdings_of(const Recording& recording);
TapeMemory memory_report(const TapeHoldings& holdings);

class TapeLog final : public Recorder {
 public:
  bool is_recording() const override;
  bool differentiates(const Op& op, Span<Tensor> inputs) const override;
  void record(const Op& op, const Lowering& call) override;
  void begin_checkpoint() override;
  void end_checkpoint() noexcept override { --checkpoint_depth_; }

  // Makes it a variable, if it is not one yet.
  VariableIndex follow(const Tensor& tensor);
  void forget();

  Recording recording;
  std::atomic<bool> stopped{false};
  std::string last_path = "graph";
  std::optional<TapeHoldings> released;  // what the last backward let go

 private:
  std::uint32_t type_index(const Value& value);
  bool is_recomputed(VariableIndex variable) const;

  int no_grad_depth_ = op_hooks().no_grad_depth;
  int checkpoint_depth_ = 0;
  std::uint32_t checkpoint_entry_ = 0;
  std::vector<VariableIndex> checkpoint_results_;  // ascending
};

}  // namespace torshq::detail
