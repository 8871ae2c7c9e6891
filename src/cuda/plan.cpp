#include "cuda/plan.hpp"

#include <algorithm>
#include <limits>
#include <utility>

#include "base/half.hpp"
#include "cuda/hazards.hpp"
#include "cuda/launch_list.hpp"

namespace torshq::detail::gpu {
namespace {

// A launch within the plan. Its address bindings name slots.
struct LaunchNode {
  const Task* task;
  std::size_t step;
  std::vector<AddressSlot> bindings;
  std::vector<std::uint64_t> words;
  bool stale = false;  // the graph has other words
  cudaGraphNode_t handle = nullptr;
};

cudaKernelNodeParams kernel_parameters(const Task& task, void** arguments) {
  return {task.module->function(),
          dim3(task.blocks[0], task.blocks[1]),
          dim3(task.threads),
          static_cast<unsigned>(task.shared_bytes),
          arguments,
          nullptr};
}

std::size_t offset_in_bytes(const SlotUse& use) {
  return static_cast<std::size_t>(use.layout.offset) * dtype_size(use.dtype);
}

// Numbers a step's constants from 0, so that like steps share a routine. Returns the launch's slot for each.
std::vector<std::uint32_t> localize_constants(Step& step) {
  std::vector<std::uint32_t> launch_slots;
  Map* map = std::get_if<Map>(&step.kernel);
  if (map == nullptr) return launch_slots;
  for (Instruction& instruction : map->program.code) {
    if (instruction.opcode != Opcode::constant && instruction.opcode != Opcode::uniform) continue;
    launch_slots.push_back(std::exchange(instruction.slot, static_cast<std::uint32_t>(launch_slots.size())));
  }
  return launch_slots;
}

class CudaPlan final : public Executable {
 public:
  CudaPlan(Card& card, std::vector<Step> steps) : card_(card), steps_(std::move(steps)) {
    for (Step& step : steps_) {
      constant_slots_.push_back(localize_constants(step));
      for (const auto* uses : {&step.inputs, &step.outputs}) {
        for (const SlotUse& use : *uses)
          alignments_.resize(std::max(alignments_.size(), static_cast<std::size_t>(use.slot + 1)), kVectorBytes);
      }
    }
    const Card::Turn turn(card_);
    prepare();
  }

  ~CudaPlan() override {
    const CardScope scope(card_.context());
    runnable_.reset();
    graph_.reset();
    routines_.clear();
  }

  void run(Launch& launch) override {
    constexpr std::size_t kFewestWorthAGraph = 3, kRunsBeforeAGraph = 2;
    const Card::Turn turn(card_);
    for (std::size_t slot = 0; slot < alignments_.size(); ++slot) {
      const std::size_t alignment = alignment_of(bit_cast<std::uint64_t>(launch.slots[slot]));
      prepared_ &= alignment >= alignments_[slot];
      alignments_[slot] = std::min(alignments_[slot], alignment);
    }
    if (!prepared_) prepare();
    locate(launch);
    fill_words(launch);
    if (++runs_ <= kRunsBeforeAGraph || nodes_.size() < kFewestWorthAGraph) {
      for (const LaunchNode& node : nodes_) {
        launch.steps_started = node.step + 1;
        card_.launch(*node.task, node.words.data());
      }
      launch.steps_started = steps_.size();
      return;
    }
    update_graph();
    launch.steps_started = steps_.size();
    check(cudaGraphLaunch(runnable_.get(), card_.stream()), "launching a graph");
  }

 private:
  // Beyond this many slots or launches, finding the branches costs more than they save.
  static constexpr std::size_t kMostBranching = 8192;

  Signature signature_of(const Step& step) const {
    Signature signature{&step.kernel, {}, {}};
    std::size_t place = 0;
    for (const auto* uses : {&step.inputs, &step.outputs}) {
      for (const SlotUse& use : *uses) {
        View& view = (uses == &step.inputs ? signature.inputs : signature.outputs).emplace_back();
        if (use.present()) {
          const std::size_t alignment =
              alignment_of(alignments_[static_cast<std::size_t>(use.slot)] | offset_in_bytes(use));
          view = view_of(place, use.dtype, use.layout, alignment);
        }
        ++place;
      }
    }
    return signature;
  }

  // Compiles for the least alignment that each slot has had.
  void prepare() {
    runnable_.reset();
    nodes_.clear();
    accesses_.clear();
    std::vector<Signature> signatures;
    for (const Step& step : steps_) signatures.push_back(signature_of(step));
    routines_ = card_.routines(signatures);

    // Each step's workspace is one more slot. They take turns in a ring, so that neighbours can run side by side.
    constexpr std::size_t kRingBytes = 96 << 20;
    extents_.assign(alignments_.size(), {std::numeric_limits<std::uint64_t>::max(), 0});
    workspace_bytes_ = 0;
    std::size_t cursor = 0;
    for (std::size_t step = 0; step < steps_.size(); ++step) {
      const std::size_t bytes = routines_[step]->workspace_bytes;
      if (cursor + bytes > kRingBytes) cursor = 0;
      extents_.push_back({cursor, cursor + bytes});
      for (const Task& task : routines_[step]->tasks) add_node(step, task, cursor);
      cursor += bytes;
      workspace_bytes_ = std::max(workspace_bytes_, cursor);
    }
    card_.workspace(workspace_bytes_);
    addresses_.assign(extents_.size(), 0);
    branches_ = std::max(extents_.size(), nodes_.size()) <= kMostBranching;
    hazards_ = Hazards(branches_ ? extents_.size() : 0);
    prepared_ = moved_ = true;
  }

  void add_node(std::size_t step, const Task& task, std::size_t workspace_offset) {
    const std::vector<SlotUse>& inputs = steps_[step].inputs;
    const std::vector<SlotUse>& outputs = steps_[step].outputs;
    LaunchNode& node = nodes_.emplace_back(LaunchNode{&task, step, task.bindings, task.words});
    std::vector<Access>& accesses = accesses_.emplace_back();
    for (AddressSlot& binding : node.bindings) {
      if (binding.kind != AddressSlot::Kind::address) {
        binding.index = constant_slots_[step][binding.index];
        continue;
      }
      const bool writes = binding.index >= inputs.size();
      if (binding.index == inputs.size() + outputs.size()) {
        binding.index = alignments_.size() + step;
        binding.offset += workspace_offset;
      } else {
        const SlotUse& use = writes ? outputs[binding.index - inputs.size()] : inputs[binding.index];
        binding.index = static_cast<std::size_t>(use.slot);
        binding.offset += offset_in_bytes(use);
        ByteRange& extent = extents_[binding.index];
        extent.begin = std::min<std::uint64_t>(extent.begin, offset_in_bytes(use));
        extent.end = std::max<std::uint64_t>(
            extent.end, offset_in_bytes(use) + static_cast<std::size_t>(reach(use.layout)) * dtype_size(use.dtype));
      }
      accesses.push_back({binding.index, writes});
    }
  }

  void locate(const Launch& launch) {
    const std::uint64_t workspace = card_.workspace(workspace_bytes_);
    for (std::size_t slot = 0; slot < addresses_.size(); ++slot) {
      const std::uint64_t address = slot < alignments_.size() ? bit_cast<std::uint64_t>(launch.slots[slot]) : workspace;
      moved_ |= std::exchange(addresses_[slot], address) != address;
    }
  }

  void fill_words(const Launch& launch) {
    for (LaunchNode& node : nodes_) {
      bool changed = false;
      for (const AddressSlot& binding : node.bindings) {
        const std::uint64_t word = binding.kind == AddressSlot::Kind::address
                                       ? addresses_[binding.index] + binding.offset
                                       : constant_word(binding, launch.constants);
        changed |= std::exchange(node.words[binding.word], word) != word;
      }
      node.stale |= changed;
      if (changed) describe_matrices(*node.task, node.words.data());
    }
  }

  void update_graph() {
    // If anything here fails, the next run builds the graph afresh.
    auto runnable = std::move(runnable_);
    if (moved_ && branches_) {
      ranges_.assign(extents_.size(), {});
      for (std::size_t slot = 0; slot < extents_.size(); ++slot) {
        const ByteRange& extent = extents_[slot];
        if (extent.begin < extent.end) ranges_[slot] = {addresses_[slot] + extent.begin, addresses_[slot] + extent.end};
      }
      if (hazards_.note(ranges_)) runnable.reset();
    }
    moved_ = false;
    if (runnable == nullptr) runnable = build_graph();
    for (LaunchNode& node : nodes_) {
      if (std::exchange(node.stale, false)) patch(runnable.get(), node);
    }
    runnable_ = std::move(runnable);
  }

  Owned<cudaGraphExec_t, cudaGraphExecDestroy> build_graph() {
    cudaGraph_t graph = nullptr;
    check(cudaGraphCreate(&graph, 0), "creating a graph");
    graph_.reset(graph);
    const auto parents = branches_ ? hazards_.order(accesses_) : std::vector<std::vector<std::size_t>>();
    for (std::size_t place = 0; place < nodes_.size(); ++place) {
      std::vector<const LaunchNode*> after;
      if (!branches_ && place > 0) after.push_back(&nodes_[place - 1]);
      if (branches_) {
        for (const std::size_t parent : parents[place]) after.push_back(&nodes_[parent]);
      }
      add_to_graph(nodes_[place]);
      for (const LaunchNode* parent : after) add_edge(*parent, nodes_[place], after.size() == 1);
    }
    cudaGraphExec_t runnable = nullptr;
    check(cudaGraphInstantiate(&runnable, graph, 0), "instantiating a graph");
    return Owned<cudaGraphExec_t, cudaGraphExecDestroy>(runnable);
  }

  void add_to_graph(LaunchNode& node) {
    node.stale = false;
    if (node.task->blas != nullptr) {
      const Graph child = card_.record(*node.task, node.words.data());
      return check(cudaGraphAddChildGraphNode(&node.handle, graph_.get(), nullptr, 0, child.get()),
                   "adding a matmul to a graph");
    }
    void* arguments = node.words.data();
    const cudaKernelNodeParams parameters = kernel_parameters(*node.task, &arguments);
    check(cudaGraphAddKernelNode(&node.handle, graph_.get(), nullptr, 0, &parameters), "adding a kernel to a graph");
  }

  // Our kernels wait for their parent themselves, so in a chain each may be launched before the last has ended.
  void add_edge(const LaunchNode& parent, const LaunchNode& child, bool in_chain) {
    cudaGraphEdgeData edge = {};
    if (in_chain && card_.target().overlaps_launches() && parent.task->blas == nullptr && child.task->blas == nullptr) {
      edge.from_port = cudaGraphKernelNodePortProgrammatic;
      edge.type = cudaGraphDependencyTypeProgrammatic;
    }
#if CUDART_VERSION < 13000
    const auto add = cudaGraphAddDependencies_v2;
#else
    const auto add = cudaGraphAddDependencies;
#endif
    check(add(graph_.get(), &parent.handle, &child.handle, &edge, 1), "ordering a graph's launches");
  }

  // Launches already under way keep their arguments.
  void patch(cudaGraphExec_t runnable, LaunchNode& node) const {
    if (node.task->blas != nullptr) {
      const Graph child = card_.record(*node.task, node.words.data());
      return check(cudaGraphExecChildGraphNodeSetParams(runnable, node.handle, child.get()),
                   "updating a graph's matmul");
    }
    void* arguments = node.words.data();
    const cudaKernelNodeParams parameters = kernel_parameters(*node.task, &arguments);
    check(cudaGraphExecKernelNodeSetParams(runnable, node.handle, &parameters), "updating a graph's kernel");
  }

  Card& card_;
  std::vector<Step> steps_;
  std::vector<std::vector<std::uint32_t>> constant_slots_;  // of each step
  std::vector<std::size_t> alignments_;                     // of each of the launch's slots
  bool prepared_ = false;
  std::size_t runs_ = 0;

  std::vector<std::shared_ptr<const Routine>> routines_;
  std::vector<LaunchNode> nodes_;
  std::vector<std::vector<Access>> accesses_;  // of each node
  std::size_t workspace_bytes_ = 0;

  // Of the launch's slots, and then of each step's workspace.
  std::vector<ByteRange> extents_, ranges_;  // from the slot's address, and in memory
  std::vector<std::uint64_t> addresses_;
  bool moved_ = false, branches_ = false;
  Hazards hazards_;

  Graph graph_;
  Owned<cudaGraphExec_t, cudaGraphExecDestroy> runnable_;
};

}  // namespace

std::unique_ptr<Executable> make_plan(Card& card, std::vector<Step> steps) {
  return std::make_unique<CudaPlan>(card, std::move(steps));
}

}  // namespace torshq::detail::gpu
