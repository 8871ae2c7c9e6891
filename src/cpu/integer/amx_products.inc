// A block's product in AMX's tiles: 16 rows at a time against all of its panels. Units in a row are a tile of signed
// bytes as they lie. `Tiles` is AmxTiles, or the tests' model of it.

template <class Tiles>
class AmxProduct {
 public:
  static constexpr int kRows = 16;

  // With fewer rows, or with sums that end sooner, tiles are mostly idle.
  static bool suits(const BlockProduct& block) {
    return block.rows.count >= kRows && !block.runs.empty() && block.runs[0].steps >= kMostQuads / 2;
  }

  // The tiles are held for no longer than this, so that no other code on the thread ever finds them in use.
  static void multiply(const BlockProduct& block) {
    AmxProduct product(block);
    Tiles::configure(product.shapes());
    for (std::int64_t row = 0; row < block.rows.count; row += kRows) product.multiply_rows(row);
    Tiles::release();
  }

 private:
  // Tiles 0 to 3 hold the panels' sums. The others take turns, so that one is loaded while the other is read.
  static constexpr int kInputTile = 4, kWeightTile = 6;
  static constexpr int kMostQuads = kUnitBytes / 4, kStagedTiles = 8;

  // A layer's runs are mostly of one length, which this cuts into equal tiles.
  explicit AmxProduct(const BlockProduct& block)
      : block_(block),
        quads_(static_cast<int>(divide_up(block.runs[0].steps, divide_up(block.runs[0].steps, kMostQuads)))) {}

  TileShapes shapes() const {
    TileShapes shapes;
    for (int tile = 0; tile < kWeightTile + 2; ++tile) {
      shapes.rows[tile] = static_cast<std::uint8_t>(tile >= kWeightTile ? quads_ : kRows);
      shapes.row_bytes[tile] =
          static_cast<std::uint16_t>(tile >= kInputTile && tile < kWeightTile ? 4 * quads_ : kUnitBytes);
    }
    return shapes;
  }

  // The last rows are made up to a tile with some that are done already.
  void multiply_rows(std::int64_t row) {
    const std::int64_t first = std::min(row, block_.rows.count - kRows);
    origins_ = block_.rows.origins + first;
    spacing_ = origins_[1] - origins_[0];
    for (int index = 2; index < kRows; ++index) {
      if (origins_[index] - origins_[index - 1] != spacing_) spacing_ = 0;
    }
    const std::uint8_t* weights = block_.weights;
    std::int64_t span = 0;
    clear_sums();
    for (const DepthRun& run : block_.runs) {
      add_run(run, weights);
      weights += std::int64_t{run.steps} * kUnitBytes;
      if (!run.closes) continue;
      store_sums();
      clear_sums();
      end_span(span++, first, row);
    }
  }

  void add_run(const DepthRun& run, const std::uint8_t* weights) {
    std::int64_t done = 0;
    for (; spacing_ != 0 && done + quads_ <= run.steps; done += quads_) {
      add_products(origins_[0] + run.offset + 4 * done, spacing_, weights + done * kUnitBytes, block_.weights_stride);
    }
    while (done < run.steps) {
      // A load waits for the stores that it follows, so several tiles are staged for each wait.
      const std::int64_t end = std::min<std::int64_t>(run.steps, done + kStagedTiles * quads_);
      for (std::int64_t step = done, tile = 0; step < end; step += quads_, ++tile) {
        stage_inputs(run.offset + 4 * step, static_cast<int>(std::min<std::int64_t>(quads_, end - step)),
                     inputs_[tile]);
      }
      for (std::int64_t tile = 0; done < end; done += quads_, ++tile) {
        if (done + quads_ <= end) {
          add_products(inputs_[tile], kUnitBytes, weights + done * kUnitBytes, block_.weights_stride);
        } else {
          stage_weights(weights + done * kUnitBytes, end - done);
          add_products(inputs_[tile], kUnitBytes, weights_[0], sizeof weights_[0]);
        }
      }
    }
  }

  // For rows that are not evenly spaced, as at the end of an image's line, and for the short end of a run.
  TORSHQ_INLINE void stage_inputs(std::int64_t offset, int quads, std::int32_t* tile) const {
    for (int row = 0; row < kRows; ++row, tile += kMostQuads) {
      const std::uint8_t* const from = origins_[row] + offset;
      for (int quad = 0; quad < kMostQuads; quad += kLanes) {
        store(tile + quad, quad < quads ? load_first_quads(from + 4 * quad, lanes_for(quads - quad)) : splat(0));
      }
    }
  }

  // A whole tile might reach past the last panel.
  void stage_weights(const std::uint8_t* weights, std::int64_t quads) {
    for (int panel = 0; panel < block_.panels.count; ++panel, weights += block_.weights_stride) {
      std::fill(std::copy_n(weights, quads * kUnitBytes, weights_[panel]), std::end(weights_[panel]), std::uint8_t{0});
    }
  }

  TORSHQ_INLINE void add_products(const void* inputs, std::int64_t spacing, const std::uint8_t* weights,
                                  std::int64_t stride) {
    odd_turn_ = !odd_turn_;
    if (odd_turn_) {
      Tiles::template load<kInputTile + 1>(inputs, spacing);
      add_panels<kInputTile + 1>(weights, stride);
    } else {
      Tiles::template load<kInputTile>(inputs, spacing);
      add_panels<kInputTile>(weights, stride);
    }
  }

  template <int kInputs, int kPanel = 0>
  TORSHQ_INLINE void add_panels(const std::uint8_t* weights, std::int64_t stride) const {
    Tiles::template load<kWeightTile + kPanel % 2>(weights + kPanel * stride, kUnitBytes);
    Tiles::template multiply_add<kPanel, kInputs, kWeightTile + kPanel % 2>();
    if constexpr (kPanel + 1 < kBlockPanels) {
      if (kPanel + 1 < block_.panels.count) add_panels<kInputs, kPanel + 1>(weights, stride);
    }
  }

  template <int kPanel = 0>
  static TORSHQ_INLINE void clear_sums() {
    Tiles::template zero<kPanel>();
    if constexpr (kPanel + 1 < kBlockPanels) clear_sums<kPanel + 1>();
  }

  template <int kPanel = 0>
  TORSHQ_INLINE void store_sums() {
    Tiles::template store<kPanel>(sums_[0] + kPanel * kPanelRows, sizeof sums_[0]);
    if constexpr (kPanel + 1 < kBlockPanels) {
      if (kPanel + 1 < block_.panels.count) store_sums<kPanel + 1>();
    }
  }

  void end_span(std::int64_t span, std::int64_t first, std::int64_t first_new) const {
    for (int column = 0; column < block_.panels.count * kPanelRows; column += kLanes) {
      const SpanEnd end(block_, span, column);
      for (std::int64_t row = first_new; row < first + kRows; ++row) end.take(row, load(sums_[row - first] + column));
    }
  }

  const BlockProduct& block_;
  int quads_;  // of each tile
  const std::uint8_t* const* origins_ = nullptr;
  std::int64_t spacing_ = 0;  // of those rows, or 0 if it varies
  bool odd_turn_ = false;
  alignas(kUnitBytes) std::int32_t inputs_[kStagedTiles][kRows * kMostQuads], sums_[kRows][kBlockColumns];
  alignas(kUnitBytes) std::uint8_t weights_[kBlockPanels][kMostQuads * kUnitBytes];
};

template <class Tiles, void (*kOtherwise)(const BlockProduct&)>
void multiply_amx_block(const BlockProduct& block) {
  AmxProduct<Tiles>::suits(block) ? AmxProduct<Tiles>::multiply(block) : kOtherwise(block);
}
