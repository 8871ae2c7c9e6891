// The converted CNN's accuracy at low precisions: calibrated, repaired, and fine-tuned for one epoch, beside a float
// control that is trained as long. See docs/figures.md.
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "trained_cnn.hpp"

namespace {

using namespace torshq;

struct Options {
  std::string data, cache, only;
  bool validation = false;
  std::vector<std::uint64_t> seeds;
};

Options parse(const std::vector<std::string>& words) {
  if (words.size() < 2)
    throw Error("usage: fine_tuning DATA_FOLDER CACHE_FOLDER [--validation] [--only ROW] [SEED...]");
  Options options{words[0], words[1], {}, false, {}};
  for (std::size_t at = 2; at < words.size(); ++at) {
    if (words[at] == "--validation") {
      options.validation = true;
    } else if (words[at] == "--only" && at + 1 < words.size()) {
      options.only = words[++at];
    } else if (!words[at].empty() && words[at].find_first_not_of("0123456789") == std::string::npos) {
      options.seeds.push_back(std::stoull(words[at]));
    } else {
      throw Error("'" + words[at] + "' is neither an option nor a seed");
    }
  }
  if (options.seeds.empty()) options.seeds = {1, 2, 3};
  return options;
}

double percent_right(Module& model, const Dataset& data) {
  double right = 0, samples = 0;
  for (const Batch& batch : data) {
    const ModeScope deferred(Mode::deferred);
    right += sum(argmax(model(batch.inputs), 1) == batch.target).item<double>();
    samples += static_cast<double>(batch.samples());
  }
  return 100 * right / samples;
}

// The same for the control and for every quantized model.
void fine_tune(Module& model, const Dataset& data, std::uint64_t seed) {
  Adam optimizer(model.parameters(), 5e-4F);
  fit(model, data, Loss::cross_entropy(), optimizer, {1, 100 + seed, Schedule::cosine()});
}

struct Row {
  std::string name;
  Precision precision;
  double calibrated = 0, repaired = 0, tuned = 0;  // sums over the seeds
};

void measure(Row& row, const std::shared_ptr<Module>& model, const Dataset& train, const Dataset& scoring,
             std::uint64_t seed) {
  const Dataset samples = train.rebatched(125).take(8);
  Recipe recipe{row.precision};
  if (row.precision.activations.bits() < 8) recipe.activation_range = Range::mse;
  QuantizedModel plain(model, recipe);
  plain.calibrate(samples);
  plain.convert();

  recipe.repairs.rounding = recipe.repairs.refit = true;
  QuantizedModel quantized(model, recipe);
  quantized.calibrate(samples);
  quantized.eval();
  const double calibrated = percent_right(plain, scoring), repaired = percent_right(quantized, scoring);
  if (row.precision.weights != Scheme::binary()) quantized.learn_steps();
  fine_tune(quantized, train, seed);
  quantized.convert();
  const double tuned = percent_right(quantized, scoring);
  std::fprintf(stderr, "  %-8s %.2f %.2f %.2f, %zu bytes\n", row.name.c_str(), calibrated, repaired, tuned,
               quantized.weight_bytes());
  row.calibrated += calibrated;
  row.repaired += repaired;
  row.tuned += tuned;
}

std::vector<Row> rows_named(const std::string& only) {
  const Scheme int4 = Scheme::per_channel_symmetric(4);
  std::vector<Row> rows = {{"int4", {int4}},
                           {"ternary", {Scheme::ternary()}},
                           {"binary", {Scheme::binary()}},
                           {"w4a4", {int4, Scheme::per_tensor_affine(4)}}};
  if (only.empty()) return rows;
  for (const Row& row : rows) {
    if (row.name == only) return {row};
  }
  throw Error("there is no row '" + only + "'; they are int4, ternary, binary and w4a4");
}

}  // namespace

int main(int count, char** arguments) try {
  const Options options = parse({arguments + 1, arguments + count});
  std::vector<Row> rows = rows_named(options.only);
  const trained_cnn::Data data(options.data);
  const Dataset& scoring = options.validation ? data.validation : data.test;
  double start = 0, control = 0;
  for (const std::uint64_t seed : options.seeds) {
    const auto model = trained_cnn::float_model(data, options.cache, seed);
    const auto longer = trained_cnn::cached(options.cache + "/control-" + std::to_string(seed) + ".safetensors", seed,
                                            [&](Module& copy) {
                                              copy.load_state(model->state());
                                              fine_tune(copy, data.train, seed);
                                            });
    const double before = percent_right(*model, scoring), after = percent_right(*longer, scoring);
    std::fprintf(stderr, "seed %llu: float %.2f, control %.2f\n", static_cast<unsigned long long>(seed), before, after);
    start += before;
    control += after;
    for (Row& row : rows) measure(row, model, data.train, scoring, seed);
  }

  const auto seeds = static_cast<double>(options.seeds.size());
  std::printf("%-8s %10s %10s %10s %12s\n", "", "calibrated", "repaired", "fine-tuned", "from control");
  std::printf("%-8s %10.2f %10s %10.2f\n", "float", start / seeds, "", control / seeds);
  for (const Row& row : rows) {
    std::printf("%-8s %10.2f %10.2f %10.2f %+12.2f\n", row.name.c_str(), row.calibrated / seeds, row.repaired / seeds,
                row.tuned / seeds, (row.tuned - control) / seeds);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return EXIT_FAILURE;
}
