// Batches of training or evaluation data.
#pragma once
#include <cstddef>
#include <cstdint>
#include <functional>
#include <iterator>
#include <memory>
#include <utility>
#include <vector>

#include "tensor/tensor.hpp"

namespace torshq {
namespace detail {
struct DatasetOrder;
struct DatasetSource;
}  // namespace detail

struct Batch {
  Tensors inputs;
  Tensor target;  // undefined for data without labels

  std::int64_t samples() const;  // the first extent of the first input
  Batch to(Device device) const;
};

// A cheap handle that never changes: each method gives a new dataset on the same data.
//
// A dataset made of tensors, or by from_samples(), knows its samples, and shuffles and splits those. One made of whole
// batches shuffles and splits batches.
class Dataset {
 public:
  Dataset(std::vector<Batch> batches);
  // Samples lie along the first axis, and batches are views. The last may be shorter. `targets` may be undefined.
  Dataset(const Tensors& inputs, const Tensor& targets, std::int64_t batch_size);
  Dataset(const Tensor& inputs, const Tensor& targets, std::int64_t batch_size);
  // Streamed: `load` is called for each batch whenever it is wanted, and nothing is kept.
  Dataset(std::size_t batches, std::function<Batch(std::size_t)> load);
  // Streamed: `load` makes one batch of the samples with these numbers.
  static Dataset from_samples(std::int64_t samples, std::int64_t batch_size,
                              std::function<Batch(const std::vector<std::int64_t>& samples)> load);

  std::size_t size() const;  // in batches
  bool empty() const { return size() == 0; }
  Batch operator[](std::size_t index) const;

  // The same seed gives the same order on every platform. It draws nothing from manual_seed()'s stream.
  Dataset shuffled(std::uint64_t seed) const;
  // The first batches, or all but those. There may be fewer than asked for.
  Dataset take(std::size_t batches) const;
  Dataset skip(std::size_t batches) const;
  // The first `fraction` of the data, and the rest. Shuffle first for a random split.
  std::pair<Dataset, Dataset> split(double fraction) const;
  // These two need a dataset that knows its samples.
  Dataset rebatched(std::int64_t batch_size) const;
  Dataset without_short_batch() const;
  // `transform` is called on each batch as it is loaded.
  Dataset map(std::function<Batch(const Batch&)> transform) const;
  // Data in memory is moved now, once. Streamed batches are moved as they are loaded.
  Dataset to(Device device) const;

  class Iterator {
   public:
    using iterator_category = std::input_iterator_tag;
    using value_type = Batch;
    using difference_type = std::ptrdiff_t;
    using pointer = void;
    using reference = Batch;

    Batch operator*() const { return (*data_)[index_]; }
    Iterator& operator++() {
      ++index_;
      return *this;
    }
    Iterator operator++(int) { return {*data_, index_++}; }
    bool operator==(const Iterator& other) const { return index_ == other.index_; }
    bool operator!=(const Iterator& other) const { return index_ != other.index_; }

   private:
    friend class Dataset;
    Iterator(const Dataset& data, std::size_t index) : data_(&data), index_(index) {}

    const Dataset* data_;
    std::size_t index_;
  };
  Iterator begin() const { return {*this, 0}; }
  Iterator end() const { return {*this, size()}; }

 private:
  Dataset(detail::DatasetSource&& source, std::int64_t items, std::int64_t items_per_batch);
  std::vector<std::int64_t> item_numbers(std::int64_t first, std::int64_t count) const;
  Batch load(std::int64_t first, std::int64_t count) const;
  Dataset range(std::int64_t first, std::int64_t count) const;
  std::int64_t items_in(std::size_t batches) const;
  void require_samples(const char* method) const;

  // An item is a sample, or a whole batch where samples are not known.
  std::shared_ptr<const detail::DatasetSource> source_;
  std::shared_ptr<const detail::DatasetOrder> order_;  // null: the source's own
  std::int64_t first_ = 0, items_ = 0, items_per_batch_ = 1;
};

}  // namespace torshq
