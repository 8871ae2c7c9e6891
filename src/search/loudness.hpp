// The parts of an output that would swamp its energy: masked entries, loud channels, loud samples, and offsets.
#pragma once
#include <map>
#include <optional>

#include "tensor/tensor.hpp"

namespace torshq::detail {

// Boolean: the counted entries that hold neither an infinity nor a fill such as -1e9 or -1e4.
Tensor unmasked_entries(const Tensor& values, const Tensor& counted);

// Takes each channel's offset away, and turns the loud channels down to the typical one.
struct Levelling {
  // Whether a batch has the channels that this was made for.
  bool fits(const Shape& shape) const {
    return shape.rank() == centre.rank() && (centre.numel() == 1 || shape[axis] == centre.size(axis));
  }

  int axis;
  Tensor centre, gain;  // the gain is for squares
};
// For values with the samples first. Empty where nothing swamps the rest.
std::optional<Levelling> levelling_for(const Tensor& values, const Tensor& counted);

// How loud the samples of a tensor are, over any amount of data. A sample's power is the mean square of its entries.
class SamplePowers {
 public:
  static int octave_of(double power);

  void add(double power);
  double mean() const { return total_ / count_; }
  double mean_in(int octave) const;  // 0 if no sample is there
  // The mean power over that of the quietest eighth. Silence, which lies far below the median, is left out.
  double spread() const;

 private:
  struct Octave {
    double count = 0, total = 0;
  };
  std::map<int, Octave> octaves_;
  double count_ = 0, total_ = 0;
};

}  // namespace torshq::detail
