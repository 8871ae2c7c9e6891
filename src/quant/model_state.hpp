// All of a QuantizedModel that a load replaces, other than its parameters and buffers.
#pragma once
#include <string>
#include <vector>

#include "quant/qat/layer_quantizer.hpp"
#include "quant/quantized_model.hpp"

namespace torshq::detail {

class LayerOwners;
struct SharedCalibration;

struct LayerSlot {
  LayerSettings settings;
  std::size_t twin = 0;     // the layer whose codes it uses
  bool calibrated = false;  // by calibrate(), so its repairs are in place
  LayerState state = {};    // once converted, only the form
  bool saw_only_zeros = false;
};

class QuantizedLayers {
 public:
  QuantizedLayers(Recipe given, LayerIndex known) : recipe(std::move(given)), index(std::move(known)) {}

  LayerSlot& slot(std::size_t layer) { return layer < slots_.size() ? slots_[layer] : add_slots(layer); }
  // These throw, naming the layer, if it lacks the data that it needs.
  LayerQuantizer quantizer(std::size_t layer);
  const std::shared_ptr<const IntegerForm>& form(std::size_t layer);
  bool is_ready(std::size_t layer);

  // The result of a layer's op, or nothing for a float layer.
  Tensor run(const LayerCall& call, bool training);

  // `model` must be under the substitution that the index was made in.
  void calibrate(Module& model, const Dataset& data, SharedCalibration* shared = nullptr);
  // The part of calibrate() that the search shares, and the only way from statistics to forms. A layer that lacks its
  // statistics is left as it is. Factorizations are kept in them, so later fits cost less than the first.
  void fit(std::vector<LayerStatistics> statistics, LayerOwners* owners = nullptr);
  void learn_steps(bool weights, bool activations);
  void freeze_ranges(bool frozen);
  void convert();
  void move_to(Device device);
  // Throws for a name in the recipe that is no layer's.
  void check_names();
  // Throws unless every layer that is to be quantized has been seen and is ready.
  void require_complete(const char* asker);
  std::vector<std::string> lacking_data();

  // The learned steps, under the names that they have as parameters.
  NamedTensors steps();
  Tensors state_tensors() const;  // all others
  QuantizedLayerInfo info(std::size_t layer);
  std::vector<QuantizedLayerInfo> given_info() const;  // of the layers that a loaded model came with
  std::string summary();

  Recipe recipe;
  LayerIndex index;
  bool converted = false, ranges_frozen = false, batch_norm_frozen = false;
  bool attention_calibrated = false;  // it has nothing to fit, but calibrate() still ends the first mode
  bool has_warned_of_target = false;
  bool from_elsewhere = false;                  // loaded, and not known to stem from the wrapped model's weights
  std::optional<std::uint32_t> float_checksum;  // of the wrapped model's parameters, which they do stem from
  std::vector<ValueType> example;               // of the inputs that it has seen, from which save() makes its graph

 private:
  LayerSlot& add_slots(std::size_t layer);
  void require_ready(std::size_t layer);
  std::size_t byte_reader_of(std::size_t layer);  // the layer whose input grid its result takes, or kNone
  void share_repairs();                           // of tied heads, with their embeddings
  void drop_caches();

  std::vector<LayerSlot> slots_;
  bool names_checked_ = false;
};

std::vector<FloatWeight> float_weights_in(const LayerIndex& index);

struct CaptureRequest;
class FormWriter;
struct TensorFile;

struct QuantizedAccess {
  // As graph_of(). It finds the layers of a model that has not run yet.
  static Graph graph(QuantizedModel& model, const Tensors& examples, const CaptureRequest& request);
  // Adds what load() needs, as if the model had been converted.
  static void write_converted(QuantizedModel& model, FormWriter& forms, TensorFile& file);
  static QuantizedLayers& layers(QuantizedModel& model);
  // What stands in for a parameter or a buffer of the wrapped model.
  static const Tensor& own(QuantizedModel& model, const Tensor& wrapped);
};

}  // namespace torshq::detail
