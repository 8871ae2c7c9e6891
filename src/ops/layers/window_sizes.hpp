// The sizes of a sliding window, as callers naturally write them: 3, or {3, 5}.
#pragma once

namespace torshq {

struct Size2d {
  constexpr Size2d(int both) : height(both), width(both) {}
  constexpr Size2d(int rows, int columns) : height(rows), width(columns) {}

  int height, width;
};

struct Padding1d {
  constexpr Padding1d(int both) : left(both), right(both) {}
  constexpr Padding1d(int before, int after) : left(before), right(after) {}

  int left, right;
};

struct Padding2d {
  constexpr Padding2d(int all) : Padding2d(all, all) {}
  constexpr Padding2d(int rows, int columns) : Padding2d(rows, columns, rows, columns) {}
  constexpr Padding2d(Size2d both_ends) : Padding2d(both_ends.height, both_ends.width) {}
  // In the order of ONNX's pads.
  constexpr Padding2d(int above, int before, int below, int after)
      : top(above), left(before), bottom(below), right(after) {}

  int top, left, bottom, right;
};

}  // namespace torshq
