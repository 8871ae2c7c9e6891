// Cuts a table into the windows that a Temporal Fusion Transformer takes.
#pragma once
#include <cmath>
#include <cstdint>
#include <vector>

#include "../torshq.hpp"
#include "csv.hpp"

// A window is known by `now`, the first row that it forecasts. Its values are relative to its last known row, so a
// series may drift to levels that training never saw.
class Windows {
 public:
  struct Sizes {
    std::int64_t past, horizon, season;
  };

  // Scales are taken from the first `training_rows` alone.
  Windows(const csv::Table& table, std::size_t target, const Sizes& sizes, std::int64_t training_rows)
      : table_(table), target_(target), sizes_(sizes) {
    for (std::size_t column = 0; column < table.columns.size(); ++column) {
      double squares = 0;
      for (std::int64_t row = sizes.horizon; row < training_rows; ++row) {
        squares += std::pow(value(column, row) - value(column, row - sizes.horizon), 2);
      }
      scales_.push_back(squares > 0 ? std::sqrt(squares / static_cast<double>(training_rows - sizes.horizon)) : 1);
    }
    if (table.times.size() > 1) first_phase_ = table.times[0] / (table.times[1] - table.times[0]);
  }

  // Static: the mean and spread of the target's past. Past: every column, and the phase of the season. Future: that
  // phase, and the distance ahead.
  torshq::nn::TftConfig config() const { return {2, static_cast<std::int64_t>(scales_.size()) + 2, 3}; }

  double target(std::int64_t row) const { return value(target_, row); }
  double target_scale() const { return scales_[target_]; }

  // Every `stride`th window whose horizon lies within the rows [first, last). Its past may begin before them.
  torshq::Dataset between(std::int64_t first, std::int64_t last, std::int64_t stride, std::int64_t batch_size) const {
    first = std::max(first, sizes_.past);
    const std::int64_t count = (last - sizes_.horizon - first) / stride + 1;
    return torshq::Dataset::from_samples(count, batch_size, [this, first, stride](std::vector<std::int64_t> nows) {
      for (std::int64_t& now : nows) now = first + now * stride;
      return torshq::Batch{inputs(nows), targets(nows)};
    });
  }

  torshq::Tensors inputs(const std::vector<std::int64_t>& nows) const {
    std::vector<float> past, future;
    for (const std::int64_t now : nows) {
      for (std::int64_t row = now - sizes_.past; row < now; ++row) {
        for (std::size_t column = 0; column < scales_.size(); ++column) past.push_back(relative(column, row, now));
        append_phase(past, row);
      }
      for (std::int64_t ahead = 0; ahead < sizes_.horizon; ++ahead) {
        append_phase(future, now + ahead);
        future.push_back(static_cast<float>(ahead + 1) / static_cast<float>(sizes_.horizon));
      }
    }
    const auto count = static_cast<std::int64_t>(nows.size());
    const torshq::Tensor known = torshq::tensor(past, {count, sizes_.past, config().past_features});
    const torshq::Tensor history = select(known, 2, static_cast<std::int64_t>(target_));
    return {torshq::stack({mean(history, 1), stddev(history, 1)}, 1), known,
            torshq::tensor(future, {count, sizes_.horizon, 3})};
  }

 private:
  double value(std::size_t column, std::int64_t row) const {
    return table_.columns[column].at(static_cast<std::size_t>(row));
  }

  float relative(std::size_t column, std::int64_t row, std::int64_t now) const {
    return static_cast<float>((value(column, row) - value(column, now - 1)) / scales_[column]);
  }

  void append_phase(std::vector<float>& features, std::int64_t row) const {
    const double turns = static_cast<double>((first_phase_ + row) % sizes_.season) / static_cast<double>(sizes_.season);
    const double angle = 2 * std::acos(-1.0) * turns;
    features.insert(features.end(), {static_cast<float>(std::sin(angle)), static_cast<float>(std::cos(angle))});
  }

  torshq::Tensor targets(const std::vector<std::int64_t>& nows) const {
    std::vector<float> values;
    for (const std::int64_t now : nows) {
      for (std::int64_t row = now; row < now + sizes_.horizon; ++row) values.push_back(relative(target_, row, now));
    }
    return torshq::tensor(values, {static_cast<std::int64_t>(nows.size()), sizes_.horizon});
  }

  const csv::Table& table_;
  std::size_t target_;
  Sizes sizes_;
  std::vector<double> scales_;
  std::int64_t first_phase_ = 0;
};
