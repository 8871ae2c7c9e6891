// Batches of training or evaluation data.
#pragma once
#include <cstddef>
#include <cstdint>
#include <functional>
#include <iterator>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "tensor/tensor.hpp"

namespace torshq {
namespace detail {
struct DataRoles;
struct DatasetAccess;
struct DatasetOrder;
struct DatasetSource;
}  // namespace detail

struct Batch {
  Tensors inputs;
  Tensor target;  // undefined for data without labels

  std::int64_t samples() const;  // the first extent of the first input
  Batch to(Device device) const;
};

// Which axis of each tensor holds the samples. It is empty for one that has none, such as a scalar.
struct SampleAxes {
  std::vector<std::optional<int>> inputs = {};
  std::optional<int> target = 0;
};

// A model's input or output: its position, or for a loaded model its name.
struct PortId {
  template <class Integer, std::enable_if_t<std::is_integral_v<Integer>, int> = 0>
  PortId(Integer at) : position(static_cast<std::size_t>(at)) {}
  PortId(std::string called) : name(std::move(called)) {}
  PortId(const char* called) : name(called) {}

  std::optional<std::size_t> position;
  std::string name;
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
  // Samples lie along `axes`. A tensor without such an axis goes whole into every batch.
  Dataset(const Tensors& inputs, const Tensor& targets, std::int64_t batch_size, const SampleAxes& axes);
  // Streamed: `load` is called for each batch whenever it is wanted, and nothing is kept.
  Dataset(std::size_t batches, std::function<Batch(std::size_t)> load);
  // Streamed: `load` makes one batch of the samples with these numbers.
  static Dataset from_samples(std::int64_t samples, std::int64_t batch_size,
                              std::function<Batch(const std::vector<std::int64_t>& samples)> load);
  // The batches of each part in turn, whatever their shapes. Carried state starts afresh with each part.
  static Dataset concatenated(const std::vector<Dataset>& parts);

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
  // `report` is called before each batch is loaded.
  Dataset with_progress(std::function<void(std::size_t batch, std::size_t batches)> report) const;

  // For whole batches whose samples do not lie along the first axis. A loaded model's axis names tell that too.
  Dataset with_sample_axes(const SampleAxes& axes) const;
  // This input is 1 at real positions and 0 at padding, which ranges and scores leave out. Untold, it is a loaded
  // model's input of zeros and ones with a usual name, such as attention_mask.
  Dataset with_mask(const PortId& input) const;
  // The same for one that is 1 at padding, as the attention layers' are. An input named key_padding_mask always is.
  Dataset with_padding_mask(const PortId& input) const;
  Dataset without_mask() const;
  // Makes the batches consecutive calls: `output` of each is `input` of the next. The data's own value counts only
  // where a stream starts; left undefined, it is zeros for a loaded model. Such data cannot be shuffled or rebatched,
  // and a part that is split off starts afresh.
  Dataset with_state(const PortId& output, const PortId& input) const;
  bool carries_state() const;
  bool starts_afresh(std::size_t batch) const;  // every batch does, unless state is carried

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
  friend struct detail::DatasetAccess;
  Dataset(detail::DatasetSource&& source, std::int64_t items, std::int64_t items_per_batch);
  std::vector<std::int64_t> item_numbers(std::int64_t first, std::int64_t count) const;
  Batch load(std::int64_t first, std::int64_t count) const;
  Dataset range(std::int64_t first, std::int64_t count) const;
  std::int64_t items_in(std::size_t batches) const;
  void require_samples(const char* method) const;
  void require_no_state(const char* method) const;
  Dataset with_source(detail::DatasetSource&& source) const;

  // An item is a sample, or a whole batch where samples are not known.
  std::shared_ptr<const detail::DatasetSource> source_;
  std::shared_ptr<const detail::DatasetOrder> order_;  // null: the source's own
  std::int64_t first_ = 0, items_ = 0, items_per_batch_ = 1;
};

}  // namespace torshq
