#include "plan/carried_state.hpp"

#include <algorithm>
#include <cstring>
#include <optional>

#include "base/host.hpp"
#include "kernels/operand_rules.hpp"

namespace torshq::detail {
namespace {

std::size_t bytes_of_use(const SlotUse& use) {
  return static_cast<std::size_t>(use.layout.numel()) * dtype_size(use.dtype);
}

bool is_plain_copy(const Step& step) {
  const auto* map = std::get_if<Map>(&step.kernel);
  return map != nullptr && map->program.code.size() == 1 && step.inputs.size() == 1 && step.outputs.size() == 1 &&
         map->program.stores[0].fold == Fold::none;
}

Step copying(const SlotUse& from, const SlotUse& to) {
  Map copy;
  copy.outer = to.layout.numel();
  copy.program.code.push_back({Opcode::load, {}, to.dtype});
  copy.program.stores.push_back({});
  return {copy, {from}, {to}};
}

// As the stacking of one time step is.
bool pastes_one_whole(const Step& step) {
  const auto* paste = std::get_if<Paste>(&step.kernel);
  return paste != nullptr && paste->windows.size() == 1 && paste->windows[0].is_dense() &&
         !step.inputs[Paste::kBase].present() && !step.inputs[Paste::kOffset].present();
}

// What `view` shows of a dense copy of `source`, as a layout of the source itself, if strides can say that.
std::optional<Layout> view_through(const Layout& source, const Layout& view) {
  Layout direct = view;
  direct.offset = element_offset(source, view.offset);
  for (int axis = 0; axis < view.rank(); ++axis) {
    direct.strides[axis] =
        view.shape[axis] > 1 ? element_offset(source, view.offset + view.strides[axis]) - direct.offset : 0;
    if (direct.strides[axis] < 0) return std::nullopt;
  }
  for (std::int64_t at = 0; at < view.numel(); ++at) {
    if (element_offset(direct, at) != element_offset(source, element_offset(view, at))) return std::nullopt;
  }
  return direct;
}

// An element of a history: which call gave it, counted back from this one, and its place in that call's frame.
struct FramePlace {
  std::int64_t age = -1, lane = 0;
};

class StateKeeper {
 public:
  explicit StateKeeper(FrozenDraft& frozen) : frozen_(frozen), draft_(frozen.draft) {}

  // A convolution that gives one position reads only its taps, so only they are worked out.
  void narrow_to_taps() {
    for (std::int32_t index = 0; index < draft_.step_count(); ++index) {
      DraftStep& step = draft_.step(index);
      Window* window = nullptr;
      if (auto* conv = std::get_if<Conv>(&step.kernel); conv != nullptr && conv->pass == Conv::Pass::forward)
        window = &conv->window;
      if (auto* layer = std::get_if<IntegerLayer>(&step.kernel); layer != nullptr && layer->convolution)
        window = &layer->window;
      if (window == nullptr) continue;
      SlotUse& x = step.inputs[Conv::kFirst];
      for (int axis = 0; axis < 2; ++axis) {
        const std::int64_t reach = std::int64_t{window->size[axis] - 1} * window->dilation[axis];
        if (step.result_shape()[axis + 1] != 1 || window->padding[axis] != 0 || reach >= x.layout.shape[axis + 1])
          continue;
        x.layout = x.layout.narrowed(axis + 1, 0, window->size[axis], std::exchange(window->dilation[axis], 1));
      }
      if (compute_only(step, x) || x.layout.is_dense()) continue;
      const SlotUse taps = std::exchange(x, new_slot({}, x.layout.shape, x.dtype));
      insert(index++, {copying(taps, x), step.ops});
    }
  }

  // It takes a state that is joined to one new frame, of which a part is the next state and whole frames are read.
  bool keep_in_ring(const CarriedState& state) {
    const std::int32_t copier = producer_of_output(state.output);
    if (copier == kNoStep || !is_plain_copy(draft_.step(copier))) return false;
    const SlotUse next = draft_.step(copier).inputs[0];
    const std::int32_t joiner = draft_.slot(next).producer;
    if (joiner == kNoStep || draft_.slot(next).role != SlotRole::temporary ||
        !draft_.slot(draft_.step(copier).outputs[0]).readers.empty() || uses_of_input(state.input).size() != 1) {
      return false;
    }
    const DraftStep join = draft_.step(joiner);
    const auto* paste = std::get_if<Paste>(&join.kernel);
    if (paste == nullptr || paste->windows.size() != 2 || join.inputs[Paste::kBase].present() ||
        join.inputs[Paste::kOffset].present() || uses_of_input(state.input)[0] != joiner) {
      return false;
    }
    const std::size_t old = is_input(join.inputs[Paste::kPieces], state.input) ? 0 : 1;
    const SlotUse &history = join.inputs[Paste::kPieces + old], &frame = join.inputs[Paste::kPieces + 1 - old];
    const std::int64_t count = history.layout.numel(), lanes = frame.layout.numel();
    if (bytes_of_use(history) != state.start.size() || frozen_.home(history).shift != 0 || lanes == 0) return false;

    // Each element of the state follows another, and in the end one of the frame.
    std::vector<FramePlace> places(static_cast<std::size_t>(join.outputs[0].layout.numel()));
    std::vector<std::int64_t> follower(places.size(), -1), joined_at(static_cast<std::size_t>(count), -1);
    const auto at = [](auto& items, std::int64_t place) -> auto& { return items[static_cast<std::size_t>(place)]; };
    for (std::int64_t n = 0; n < count; ++n)
      at(joined_at, element_offset(history.layout, n)) = element_offset(paste->windows[old], n);
    for (std::int64_t n = 0; n < count; ++n) at(follower, element_offset(next.layout, n)) = at(joined_at, n);
    std::int64_t length = 0, reached = 0;
    for (std::int64_t lane = 0; lane < lanes; ++lane) {
      std::int64_t age = 0;
      for (std::int64_t n = element_offset(paste->windows[1 - old], lane); n >= 0; n = at(follower, n), ++reached)
        at(places, n) = {age++, lane};
      length = std::max(length, age);
    }
    if (reached != count + lanes || length > INT32_MAX) return false;

    struct Read {
      std::int32_t step;
      std::size_t input;
      std::vector<std::int32_t> frames;  // in the ring, at the first call
    };
    std::vector<Read> reads;
    for (std::int32_t index = draft_.step_count() - 1; index > joiner; --index) {
      for (std::size_t input = 0; index != copier && input < draft_.step(index).inputs.size(); ++input) {
        const SlotUse& use = draft_.step(index).inputs[input];
        if (use.slot != next.slot) continue;
        if (use.layout.numel() % lanes != 0 || use.layout.numel() == 0) return false;
        std::vector<std::int32_t>& frames = reads.emplace_back(Read{index, input, {}}).frames;
        for (std::int64_t n = 0; n < use.layout.numel(); ++n) {
          const FramePlace place = at(places, element_offset(use.layout, n));
          const auto slot = static_cast<std::int32_t>((length - place.age) % length);
          if (n % lanes == 0) frames.push_back(slot);
          if (place.lane != n % lanes || slot != frames.back()) return false;
        }
      }
    }

    const std::size_t size = dtype_size(frame.dtype);
    std::vector<std::byte> start(static_cast<std::size_t>(length * lanes) * size);
    for (std::int64_t n = 0; n < count; ++n) {
      const FramePlace place = at(places, at(joined_at, n));
      std::memcpy(&start[static_cast<std::size_t>((length - place.age) * lanes + place.lane) * size],
                  &state.start[static_cast<std::size_t>(n) * size], size);
    }
    const SlotUse ring = new_slot(state_home(start), {1, length, lanes}, frame.dtype);
    draft_.slot(ring).role = SlotRole::held;
    draft_.take(copier);
    draft_.step(joiner) = {{Paste{{Layout::dense(frame.layout.shape)}, lanes, length - 1},
                            {{}, new_cursors({0}, length, 1), frame},
                            {ring}},
                           {"history"}};
    std::vector<DraftStep> gathers;
    for (const Read& read : reads) {
      const SlotUse cursors = new_cursors(read.frames, length, lanes);
      const SlotUse taps = new_slot({}, cursors.layout.shape, frame.dtype);
      SlotUse& use = draft_.step(read.step).inputs[read.input];
      use = {taps.slot, taps.dtype, Layout::dense(use.layout.shape)};
      gathers.push_back({{Gather{}, {ring, cursors}, {taps}}, {"history"}});
    }
    for (std::size_t read = 0; read < reads.size(); ++read) insert(reads[read].step, gathers[read]);
    relink();
    return true;
  }

  void skip_plain_copies() {
    for (std::int32_t index = 0; index < draft_.step_count(); ++index) {
      if (draft_.step(index).removed) continue;
      Step& copy = draft_.step(index);
      if (pastes_one_whole(copy)) copy = copying(copy.inputs[Paste::kPieces], copy.outputs[0]);
      if (!is_plain_copy(copy)) continue;
      const SlotUse from = copy.inputs[0], to = copy.outputs[0];
      if (draft_.slot(to).role != SlotRole::temporary || !draft_.reads_flat(from)) continue;
      draft_.take(index);
      for (DraftStep& step : draft_.steps) {
        for (SlotUse& use : step.inputs) use.slot = use.slot == to.slot ? from.slot : use.slot;
      }
    }
    relink();
  }

  // After fusion. The next state goes straight over the last one, if nothing reads that any more.
  void keep_whole(const CarriedState& state) {
    const std::vector<std::int32_t> readers = uses_of_input(state.input);
    const std::size_t last = state_home(state.start).shift;
    std::size_t next = last;
    if (!readers.empty() && readers.back() >= producer_of_output(state.output)) {
      next = state_home(std::vector<std::byte>(state.start.size())).shift;
      frozen_.carries.push_back({next, last, state.start.size()});
    }
    for (SlotHome& home : frozen_.homes) {
      if (home.kind == SlotHome::Kind::input && home.position == state.input)
        home = {SlotHome::Kind::state, 0, last + home.shift};
      if (home.kind == SlotHome::Kind::output && home.position == state.output) home = {SlotHome::Kind::state, 0, next};
    }
  }

 private:
  bool is_input(const SlotUse& use, std::size_t position) const {
    return use.present() && frozen_.home(use).kind == SlotHome::Kind::input && frozen_.home(use).position == position;
  }

  // The step of each use, in order.
  std::vector<std::int32_t> uses_of_input(std::size_t position) const {
    std::vector<std::int32_t> steps;
    for (std::int32_t index = 0; index < draft_.step_count(); ++index) {
      for (const SlotUse& use : draft_.step(index).inputs) {
        if (is_input(use, position)) steps.push_back(index);
      }
    }
    return steps;
  }

  std::int32_t producer_of_output(std::size_t position) const {
    for (std::size_t slot = 0; slot < frozen_.homes.size(); ++slot) {
      const SlotHome& home = frozen_.homes[slot];
      if (home.kind == SlotHome::Kind::output && home.position == position) return draft_.slots[slot].producer;
    }
    return kNoStep;
  }

  // Makes the Map behind `use`, and those behind it, compute only what `use` shows, densely. False if it cannot.
  bool compute_only(const DraftStep& reader, SlotUse& use) {
    const auto same = [&](const SlotUse& other) { return other.slot == use.slot; };
    if (!draft_.has_sole_reader(use) || std::count_if(reader.inputs.begin(), reader.inputs.end(), same) != 1)
      return false;
    DraftStep& step = draft_.step(draft_.slot(use).producer);
    auto* map = std::get_if<Map>(&step.kernel);
    if (map == nullptr || step.outputs.size() != 1 || map->program.stores[0].fold != Fold::none ||
        use.layout.numel() > map->count() || use.layout.numel() == 0) {
      return false;
    }
    for (const Instruction& instruction : map->program.code) {
      if (instruction.opcode == Opcode::index || instruction.opcode == Opcode::uniform) return false;
    }
    std::vector<SlotUse> inputs = step.inputs;
    for (SlotUse& input : inputs) {
      const std::optional<Layout> direct = view_through(input.layout, use.layout);
      if (!direct) return false;
      input.layout = *direct;
    }
    step.inputs = std::move(inputs);
    step.outputs[0].layout = use.layout = Layout::dense(use.layout.shape);
    draft_.slot(use).bytes = bytes_of_use(use);
    map->outer = use.layout.numel();
    map->reduced = map->inner = 1;
    for (SlotUse& input : step.inputs) compute_only(step, input);
    return true;
  }

  SlotHome state_home(const std::vector<std::byte>& start) {
    const auto unit = static_cast<std::int64_t>(start.size() < kAlignment ? 8 : kAlignment);
    frozen_.state.resize(static_cast<std::size_t>(round_up(static_cast<std::int64_t>(frozen_.state.size()), unit)));
    frozen_.state.insert(frozen_.state.end(), start.begin(), start.end());
    return {SlotHome::Kind::state, 0, frozen_.state.size() - start.size()};
  }

  SlotUse new_slot(const SlotHome& home, const Shape& shape, DType dtype) {
    const SlotUse use{static_cast<std::int32_t>(draft_.slots.size()), dtype, Layout::dense(shape)};
    DraftSlot& slot = draft_.slots.emplace_back();
    slot.role = home.kind == SlotHome::Kind::temporary ? SlotRole::temporary : SlotRole::input;
    slot.bytes = bytes_of_use(use);
    frozen_.homes.push_back(home);
    return use;
  }

  // As a Gather's indices.
  SlotUse new_cursors(const std::vector<std::int32_t>& frames, std::int64_t length, std::int64_t lanes) {
    const auto* bytes = reinterpret_cast<const std::byte*>(frames.data());
    const SlotHome home = state_home({bytes, bytes + frames.size() * sizeof frames[0]});
    frozen_.cursors.push_back({home.shift, frames.size(), static_cast<std::int32_t>(length)});
    const auto count = static_cast<std::int64_t>(frames.size());
    SlotUse use = new_slot(home, {1, count, 1}, DType::i32);
    use.layout = {{1, count, lanes}, {0, 1, 0}};
    return use;
  }

  void insert(std::int32_t index, DraftStep step) {
    draft_.steps.insert(draft_.steps.begin() + index, std::move(step));
    relink();
  }

  // Finds the slots' producers and readers again.
  void relink() {
    for (DraftSlot& slot : draft_.slots) slot.producer = kNoStep, slot.readers.clear();
    for (std::int32_t index = 0; index < draft_.step_count(); ++index) {
      if (!draft_.step(index).removed) draft_.put(index, std::move(draft_.step(index)));
    }
  }

  FrozenDraft& frozen_;
  Draft& draft_;
};

}  // namespace

void optimize_with_state(FrozenDraft& frozen, const std::vector<CarriedState>& states) {
  const Backend& host = device_state(Device::cpu()).backend;
  const auto optimize_draft = [&] {
    optimize(frozen.draft, host);
    frozen.homes.resize(frozen.draft.slots.size());
  };
  if (states.empty()) return optimize_draft();
  StateKeeper keeper(frozen);
  keeper.narrow_to_taps();
  std::vector<const CarriedState*> whole;
  for (const CarriedState& state : states) {
    if (!keeper.keep_in_ring(state)) whole.push_back(&state);
  }
  keeper.skip_plain_copies();
  optimize_draft();
  for (const CarriedState* state : whole) keeper.keep_whole(*state);

  const auto renumber = [&](std::size_t& position, std::size_t CarriedState::*port) {
    position -= static_cast<std::size_t>(std::count_if(
        states.begin(), states.end(), [&](const CarriedState& state) { return state.*port <= position; }));
  };
  const auto is_state = [&](std::size_t position, std::size_t CarriedState::*port) {
    return std::any_of(states.begin(), states.end(),
                       [&](const CarriedState& state) { return state.*port == position; });
  };
  for (SlotHome& home : frozen.homes) {
    if (home.kind != SlotHome::Kind::input && home.kind != SlotHome::Kind::output) continue;
    const auto port = home.kind == SlotHome::Kind::input ? &CarriedState::input : &CarriedState::output;
    if (is_state(home.position, port)) {
      home = {};  // a ring has taken its place
    } else {
      renumber(home.position, port);
    }
  }
  for (FrozenDraft::FixedOutput& fixed : frozen.fixed_outputs) renumber(fixed.position, &CarriedState::output);
}

}  // namespace torshq::detail
