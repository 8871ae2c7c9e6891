// How often a search's limit on the drop is broken on fresh data, with and without a doubt. See docs/figures.md.
//
//     budgets [SEARCHES [FIRST_SEED]]
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>
#include <torshq.hpp>
#include <vector>

namespace {

using namespace torshq;

constexpr std::int64_t kFeatures = 16, kClasses = 6, kFreshSamples = 20000;

// Three layers, and with `two_heads` a fourth, whose output is a hundred times quieter.
class Network : public Module {
 public:
  explicit Network(bool two_heads) : quiet_(two_heads ? &add<nn::Linear>("quiet", 32, 8) : nullptr) {}

  Tensors forward_many(const Tensors& inputs) override {
    const Tensor hidden = relu(middle_(relu(first_(inputs[0]))));
    if (quiet_ == nullptr) return {head_(hidden)};
    return {head_(hidden), (*quiet_)(hidden) / 100};
  }

 private:
  Module& first_ = add<nn::Linear>("first", kFeatures, 32);
  Module& middle_ = add<nn::Linear>("middle", 32, 32);
  Module& head_ = add<nn::Linear>("head", 32, kClasses);
  Module* quiet_;
};

// Overlapping clouds of points, one for each class. The target of a regression is a smooth function of the point.
class Task {
 public:
  explicit Task(bool regression) : regression_(regression) {}

  Dataset draw(std::int64_t samples, std::int64_t batch_size) const {
    const Tensor labels = randint(0, kClasses, {samples});
    const Tensor x = index_select(centres_, 0, labels) + randn({samples, kFeatures});
    const Tensor values = tanh(matmul(x, mixture_)) + 0.1 * randn({samples, kClasses});
    return {x, regression_ ? values : labels, batch_size};
  }

  std::shared_ptr<Module> trained(bool two_heads) const {
    auto model = std::make_shared<Network>(two_heads);
    Adam optimizer(model->parameters(), 1e-2F);
    fit(*model, draw(8192, 128), regression_ ? Loss::mse() : Loss::cross_entropy(), optimizer);
    return model;
  }

 private:
  bool regression_;
  Tensor centres_ = 0.7 * randn({kClasses, kFeatures}), mixture_ = 0.25 * randn({kFeatures, kClasses});
};

struct Goal {
  const char* metric;
  double max_drop;
};

struct Counts {
  int searches = 0, doubted = 0, broken_doubted = 0, broken_undoubted = 0;
  double log_ratios = 0;

  void add(bool doubt, bool broken, double times_smaller) {
    ++searches;
    doubted += doubt ? 1 : 0;
    (doubt ? broken_doubted : broken_undoubted) += broken ? 1 : 0;
    log_ratios += std::log(times_smaller);
  }
  void print(const std::string& name) const {
    std::printf("| %s | %d | %d of %d | %d of %d | %.1f |\n", name.c_str(), searches, broken_undoubted,
                searches - doubted, broken_doubted, doubted, std::exp(log_ratios / searches));
  }
};

}  // namespace

int main(int argc, char** argv) {
  const long searches = argc > 1 ? std::strtol(argv[1], nullptr, 10) : 200;
  const long first_seed = argc > 2 ? std::strtol(argv[2], nullptr, 10) : 0;
  const std::vector<Goal> goals = {{"accuracy", 0.01},      {"accuracy", 0.03},    {"agreement", 0.03},
                                   {"cross_entropy", 0.01}, {"divergence", 0.002}, {"mse", 0.002}};
  std::map<std::string, Counts> by_metric;
  Counts all;
  for (long seed = first_seed; seed < first_seed + searches; ++seed) {
    manual_seed(static_cast<std::uint64_t>(seed));
    const Goal& goal = goals[static_cast<std::size_t>(seed) % goals.size()];
    const Metric metric = Metric::parse(goal.metric);
    const Task task(metric.name() == "mse");
    const std::shared_ptr<Module> model = task.trained(metric.name() == "divergence");
    const std::int64_t samples = std::lround(8 * std::pow(125.0, rand({}).item<double>()));
    QuantizeOptions options;
    if (seed / 6 % 2 == 1) options.recipe.repairs = {};
    const auto [quantized, report] =
        quantize_model(model, task.draw(samples, 1000), metric, Budget().max_drop(goal.max_drop), options);
    const bool broken = compare(*model, *quantized, task.draw(kFreshSamples, 5000), metric).drop > goal.max_drop;
    const double times_smaller = static_cast<double>(report.original.bytes) / static_cast<double>(report.chosen.bytes);
    for (Counts* counts : {&all, &by_metric[goal.metric]}) counts->add(!report.doubts.empty(), broken, times_smaller);
  }
  std::puts("| metric | searches | broken, with no doubt | broken, with a doubt | times smaller |");
  for (const auto& [name, counts] : by_metric) counts.print(name);
  all.print("all");
  return 10 * all.broken_undoubted <= all.searches - all.doubted ? 0 : 1;
}
