#include "cpu/float/product.hpp"

#include <optional>

namespace torshq::detail::f32 {
namespace {

constexpr Index kStripRows = 48;  // whole tiles, and whole vectors when a strip is packed

// Copies strips of a left operand whose rows are adjacent, so that a tile walks one dense buffer.
class StripPacker {
 public:
  StripPacker(const Routines& isa, Index depth, Scratch& scratch)
      : isa_(isa),
        strip_{as_panels(isa, scratch.take<float>(depth * kStripRows), kStripRows)},
        rows_(progression(kStripRows, 1, scratch)),
        steps_(progression(depth, kStripRows, scratch)) {}

  Left pack(const Left& a, Index rows, Index depth) const {
    isa_.pack({a.data + a.rows[0], a.steps, 1}, strip_, depth, rows);
    return {strip_.data, rows_, steps_};
  }

 private:
  const Routines& isa_;
  Panels strip_;
  const Index *rows_, *steps_;
};

bool are_adjacent_fours(const Index* steps, Index count) {
  for (; count >= 4; count -= 4, steps += 4) {
    if (steps[1] != steps[0] + 1 || steps[2] != steps[0] + 2 || steps[3] != steps[0] + 3) return false;
  }
  return true;
}

struct Sweep {
  const Routines& isa;
  const Product& product;
  Rows sums;
  const Output* output;
  const Region& region;

  // All rows and all of the depth, against one block of columns.
  void run(IndexRange columns, IndexRange next_columns, bool pack, Scratch& scratch) const {
    const Scratch::Frame frame(scratch);
    const Split depths = Split::by_size(product.depth, product.depth_block, std::min(product.depth_block, kLineFloats));
    const Panels buffer = pack ? take_panels(isa, depths.largest(), columns.count, scratch) : Panels{};
    std::optional<StripPacker> packer;
    if (product.pack_left) packer.emplace(isa, depths.largest(), scratch);
    std::optional<Lookahead> own;

    for (Index part = 0; part < depths.parts(); ++part) {
      const IndexRange depth = depths[part];
      const bool last = part + 1 == depths.parts();
      if (product.halves != nullptr) {
        pack_filters(isa, product.halves->from(depth.first, columns.first), buffer, depth.count, columns.count);
      } else if (pack) {
        isa.pack(product.b.from(depth.first, columns.first), buffer, depth.count, columns.count);
      }
      Block block;
      block.b = pack ? buffer : panels_from(isa, product.panels, depth.first, columns.first);
      block.depth = depth.count;
      block.columns = columns.count;
      block.accumulate = product.accumulate || part > 0;
      block.lanewise = product.lanewise;
      block.exact = product.exact;
      block.in_fours = isa.takes_fours && !packer && block.b.step == isa.panel &&
                       are_adjacent_fours(product.a.steps + depth.first, depth.count);
      block.ahead = product.ahead;
      if ((pack || product.reading == Product::Reading::streamed) && product.ahead == nullptr &&
          (!last || next_columns.count > 0)) {
        if (!own) own.emplace(scratch);
        block.ahead = look_at(depths[last ? 0 : part + 1], last ? next_columns : columns, block, *own);
      }
      run_strips(block, depth.first, columns, packer ? &*packer : nullptr, last);
    }
  }

  Lookahead* look_at(IndexRange depth, IndexRange columns, const Block& during, Lookahead& ahead) const {
    ahead.clear();
    if (product.reading == Product::Reading::streamed) {
      for (Index column = columns.first; column < columns.end(); column += isa.panel)
        ahead.add(panels_from(isa, product.panels, depth.first, column).data, depth.count * product.panels.step);
    } else if (product.halves != nullptr) {
      add_to_lookahead(product.halves->from(depth.first, columns.first), depth.count, columns.count, ahead);
    } else {
      add_to_lookahead(product.b.from(depth.first, columns.first), depth.count, columns.count, ahead);
    }
    ahead.spread_over(tile_count(isa, product.rows, during.columns), during.depth);
    return ahead.if_any();
  }

  void run_strips(Block& block, Index k, IndexRange columns, const StripPacker* packer, bool finish) const {
    for (Index row = 0; row < product.rows; row += kStripRows) {
      block.rows = std::min(kStripRows, product.rows - row);
      block.a = product.a.from(row, k);
      if (product.lanewise) block.a.data += columns.first;
      if (packer != nullptr) block.a = packer->pack(block.a, block.rows, block.depth);
      block.c = sums.from(row, columns.first);
      const bool finishes = output != nullptr && finish;
      const Region part = region.part({row, block.rows}, columns);
      if (finishes && columns.count % isa.width == 0) block.stages = output->tile_stages(block.c, part);
      isa.multiply(block);
      if (finishes && block.stages.bias == nullptr) output->finish(block.c, part);
    }
  }
};

}  // namespace

void multiply(const Routines& isa, const Product& product, Rows sums, Scratch& scratch, const Output* output,
              const Region& region) {
  const Sweep sweep{isa, product, sums, output, region};
  Index columns = product.columns;
  if (product.reading == Product::Reading::in_place && columns % isa.width != 0) {
    columns -= columns % isa.panel;
    sweep.run({columns, product.columns - columns}, {}, true, scratch);
    if (columns == 0) return;
  }
  // Wider blocks would save little, and would push a strip of sums out of cache before its epilogue.
  const Index widest = product.rows > kStripRows ? 1024 : 4096;
  const Index depth = std::clamp<Index>(product.depth, 1, product.depth_block);
  const Index block = round_up(std::min(isa.block_floats / depth, widest), isa.panel);
  const Split blocks = Split::by_size(columns, block, isa.panel);
  for (Index part = 0; part < blocks.parts(); ++part) {
    sweep.run(blocks[part], part + 1 < blocks.parts() ? blocks[part + 1] : IndexRange{},
              product.reading == Product::Reading::pack, scratch);
  }
}

Panels panels_at(const Routines& isa, Index depth, Index columns, float* memory) {
  const Index step = std::min(isa.panel, round_up(columns, isa.width));
  return {memory, step, depth * step + kLineFloats};  // the spare line keeps panels in different cache sets
}

Index panels_floats(const Routines& isa, Index depth, Index columns) {
  return divide_up(columns, isa.panel) * panels_at(isa, depth, columns, nullptr).panel_stride;
}

float* weight_form(KeptForms* kept, Span<Index> key, Index floats, Scratch& scratch, FunctionRef<void(float*)> fill) {
  const auto fill_floats = [&](void* memory) { fill(static_cast<float*>(memory)); };
  if (kept != nullptr)
    return static_cast<float*>(kept->find(key, static_cast<std::size_t>(floats) * sizeof(float), fill_floats));
  float* const memory = scratch.take<float>(floats);
  fill(memory);
  return memory;
}

Panels panels_from(const Routines& isa, const Panels& panels, Index k, Index column) {
  return {panels.data + k * panels.step + column / isa.panel * panels.panel_stride, panels.step, panels.panel_stride};
}

Panels as_panels(const Routines& isa, const float* data, Index stride) {
  return {const_cast<float*>(data), stride, isa.panel};
}

void add_to_lookahead(const Right& operand, Index depth, Index columns, Lookahead& ahead) {
  if (depth == 0) return;
  const Index extent = operand.steps[depth - 1] - operand.steps[0] + 1;
  if (extent > 0 && extent <= std::min(operand.column_stride, 2 * depth)) {
    ahead.add_rows(operand.data + operand.steps[0], operand.column_stride, columns, extent);
  } else if (operand.column_stride <= 2 * kLineFloats) {
    for (Index k = 0; k < depth; ++k)
      ahead.add(operand.data + operand.steps[k], (columns - 1) * operand.column_stride + 1);
  }
}

const Index* progression(Index count, Index stride, Scratch& scratch) {
  Index* table = scratch.take<Index>(count);
  for (Index index = 0; index < count; ++index) table[index] = index * stride;
  return table;
}

}  // namespace torshq::detail::f32
