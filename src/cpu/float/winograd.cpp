#include "cpu/float/winograd.hpp"

namespace torshq::detail::f32 {
namespace {

constexpr Index kPlanes = 16;
constexpr Index kPlaneBlock = 64;  // inputs, and outputs, in one product of planes

// 16 matrices, one for each position of a 4x4 tile.
struct Planes {
  static Index floats(Index rows, Index columns) { return kPlanes * plane_floats(rows, columns); }

  Planes(float* memory, Index rows, Index columns)
      : data(memory), stride(row_floats(columns)), plane_stride(plane_floats(rows, columns)) {}
  Planes(Index rows, Index columns, Scratch& scratch)
      : Planes(scratch.take<float>(floats(rows, columns)), rows, columns) {}

  Rows operator[](Index plane) const { return {data + plane * plane_stride, stride}; }
  Patches from_row(Index row) const { return {data + row * stride, stride, 4 * plane_stride, plane_stride}; }

  float* data;
  Index stride, plane_stride;

 private:
  // Rows and planes are an odd number of cache lines apart wherever they would otherwise share cache sets.
  static Index row_floats(Index columns) {
    return round_up(columns, kLineFloats) + (columns % 256 == 0 ? kLineFloats : 0);
  }
  static Index plane_floats(Index rows, Index columns) { return (rows * row_floats(columns)) | kLineFloats; }
};

// Transforms the patch under each position of a box into a row of planes.
Planes spread_box(const Routines& isa, Transform spread, const Correlation& tiles, const Box& box, IndexRange channels,
                  Scratch& scratch) {
  const Planes planes(box.positions(), channels.count, scratch);
  const Scratch::Frame frame(scratch);
  const Band band = copy_band(isa, tiles, box, channels, scratch);
  for (Index image = 0, tile = 0; image < box.images.count; ++image) {
    for (Index row = 0; row < box.rows.count; ++row, tile += box.columns.count) {
      float* const corner = const_cast<float*>(band.data) + image * band.image + 2 * row * band.row;
      spread({corner, 2 * band.pixel, band.row, band.pixel}, planes.from_row(tile), box.columns.count, channels.count);
    }
  }
  return planes;
}

class WinogradPlan {
 public:
  WinogradPlan(const Routines& isa, const Correlation& correlation, const Output& output, Scratch& scratch)
      : isa_(isa),
        correlation_(correlation),
        tiles_(winograd_tiles(correlation)),
        output_(output),
        inputs_(Split::by_size(correlation.inputs, kPlaneBlock)),
        outputs_(Split::by_size(correlation.outputs, kPlaneBlock, kLineFloats)),
        weight_steps_(weight_offsets(correlation, true, scratch)),
        channel_steps_(progression(kPlaneBlock, 1, scratch)) {}

  void run(const Team& team) {
    constexpr Index kBoxTiles = 54, kMostSharedFloats = 1 << 21;
    const Index threads = useful_threads(team, correlation_.multiply_adds());
    const Index all_tiles = tiles_.positions();
    // Threads that take outputs spread their own weights, which needs larger boxes to pay.
    const bool by_outputs = (all_tiles <= 2 * kBoxTiles || block_count() * block_floats() > kMostSharedFloats) &&
                            correlation_.groups * outputs_.parts() >= threads;
    const Boxes boxes(tiles_, by_outputs ? 3 * kBoxTiles : std::min(kBoxTiles, divide_up(all_tiles, threads)));
    if (!by_outputs || correlation_.kept != nullptr) spread_all_weights(team);
    const Split shares(outputs_.parts(), by_outputs || boxes.count() * correlation_.groups < threads ? threads : 1);
    const Index per_box = correlation_.groups * shares.parts();
    run_tasks(team, threads, boxes.count() * per_box, [&](Index task, Scratch& scratch) {
      // A thread's next task is most often the following one.
      const Index box = task / per_box;
      const Box next = box + 1 < boxes.count() && per_box == 1 ? boxes[box + 1] : Box{};
      compute(boxes[box], next, task % per_box / shares.parts(), shares[task % shares.parts()], scratch);
    });
  }

 private:
  Index block_count() const { return correlation_.groups * outputs_.parts() * inputs_.parts(); }
  Index block_floats() const { return Planes::floats(inputs_.largest(), outputs_.largest()); }
  Planes block_at(float* memory) const { return {memory, inputs_.largest(), outputs_.largest()}; }
  Planes shared_block(Index group, Index output_part, Index input_part) const {
    const Index block = (group * outputs_.parts() + output_part) * inputs_.parts() + input_part;
    return block_at(shared_weights_ + block * block_floats());
  }

  void spread_all_weights(const Team& team) {
    const Index blocks = block_count();
    const auto spread = [&](float* empty) {
      shared_weights_ = empty;
      run_tasks(team, team.size(), blocks, [&](Index block, Scratch& scratch) {
        const Index input_part = block % inputs_.parts(), line = block / inputs_.parts();
        const Index output_part = line % outputs_.parts(), group = line / outputs_.parts();
        spread_weights(group, outputs_[output_part], inputs_[input_part], shared_block(group, output_part, input_part),
                       scratch);
      });
    };
    shared_weights_ = correlation_.form_of_weight(isa_, kWinogradPlanes, correlation_.y.spacing,
                                                  blocks * block_floats(), team.scratch(), spread);
  }

  void spread_weights(Index group, IndexRange outputs, IndexRange inputs, const Planes& planes,
                      Scratch& scratch) const {
    const Scratch::Frame frame(scratch);
    float* const taps = scratch.take<float>(kLineFloats * 9 * planes.stride);
    // Taps that run backwards over the source are read backwards.
    const Index direction = correlation_.y.spacing;
    const Patches from{taps + (direction < 0 ? 8 * planes.stride : 0), 9 * planes.stride, 3 * direction * planes.stride,
                       direction * planes.stride};
    for (Index input = 0; input < inputs.count; input += kLineFloats) {
      const Index count = std::min(kLineFloats, inputs.count - input);
      pack_filters(isa_, weight_of(group).from(9 * (inputs.first + input), outputs.first),
                   as_panels(isa_, taps, planes.stride), 9 * count, outputs.count);
      isa_.spread_weight(from, planes.from_row(input), count, outputs.count);
    }
  }

  // While one block is multiplied: the next block's weights, and, in the last block, the output and the next source.
  Lookahead* look_past(const Box& box, const Box& next, Index group, IndexRange output_parts, Index input_part,
                       Lookahead& ahead) const {
    const IndexRange outputs = outputs_[output_parts.first];
    const bool last_input = input_part + 1 == inputs_.parts(), last = last_input && output_parts.count == 1;
    ahead.clear();
    if (!last) add_weights(group, output_parts.first + (last_input ? 1 : 0), last_input ? 0 : input_part + 1, ahead);
    if (last) add_band_to_lookahead(tiles_, next, {0, correlation_.inputs}, ahead);
    for (Index image = box.images.first; image < box.images.end() && last_input; ++image) {
      for (Index row = 2 * box.rows.first; row < std::min(2 * box.rows.end(), correlation_.y.positions); ++row) {
        output_.add_to_lookahead(target_row(correlation_, image, row, pixel_columns(box), channels_of(group, outputs)),
                                 ahead);
      }
    }
    ahead.spread_over(kPlanes * tile_count(isa_, box.positions(), outputs.count), inputs_[input_part].count);
    return ahead.if_any();
  }

  void add_weights(Index group, Index output_part, Index input_part, Lookahead& ahead) const {
    if (shared_weights_ != nullptr) return ahead.add(shared_block(group, output_part, input_part).data, block_floats());
    const IndexRange outputs = outputs_[output_part], inputs = inputs_[input_part];
    add_to_lookahead(weight_of(group).from(9 * inputs.first, outputs.first), 9 * inputs.count, outputs.count, ahead);
  }

  Filters weight_of(Index group) const { return correlation_.filters_of(group, weight_steps_); }
  IndexRange channels_of(Index group, IndexRange outputs) const {
    return {group * correlation_.outputs + outputs.first, outputs.count};
  }
  IndexRange pixel_columns(const Box& box) const {
    return {2 * box.columns.first, std::min(2 * box.columns.count, correlation_.x.positions - 2 * box.columns.first)};
  }

  void compute(const Box& box, const Box& next, Index group, IndexRange output_parts, Scratch& scratch) const {
    const IndexRange channels{group * correlation_.inputs, correlation_.inputs};
    const Planes data = spread_box(isa_, isa_.spread_input, tiles_, box, channels, scratch);
    const Planes sums(box.positions(), outputs_.largest(), scratch);
    float* const own_weights = shared_weights_ == nullptr ? scratch.take<float>(block_floats()) : nullptr;
    Lookahead ahead(scratch);
    Block block;
    block.a = {nullptr, progression(box.positions(), data.stride, scratch), channel_steps_};
    block.rows = box.positions();
    for (Index output_part = output_parts.first; output_part < output_parts.end(); ++output_part) {
      const IndexRange outputs = outputs_[output_part];
      block.columns = round_up(outputs.count, isa_.width);
      for (Index input_part = 0; input_part < inputs_.parts(); ++input_part) {
        const IndexRange inputs = inputs_[input_part];
        const Planes weights =
            own_weights != nullptr ? block_at(own_weights) : shared_block(group, output_part, input_part);
        if (own_weights != nullptr) spread_weights(group, outputs, inputs, weights, scratch);
        block.depth = inputs.count;
        block.accumulate = input_part > 0;
        block.ahead = look_past(box, next, group, {output_part, output_parts.end() - output_part}, input_part, ahead);
        for (Index plane = 0; plane < kPlanes; ++plane) {
          block.a.data = data[plane].data + inputs.first;
          block.b = as_panels(isa_, weights[plane].data, weights.stride);
          block.c = sums[plane];
          isa_.multiply(block);
        }
      }
      finish(box, sums, channels_of(group, outputs), scratch);
    }
  }

  // Folds each row of tiles into two rows of pixels, and hands on those that exist.
  void finish(const Box& box, const Planes& sums, IndexRange channels, Scratch& scratch) const {
    const Scratch::Frame frame(scratch);
    const Index line = 2 * box.columns.count * sums.stride;
    float* const pixels = scratch.take<float>(2 * line);
    const IndexRange columns = pixel_columns(box);
    Index tile = 0;
    for (Index image = box.images.first; image < box.images.end(); ++image) {
      for (Index row = 2 * box.rows.first; row < 2 * box.rows.end(); row += 2, tile += box.columns.count) {
        isa_.fold_output(sums.from_row(tile), {pixels, 2 * sums.stride, line, sums.stride}, box.columns.count,
                         channels.count);
        for (Index half = 0; half < 2 && row + half < correlation_.y.positions; ++half) {
          output_.finish({pixels + half * line, sums.stride},
                         target_row(correlation_, image, row + half, columns, channels));
        }
      }
    }
  }

  const Routines& isa_;
  const Correlation& correlation_;
  Correlation tiles_;
  const Output& output_;
  Split inputs_, outputs_;
  const Index *weight_steps_, *channel_steps_;
  float* shared_weights_ = nullptr;
};

// dy as a source whose 2x2 windows are the tiles.
Correlation gradient_tiles(const Correlation& correlation, const float* dy) {
  Correlation tiles = winograd_tiles(correlation);
  tiles.source = dy;
  tiles.inputs = correlation.outputs;
  tiles.y = {correlation.y.positions, tiles.y.positions, 2, 2};
  tiles.x = {correlation.x.positions, tiles.x.positions, 2, 2};
  return tiles;
}

}  // namespace

bool winograd_pays(const Correlation& correlation) {
  const Axis &y = correlation.y, &x = correlation.x;
  const bool fits = y.taps == 3 && x.taps == 3 && y.stride == 1 && x.stride == 1 && y.spacing == x.spacing &&
                    (y.spacing == 1 || y.spacing == -1);
  if (!fits || correlation.inputs < 16 || correlation.outputs < 16) return false;
  // In multiply-adds for each pair of channels; spreading the weight costs about 5 tiles.
  const Index tiles = winograd_tiles(correlation).positions();
  return 20 * (tiles + 5) < 9 * correlation.positions();
}

Correlation winograd_tiles(const Correlation& correlation) {
  Correlation tiles = correlation;
  for (Axis* axis : {&tiles.y, &tiles.x}) *axis = {axis->extent, divide_up(axis->positions, 2), 2, 4, axis->lowest()};
  return tiles;
}

void correlate_winograd(const Routines& isa, const Correlation& correlation, const Output& output, const Team& team) {
  WinogradPlan(isa, correlation, output, team.scratch()).run(team);
}

void winograd_weight_gradient(const Routines& isa, const Correlation& correlation, const float* dy, const Boxes& boxes,
                              IndexRange slice, IndexRange inputs, IndexRange outputs, Rows sums, Scratch& scratch) {
  const Correlation x_tiles = winograd_tiles(correlation), dy_tiles = gradient_tiles(correlation, dy);
  const Planes totals(inputs.count, outputs.count, scratch);
  Lookahead ahead(scratch);
  Block block;
  block.a.rows = progression(inputs.count, 1, scratch);
  block.rows = inputs.count;
  block.columns = round_up(outputs.count, isa.width);
  for (Index index = slice.first; index < slice.end(); ++index) {
    const Scratch::Frame frame(scratch);
    const Box box = boxes[index];
    const Planes data = spread_box(isa, isa.spread_input, x_tiles, box, inputs, scratch);
    const Planes gradient = spread_box(isa, isa.spread_gradient, dy_tiles, box, outputs, scratch);
    block.a.steps = progression(box.positions(), data.stride, scratch);
    block.depth = box.positions();
    block.accumulate = index > slice.first;
    ahead.clear();
    if (index + 1 < slice.end()) {
      add_band_to_lookahead(x_tiles, boxes[index + 1], inputs, ahead);
      add_band_to_lookahead(dy_tiles, boxes[index + 1], outputs, ahead);
      ahead.spread_over(kPlanes * tile_count(isa, block.rows, block.columns), block.depth);
    }
    block.ahead = ahead.if_any();
    for (Index plane = 0; plane < kPlanes; ++plane) {
      block.a.data = data[plane].data;
      block.b = as_panels(isa, gradient[plane].data, gradient.stride);
      block.c = totals[plane];
      isa.multiply(block);
    }
  }
  const Index tap = inputs.count * sums.stride;
  isa.fold_weight(totals.from_row(0), {sums.data, sums.stride, 3 * tap, tap}, inputs.count, outputs.count);
}

}  // namespace torshq::detail::f32
