// Forecasts one column of a CSV file with a Temporal Fusion Transformer: trains it, finds its sensitive layers,
// fine-tunes it with quantization, and runs the integer model. See docs/forecasting.md.
//
//     c++ -std=c++17 -O2 -pthread examples/forecast.cpp -o forecast && ./forecast ETTh1.csv --rows 14400
#define TORSHQ_IMPLEMENTATION
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <map>
#include <string>

#include "../torshq.hpp"
#include "forecast_windows.hpp"

using namespace torshq;

namespace {

constexpr const char* kUsage = R"(usage: forecast FILE.csv [--option value]...
  --target NAME         the column to forecast (the last one)
  --past N              rows that a forecast sees (168)
  --horizon N           rows that it forecasts (24)
  --season N            rows in a season (24)
  --rows N              use only the first N rows; they are split 60:20:20 by time
  --hidden N            the model's width, a multiple of 4 (64)
  --steps N             training steps, of 32 windows each (200)
  --seed N              (1)
  --train-on DEVICE     cpu or cuda (cpu)
  --calibrate-on DEVICE cpu or cuda (cpu)
  --save FILE           where to write the integer model
  --separator C, --decimal . or ',', --dates dmy or mdy    for a file that leaves them open)";
constexpr std::int64_t kBatchSize = 32;

class Arguments {
 public:
  Arguments(int count, char** words) {
    if (count < 2 || count % 2 != 0 || words[1][0] == '-') throw Error(kUsage);
    file = words[1];
    for (int index = 2; index < count; index += 2) given_[words[index]] = words[index + 1];
  }

  std::string text(const std::string& name) {
    const auto entry = given_.extract(name);
    return entry ? entry.mapped() : "";
  }
  std::int64_t number(const std::string& name, std::int64_t otherwise) {
    const std::string digits = text(name);
    const bool valid = digits.find_first_not_of("0123456789") == std::string::npos && csv::small_number(digits, 9) > 0;
    if (!digits.empty() && !valid) throw Error(name + " takes a whole number above 0, not '" + digits + "'");
    return digits.empty() ? otherwise : std::stoi(digits);
  }
  // 1 or 2, or 0 when it is not given.
  int choice(const std::string& name, const std::string& first, const std::string& second) {
    const std::string word = text(name);
    if (!word.empty() && word != first && word != second)
      throw Error(name + " takes '" + first + "' or '" + second + "', not '" + word + "'");
    return word.empty() ? 0 : word == first ? 1 : 2;
  }
  Device device(const std::string& name) { return choice(name, "cpu", "cuda") == 2 ? Device::cuda() : Device::cpu(); }
  void refuse_the_rest() const {
    if (!given_.empty()) throw Error("there is no option " + given_.begin()->first + "\n" + kUsage);
  }

  std::string file;

 private:
  std::map<std::string, std::string> given_;
};

struct Settings {
  explicit Settings(Arguments given)
      : file(given.file),
        target(given.text("--target")),
        save(given.text("--save")),
        sizes{given.number("--past", 168), given.number("--horizon", 24), given.number("--season", 24)},
        rows(given.number("--rows", INT64_MAX)),
        hidden(given.number("--hidden", 64)),
        steps(given.number("--steps", 200)),
        seed(given.number("--seed", 1)),
        training(given.device("--train-on")),
        calibration(given.device("--calibrate-on")) {
    const std::string separator = given.text("--separator");
    if (separator.size() > 1) throw Error("--separator takes one character, not '" + separator + "'");
    format = {separator.c_str()[0], "\0.,"[given.choice("--decimal", ".", ",")],
              static_cast<csv::DateOrder>(given.choice("--dates", "dmy", "mdy"))};
    if (sizes.season > sizes.past) throw Error("--past must cover at least one --season");
    given.refuse_the_rest();
  }

  std::string file, target, save;
  Windows::Sizes sizes;
  std::int64_t rows, hidden, steps, seed;
  Device training, calibration;
  csv::Options format;
};

std::string joined(const std::vector<std::string>& names) {
  std::string list;
  for (const std::string& name : names) list += (list.empty() ? "" : ", ") + name;
  return list;
}

std::size_t target_column(const csv::Table& table, const std::string& name) {
  const auto found = name.empty() ? table.names.end() - 1 : std::find(table.names.begin(), table.names.end(), name);
  if (found == table.names.end())
    throw Error("there is no column of numbers named '" + name + "' among " + joined(table.names));
  return static_cast<std::size_t>(found - table.names.begin());
}

// Rows [0, validation) train, [validation, test) guide the choices, and [test, end) only score.
struct Split {
  Split(std::int64_t rows, const Windows::Sizes& sizes) : validation(rows * 3 / 5), test(rows * 4 / 5), end(rows) {
    if (validation >= sizes.past + sizes.horizon && test - validation >= sizes.horizon && end - test >= sizes.horizon)
      return;
    throw Error(std::to_string(rows) + " rows are too few to train, validate and test; lower --past or --horizon");
  }
  std::int64_t validation, test, end;
};

const std::vector<float>& quantiles() {
  static const std::vector<float> levels = nn::TftConfig().quantiles;
  return levels;
}

// Goes through a new shuffle of the windows as often as it takes to make this many steps.
void train(Module& model, const Dataset& windows, std::int64_t steps, float rate, const char* label) {
  const auto batches = static_cast<std::int64_t>(windows.size());
  AdamW optimizer(model.parameters(), rate);
  FitOptions options;
  options.epochs = (steps + batches - 1) / batches;
  options.schedule = Schedule([=](std::int64_t step, std::int64_t) { return Schedule::one_cycle(0.15)(step, steps); });
  options.max_grad_norm = 1.0F;
  options.progress = true;
  options.label = label;
  options.should_stop = [left = steps]() mutable { return left-- == 0; };
  fit(model, windows, Loss::quantile(quantiles()), optimizer, options);
}

// Layers are int8, unless that alone moves the forecasts by more than a thousandth of their energy.
Recipe analysed_recipe(Module& model, const Dataset& calibration, const Dataset& validation) {
  SensitivityOptions options;
  options.candidates = {Precision{}};
  options.max_drop = 1e-3;
  options.calibration = calibration;
  options.progress = true;
  const SensitivityResults results = SensitivityAnalyzer(validation, Metric::divergence(), options).analyze(model);
  Recipe recipe;
  std::map<std::string, double> drops;
  for (const LayerSensitivity& layer : results.layers) {
    recipe.layers[layer.layer] = layer.recommended;
    drops[layer.layer] = layer.mean_drop();
  }
  std::printf("\n%-44s %10s  %s\n", "most sensitive layers", "divergence", "precision");
  for (const std::string& name : results.most_sensitive(5)) {
    std::printf("%-44s %10.2e  %s\n", name.c_str(), drops[name], recipe.layers[name].name().c_str());
  }
  return recipe;
}

// Prints the mean quantile losses over the data, in the target's unit.
void print_losses(const char* name, const std::function<Tensor(const Batch&)>& forecast, const Dataset& data,
                  double scale) {
  Tensors losses;
  for (const Batch& batch : data)
    losses.push_back(quantile_loss(forecast(batch).to(Device::cpu()), batch.target, quantiles(), Reduction::none));
  const std::vector<double> means = (mean(concat(losses, 0), {0, 1}) * scale).to_vector<double>();
  std::printf("%-22s %8.4f %8.4f %8.4f", name, means[0], means[1], means[2]);
}

// Repeats the last `period` rows. Its quantiles are those of its errors in training, at each distance ahead.
void print_naive(const char* name, std::int64_t period, std::size_t target, const Dataset& training,
                 const Dataset& test, double scale) {
  const auto repeated = [&](const Batch& batch) {
    const Tensor history = select(batch.inputs[1], 2, static_cast<std::int64_t>(target));
    return index_select(slice(history, 1, -period), 1, remainder(arange(batch.target.size(1)), period));
  };
  Tensors errors;
  for (const Batch& batch : training) errors.push_back(batch.target - repeated(batch));
  std::vector<float> offsets;
  for (const Tensor& at_distance : unbind(concat(errors, 0), 1)) {
    std::vector<float> sorted = at_distance.to_vector();
    std::sort(sorted.begin(), sorted.end());
    for (const float level : quantiles())
      offsets.push_back(sorted[static_cast<std::size_t>(level * static_cast<float>(sorted.size()))]);
  }
  const Tensor spread = tensor(offsets, {errors[0].size(1), 3});
  print_losses(
      name, [&](const Batch& batch) { return unsqueeze(repeated(batch), -1) + spread; }, test, scale);
  std::printf("\n");
}

// The fastest of as many runs as fit in a second, on one thread.
double milliseconds(Module& model, const Tensors& inputs) {
  Runner runner(model, inputs);
  const std::vector<float> fixed = inputs[0].to_vector(), past = inputs[1].to_vector(), future = inputs[2].to_vector();
  std::vector<float> forecast(runner.outputs()[0].bytes / sizeof(float));
  const void* sources[] = {fixed.data(), past.data(), future.data()};
  void* targets[] = {forecast.data()};
  std::chrono::duration<double, std::milli> best = std::chrono::hours(1);
  const auto end = std::chrono::steady_clock::now() + std::chrono::seconds(1);
  for (auto start = std::chrono::steady_clock::now(); start < end; start = std::chrono::steady_clock::now()) {
    if (!runner.run(sources, targets)) throw Error("the runner refused its inputs");
    best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
  }
  return best.count();
}

void print_model(const char* name, Module& model, std::size_t bytes, const Dataset& test, double scale) {
  model.to(Device::cpu());
  model.eval();
  const ModeScope fused(Mode::deferred);
  print_losses(
      name,
      [&](const Batch& batch) {
        Tensor forecast = model(batch.inputs);
        drain();
        return forecast;
      },
      test, scale);
  std::printf(" %9zu %9.2f %9.2f\n", bytes, milliseconds(model, test.rebatched(1)[0].inputs),
              milliseconds(model, test[0].inputs));
}

void print_outlook(Module& model, const Windows& windows, std::int64_t now) {
  const Tensor forecast = model(windows.inputs({now})) * windows.target_scale() + windows.target(now - 1);
  const std::vector<double> values = forecast.to_vector<double>();
  std::printf("\nafter row %lld\n%5s %10s %10s %10s\n", static_cast<long long>(now), "ahead", "P10", "P50", "P90");
  for (std::size_t at = 0; at < values.size(); at += 3)
    std::printf("%5zu %10.3f %10.3f %10.3f\n", at / 3 + 1, values[at], values[at + 1], values[at + 2]);
}

void run(const Settings& settings) {
  const csv::Table table = csv::read(settings.file, settings.format);
  const std::size_t target = target_column(table, settings.target);
  const Split split(std::min(settings.rows, static_cast<std::int64_t>(table.rows())), settings.sizes);
  std::printf("%lld rows; forecasting %s from %s\n", static_cast<long long>(split.end), table.names[target].c_str(),
              joined(table.names).c_str());
  if (!table.ignored.empty()) std::printf("not used: %s\n", joined(table.ignored).c_str());

  const Windows windows(table, target, settings.sizes, split.validation);
  const Dataset training = windows.between(0, split.validation, 1, kBatchSize);
  const Dataset validation = windows.between(split.validation, split.test, 1, kBatchSize).shuffled(0).take(1);
  const Dataset test = windows.between(split.test, split.end, 1, kBatchSize);
  const Dataset calibration = training.shuffled(0).take(8);

  manual_seed(static_cast<std::uint64_t>(settings.seed));
  nn::TftConfig config = windows.config();
  config.hidden = settings.hidden;
  const auto model = std::make_shared<nn::TemporalFusionTransformer>(config);
  model->to(settings.training);
  train(*model, training, settings.steps, 3e-3F, "float");

  model->to(settings.calibration);
  QuantizedModel quantized(model, analysed_recipe(*model, calibration, validation));
  quantized.calibrate(calibration);
  quantized.to(settings.training);
  train(quantized, training.shuffled(1), (settings.steps + 9) / 10, 5e-5F, "int8");
  quantized.convert();

  const double scale = windows.target_scale();
  std::printf("\n%-22s %8s %8s %8s %9s %9s %9s\n", "test loss", "P10", "P50", "P90", "bytes", "ms, one", "ms, batch");
  print_naive("seasonal naive", settings.sizes.season, target, training, test, scale);
  print_naive("last value", 1, target, training, test, scale);
  print_model("float", *model, static_cast<std::size_t>(model->parameter_count()) * sizeof(float), test, scale);
  print_model("int8", quantized, quantized.weight_bytes(), test, scale);
  print_outlook(quantized, windows, split.end);
  if (!settings.save.empty()) quantized.save(settings.save);
}

}  // namespace

int main(int count, char** words) try {
  run(Settings(Arguments(count, words)));
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "forecast: %s\n", error.what());
  return 1;
}
