// The CNN in float, in int8 and as the search leaves it, and how well the estimated sensitivity ranks the measured one.
// See docs/figures.md.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <numeric>
#include <vector>

#include "trained_cnn.hpp"

namespace {

using namespace torshq;
using Figures = std::vector<std::pair<std::string, double>>;

struct Subject {
  const trained_cnn::Data& data;
  std::shared_ptr<Module> model;
  std::string cache;

  double percent_right(Module& network) const { return 100 * evaluate(network, data.test, Metric::accuracy()); }
};

std::vector<float> logits_of(Module& model, const Dataset& data) {
  Tensors logits;
  for (const Batch& batch : data) logits.push_back(model(batch.inputs));
  return concat(logits, 0).to_vector();
}

double different_bits(const std::vector<float>& a, const std::vector<float>& b) {
  double count = 0;
  const auto bits = [](float value) {
    std::uint32_t word = 0;
    std::memcpy(&word, &value, sizeof word);
    return word;
  };
  for (std::size_t place = 0; place < a.size(); ++place) count += bits(a[place]) != bits(b[place]);
  return count;
}

Figures int8_figures(const Subject& subject) {
  QuantizedModel int8(subject.model);
  int8.calibrate(subject.data.train.rebatched(125).take(8));
  int8.eval();
  const std::vector<float> logits = logits_of(int8, subject.data.test);
  int8.convert();
  const double original = subject.percent_right(*subject.model), quantized = subject.percent_right(int8);
  Figures figures = {{"float, % right", original},
                     {"int8, % right", quantized},
                     {"int8, points lost", original - quantized},
                     {"logits compared", static_cast<double>(logits.size())},
                     {"changed by convert()", different_bits(logits, logits_of(int8, subject.data.test))}};

  const std::string file = subject.cache + "/int8.safetensors", usual_isa = cpu_isa();
  int8.save(file);
  for (const std::string& isa : available_cpu_isas()) {
    set_cpu_isa(isa);
    QuantizedModel loaded(std::make_shared<networks::Cnn>());
    loaded.load(file);
    figures.emplace_back("changed by save and load, " + isa,
                         different_bits(logits, logits_of(loaded, subject.data.test)));
  }
  set_cpu_isa(usual_isa);
  return figures;
}

Figures searched(const Subject& subject, const std::string& name, double max_drop, const QuantizeOptions& options) {
  const auto [model, report] =
      quantize_model(subject.model, subject.data.validation, Metric::accuracy(), Budget().max_drop(max_drop), options);
  std::fprintf(stderr, "%s\n", report.str().c_str());
  const Comparison test = compare(*subject.model, *model, subject.data.test, Metric::accuracy());
  const auto bytes = static_cast<double>(model->weight_bytes());
  return {{name + ", KB", bytes / 1000},
          {name + ", times smaller", static_cast<double>(report.original.bytes) / bytes},
          {name + ", % right", 100 * test.score},
          {name + ", points lost", 100 * test.drop}};
}

Figures search_figures(const Subject& subject) { return searched(subject, "search", 0.005, {}); }

// As in the quickstart.
Figures mixed_figures(const Subject& subject) {
  QuantizeOptions options;
  options.fine_tuning = FineTuning{subject.data.train, 1, 1e-4F, Loss::cross_entropy()};
  return searched(subject, "mixed", 0.01, options);
}

// Less their mean. Equal values share a rank.
std::vector<double> centred_ranks(const std::vector<double>& values) {
  std::vector<double> ranks;
  for (const double value : values) {
    double rank = 0;
    for (const double other : values) rank += other < value ? 0.5 : other > value ? -0.5 : 0;
    ranks.push_back(rank);
  }
  return ranks;
}

double rank_correlation(const SensitivityResults& a, const SensitivityResults& b) {
  const auto ranks_of = [](const SensitivityResults& results) {
    std::vector<double> drops;
    for (const LayerSensitivity& layer : results.layers) {
      for (const LayerSensitivity::Trial& trial : layer.trials) drops.push_back(trial.drop);
    }
    return centred_ranks(drops);
  };
  const std::vector<double> x = ranks_of(a), y = ranks_of(b);
  const auto dot = [](const std::vector<double>& u, const std::vector<double>& v) {
    return std::inner_product(u.begin(), u.end(), v.begin(), 0.0);
  };
  return dot(x, y) / std::sqrt(dot(x, x) * dot(y, y));
}

Figures estimate_figures(const Subject& subject) {
  SensitivityOptions options;
  for (const Scheme& weights : {Scheme::per_channel_symmetric(8), Scheme::per_channel_symmetric(4),
                                Scheme::per_tensor_symmetric(4), Scheme::ternary(), Scheme::binary()}) {
    options.candidates.push_back({weights});
  }
  const Dataset few = subject.data.validation.rebatched(125).take(8);
  const auto correlation = [&](const Dataset& data, const Metric& metric) {
    const SensitivityAnalyzer analyzer(data, metric, options);
    return rank_correlation(analyzer.analyze(*subject.model), analyzer.estimate(*subject.model));
  };
  return {{"rank correlation, accuracy on 1,000", correlation(few, Metric::accuracy())},
          {"rank correlation, accuracy on 6,000", correlation(subject.data.validation, Metric::accuracy())},
          {"rank correlation, KL on 1,000", correlation(few, Metric::kl_divergence())}};
}

}  // namespace

int main(int count, char** arguments) try {
  const std::map<std::string, Figures (*)(const Subject&)> parts = {
      {"int8", int8_figures}, {"mixed", mixed_figures}, {"search", search_figures}, {"estimate", estimate_figures}};
  if (count != 4 || parts.count(arguments[3]) == 0) {
    throw Error("usage: search DATA_FOLDER CACHE_FOLDER int8|mixed|search|estimate");
  }
  const trained_cnn::Data data(arguments[1]);
  std::vector<Figures> by_seed;
  for (const std::uint64_t seed : {1U, 2U, 3U}) {
    by_seed.push_back(parts.at(arguments[3])({data, trained_cnn::float_model(data, arguments[2], seed), arguments[2]}));
  }
  std::printf("%-38s %10s %10s %10s %10s\n", "", "seed 1", "seed 2", "seed 3", "mean");
  for (std::size_t row = 0; row < by_seed[0].size(); ++row) {
    const double a = by_seed[0][row].second, b = by_seed[1][row].second, c = by_seed[2][row].second;
    std::printf("%-38s %10.2f %10.2f %10.2f %10.2f\n", by_seed[0][row].first.c_str(), a, b, c, (a + b + c) / 3);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return EXIT_FAILURE;
}
