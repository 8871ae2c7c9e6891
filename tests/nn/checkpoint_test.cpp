#include "io/tensor_files.hpp"
#include "nn/helpers.hpp"
#include "support/temporary_folder.hpp"

namespace torshq {
namespace {

struct Job {
  std::shared_ptr<Module> model = small_network();
  AdamW optimizer{model->parameters(), 0.01F};

  FitResult run(const Dataset& data, const FitOptions& options) {
    return fit(*model, data, Loss::cross_entropy(), optimizer, options);
  }
};

TEST_CASE("a run that is stopped or killed at any step resumes to the same bits") {
  const testing::TemporaryFolder folder;
  const Dataset data = three_classes(30, 8);
  FitOptions options{3, 11, Schedule::one_cycle(), 1.0F};
  options.validation = three_classes(10, 8);
  manual_seed(1);
  Job whole;
  const FitResult expected = whole.run(data, options);

  for (const std::int64_t last : {0, 3, 4, 6, 12}) {
    CAPTURE(last);
    const bool killed = last == 6;
    FitOptions first_part = options, second_part = options;
    first_part.checkpoint_path = second_part.resume_from = folder / "run.safetensors";
    first_part.checkpoint_steps = 5;
    std::int64_t done = 0;
    first_part.should_stop = [&] {
      if (killed && done == last) detail::fail("killed");
      return done++ == last;
    };
    manual_seed(1);
    if (killed) check_error([&] { Job().run(data, first_part); }, {"killed"});
    if (!killed) CHECK(Job().run(data, first_part).steps == last);

    manual_seed(99);
    Job resumed;
    resumed.optimizer.set_learning_rate(5);
    const FitResult result = resumed.run(data, second_part);
    CHECK(same_bits(resumed.model->state(), whole.model->state()));
    CHECK(same_bits(resumed.optimizer.state(), whole.optimizer.state()));
    CHECK(result.steps == 12);
    for (std::size_t epoch = 0; epoch < 3; ++epoch) {
      CHECK(result.epochs.at(epoch).loss == expected.epochs[epoch].loss);
      CHECK(result.epochs.at(epoch).validation_loss == expected.epochs[epoch].validation_loss);
    }
  }
}

TEST_CASE("a checkpoint that does not fit is refused by name, and changes nothing") {
  const testing::TemporaryFolder folder;
  const std::string path = folder / "run.safetensors";
  const Dataset data = three_classes(16, 8);
  FitOptions saving, resuming;
  saving.checkpoint_path = resuming.resume_from = path;
  Job().run(data, saving);
  const detail::TensorFile good = detail::load_tensor_file(path);

  Job job;
  const TensorMap before = job.model->state();
  const std::uint64_t draws = random_state().draws;
  const auto check_refused = [&](const detail::TensorFile& file, const std::string& cause) {
    detail::save_safetensors(path, file);
    check_error([&] { job.run(data, resuming); }, {path, cause});
  };
  const auto with_header = [&](const std::string& old_text, const std::string& new_text) {
    detail::TensorFile file = good;
    std::string& header = file.metadata.at("torshq.checkpoint");
    header.replace(header.find(old_text), old_text.size(), new_text);
    return file;
  };
  check_refused(with_header("\"version\":1", "\"version\":2"), "version 2");
  check_refused(with_header("AdamW", "SGD"), "SGD");
  check_refused(with_header("\"batches_per_epoch\":2", "\"batches_per_epoch\":3"), "3 batches, but this dataset has 2");
  check_refused(with_header("\"batches\":0", "\"batches\":2"), "batch 2");
  check_refused(with_header("\"fit\"", "\"other\""), "not written by fit()");
  check_refused({before, {}}, "not a checkpoint");
  detail::TensorFile incomplete = good;
  incomplete.tensors.erase("optimizer.5.square_sum");
  check_refused(incomplete, "missing: 'optimizer.5.square_sum'");
  CHECK(same_bits(job.model->state(), before));
  CHECK(random_state().draws == draws);
}

TEST_CASE("a loop of one's own can save and load a checkpoint") {
  const testing::TemporaryFolder folder;
  Job saved, loaded;
  saved.run(three_classes(16, 8), {});
  saved.optimizer.set_learning_rate(0.3F);
  save_checkpoint(folder / "own", *saved.model, saved.optimizer);
  const Tensor next_draw = randn({5});
  load_checkpoint(folder / "own", *loaded.model, loaded.optimizer);
  CHECK(equal(randn({5}), next_draw));
  CHECK(loaded.optimizer.learning_rate() == 0.3F);
  CHECK(same_bits(loaded.model->state(), saved.model->state()));
  CHECK(same_bits(loaded.optimizer.state(), saved.optimizer.state()));
}

// The file stands after 3 of 4 steps from the weight [0, 0]. Every gradient is [1, 2].
TEST_CASE("a checkpoint of format version 1 resumes") {
  const auto model = on_device<nn::Linear>(2, 1, false);
  SGD optimizer(model->parameters(), 9, {0.5F});
  FitOptions options{2};
  options.resume_from = TORSHQ_TESTS_DIR "/nn/files/checkpoint_v1.safetensors";
  const auto loss = [](const Tensor& output, const Tensor&) { return mean(output); };
  const FitResult result = fit(*model, Dataset(tensor({1, 2, 1, 2}, {2, 2}), {}, 1), loss, optimizer, options);
  CHECK(model->weight().to_vector() == Floats{-1.53125F, -3.0625F});
  CHECK(result.epochs.at(0).loss == -0.625);
  CHECK(result.epochs.at(1).loss == -4.21875);
}

}  // namespace
}  // namespace torshq
