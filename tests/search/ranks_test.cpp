// fit(), calibrate() and the trials on several ranks, which are threads here.
#include <condition_variable>
#include <cstring>
#include <mutex>
#include <thread>

#include "support/graph_checks.hpp"
#include "support/temporary_folder.hpp"
#include "torshq.hpp"

namespace torshq::testing {
namespace {

// Where the threads lay out their buffers for each other.
class Meeting {
 public:
  explicit Meeting(int size) : buffers(static_cast<std::size_t>(size)) {}

  void wait_for_all() {
    std::unique_lock<std::mutex> lock(mutex_);
    const std::size_t full = (arrivals_++ / buffers.size() + 1) * buffers.size();
    changed_.notify_all();
    changed_.wait(lock, [&] { return arrivals_ >= full || abandoned_; });
    if (arrivals_ < full) throw Error("another rank failed");
  }
  void abandon() {
    const std::lock_guard<std::mutex> lock(mutex_);
    abandoned_ = true;
    changed_.notify_all();
  }

  std::vector<void*> buffers;

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::size_t arrivals_ = 0;
  bool abandoned_ = false;
};

class ThreadRank final : public Collectives {
 public:
  ThreadRank(Meeting& meeting, std::size_t rank) : meeting_(meeting), rank_(rank) {}

  int rank() const override { return static_cast<int>(rank_); }
  int size() const override { return static_cast<int>(meeting_.buffers.size()); }
  void sum(float* values, std::size_t count, Device /*device*/) override {
    lay_out(values);
    std::vector<float> sums(count);
    for (const void* buffer : meeting_.buffers) {
      for (std::size_t at = 0; at < count; ++at) sums[at] += static_cast<const float*>(buffer)[at];
    }
    meeting_.wait_for_all();
    std::copy(sums.begin(), sums.end(), values);
  }
  void broadcast(void* bytes, std::size_t count, int root) override {
    lay_out(bytes);
    if (root != rank() && count > 0) std::memcpy(bytes, meeting_.buffers[static_cast<std::size_t>(root)], count);
    meeting_.wait_for_all();
  }

 private:
  void lay_out(void* buffer) {
    meeting_.buffers[rank_] = buffer;
    meeting_.wait_for_all();
  }

  Meeting& meeting_;
  std::size_t rank_;
};

// What each rank's job returned, or the message of its Error.
std::vector<std::string> on_ranks(int size, const std::function<std::string(Collectives&)>& job) {
  Meeting meeting(size);
  std::vector<std::string> answers(meeting.buffers.size());
  std::vector<std::thread> threads;
  for (std::size_t number = 0; number < answers.size(); ++number) {
    threads.emplace_back([&, number] {
      ThreadRank rank(meeting, number);
      try {
        answers[number] = job(rank);
      } catch (const Error& error) {
        answers[number] = error.what();
        meeting.abandon();
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  return answers;
}

// It calls one layer twice, on inputs of different sizes, and never calls another.
class Stack : public Module {
 public:
  explicit Stack(float dropped = 0) : dropped_(dropped) {}

 private:
  Tensor forward(const Tensor& x) override {
    const Tensor hidden = dropout(relu(first_(x)), dropped_, is_training());
    return last_(relu(twice_(tanh(twice_(hidden)) * 9)));
  }
  float dropped_;
  Module &first_ = add<nn::Linear>("first", 8, 16), &twice_ = add<nn::Linear>("twice", 16, 16);
  Module &last_ = add<nn::Linear>("last", 16, 3), &unused_ = add<nn::Linear>("unused", 2, 2);
};

std::shared_ptr<Module> seeded_stack(int seed, float dropped = 0) {
  set_random_state({static_cast<std::uint64_t>(seed), 0});
  auto model = std::make_shared<Stack>(dropped);
  model->to(test_device());
  return model;
}

Dataset points(std::int64_t batch_size) {
  const RandomState before = random_state();
  set_random_state({7, 0});
  const Tensor x = randn({75, 8});
  set_random_state(before);
  return {x, argmax(narrow(x, 1, 0, 3), 1), batch_size};
}

std::string state_bytes(const Module& model) { return detail::safetensors_bytes({model.state(), {}}); }

TEST_CASE("ranks take the steps that one process takes on their batches joined") {
  const auto trained = [](Collectives* ranks) {
    const auto model = seeded_stack(ranks != nullptr ? ranks->rank() : 0);
    AdamW optimizer(model->parameters(), 1e-2F);
    FitOptions options;
    options.epochs = 2;
    options.max_grad_norm = 0.5F;
    options.validation = points(10);
    options.ranks = ranks;
    const FitResult result = fit(*model, points(ranks != nullptr ? 10 : 30), Loss::cross_entropy(), optimizer, options);
    TensorMap state = model->state();
    const EpochReport& last = result.epochs.back();
    state["report"] = tensor({float(result.steps), float(last.loss), float(*last.validation_loss)}, {3});
    return detail::safetensors_bytes({state, {}});
  };
  // The last step has a whole batch, half a batch, and none.
  const std::vector<std::string> answers = on_ranks(3, [&](Collectives& ranks) { return trained(&ranks); });
  CHECK((answers[1] == answers[0] && answers[2] == answers[0]));
  const std::string alone = trained(nullptr);
  const TensorMap shared = load_tensors(answers[0].data(), answers[0].size());
  for (const auto& entry : load_tensors(alone.data(), alone.size())) {
    CAPTURE(entry.first);
    CHECK(allclose(shared.at(entry.first), entry.second, 1e-4, 1e-5));
  }
}

TEST_CASE("a quantization-aware run that a rank broke off resumes to the same bits") {
  const TemporaryFolder folder;
  const auto run = [&](const char* checkpoint, std::int64_t last_step, bool resumes) {
    return on_ranks(2, [&](Collectives& ranks) {
      QuantizedModel model(seeded_stack(ranks.rank(), 0.2F));
      Adam optimizer(model.parameters(), 1e-2F);
      FitOptions options;
      options.epochs = 3;
      options.ranks = &ranks;
      options.checkpoint_steps = 3;
      options.checkpoint_path = ranks.rank() == 0 ? folder / checkpoint : "/no/other/rank/writes";
      if (resumes) options.resume_from = options.checkpoint_path;
      options.on_step = [&](const StepReport& report) {
        if (ranks.rank() == 1 && report.step == last_step) throw Error("rank 1 is gone");
      };
      fit(model, points(10), Loss::cross_entropy(), optimizer, options);
      return state_bytes(model);
    });
  };
  const std::vector<std::string> whole = run("whole", -1, false);
  REQUIRE_MESSAGE(whole[0].size() > 1000, whole[0], whole[1]);
  CHECK((whole[1] == whole[0]));
  CHECK((run("broken", 7, false) == std::vector<std::string>{"another rank failed", "rank 1 is gone"}));
  CHECK((run("broken", -1, true) == whole));
}

TEST_CASE("one rank stops them all, and unlike jobs are refused") {
  const auto steps = [](Collectives& ranks, const Dataset& data) {
    const auto model = seeded_stack(0);
    Adam optimizer(model->parameters(), 1e-2F);
    FitOptions options;
    options.ranks = &ranks;
    if (ranks.rank() == 1) options.should_stop = [asked = 0]() mutable { return ++asked > 2; };
    return std::to_string(fit(*model, data, Loss::cross_entropy(), optimizer, options).steps);
  };
  CHECK(
      (on_ranks(2, [&](Collectives& ranks) { return steps(ranks, points(10)); }) == std::vector<std::string>(2, "2")));
  for (const std::string& answer :
       on_ranks(2, [&](Collectives& ranks) { return steps(ranks, points(10 + ranks.rank())); }))
    CHECK(doctest::String(answer.c_str()) == doctest::Contains("rank 1 has 7 batches"));
  CHECK(doctest::String(
            on_ranks(2, [&](Collectives& ranks) { return steps(ranks, points(10).with_state(0, 1)); })[0].c_str()) ==
        doctest::Contains("carries state"));
}

TEST_CASE("calibration on several ranks gives one process's bits") {
  Recipe repaired{{Scheme::per_channel_symmetric(4)}};
  repaired.activation_range = Range::mse;
  repaired.repairs = Repairs::all();
  Recipe followed{Precision::weight_only(Scheme::nested_groups(4, 8))}, for_runtime;
  followed.repairs.following = true;
  for_runtime.target = Target::onnxruntime;
  for (Recipe recipe : {Recipe(), repaired, followed, for_runtime}) {
    recipe.layers["unused"] = Precision::float32();
    const auto calibrated = [&](Collectives* ranks) {
      QuantizedModel model(seeded_stack(0), recipe);
      ranks != nullptr ? model.calibrate(points(10), *ranks) : model.calibrate(points(10));
      const std::string before = state_bytes(model);
      model.convert();
      return before + state_bytes(model);
    };
    const std::string alone = calibrated(nullptr);
    for (const std::string& answer : on_ranks(2, [&](Collectives& ranks) { return calibrated(&ranks); }))
      CHECK_MESSAGE((answer == alone), answer.substr(0, 200));
  }
}

TEST_CASE("the trials on several ranks give one process's results") {
  for (const auto method : {&SensitivityAnalyzer::analyze, &SensitivityAnalyzer::estimate}) {
    const auto results = [&](Collectives* ranks) {
      SensitivityOptions options;
      options.candidates = {{}, {Scheme::ternary()}};
      options.ranks = ranks;
      return (SensitivityAnalyzer(points(25), Metric::accuracy(), options).*method)(*seeded_stack(0)).json();
    };
    const std::string alone = results(nullptr);
    for (const std::string& answer : on_ranks(2, [&](Collectives& ranks) { return results(&ranks); }))
      CHECK(answer == alone);
  }
}

}  // namespace
}  // namespace torshq::testing
