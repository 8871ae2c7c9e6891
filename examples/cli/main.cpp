// The torshq program: inspects, runs, analyses, quantizes, compiles and times models. See docs/cli.md.
#include <algorithm>
#include <cstdio>
#include <new>
#include <torshq.hpp>

#include "command_line.hpp"
#include "commands.hpp"
#include "interrupts.hpp"
#include "output.hpp"

namespace cli {
namespace {

enum ExitStatus { kSuccess = 0, kFailure = 1, kMisuse = 2 };

std::string overview(const std::vector<Command>& commands) {
  Table rows;
  for (const Command& command : commands) rows.push_back({command.name, command.summary});
  return "Usage: torshq COMMAND MODEL [options]\n\n"
         "Takes a float ONNX model to a small, fast, accurate integer one.\n\nCommands:\n" +
         aligned(rows, "  ") +
         "\nMODEL is an ONNX file, or a .safetensors file from quantize or save_model().\n"
         "Tensors are read from safetensors, .npz or .npy files, or a folder of them, under the\n"
         "model's input names. Labels go under \"target\".\n\n"
         "\"torshq COMMAND --help\" lists a command's options, and \"torshq --version\" gives the version.\n"
         "The exit status is 0 for success, 1 for failure and 2 for misuse.\n";
}

bool asks_for_help(const std::string& word) { return word == "--help" || word == "-h"; }

const Command& find_command(const std::vector<Command>& commands, const std::string& word) {
  std::vector<std::string> names;
  for (const Command& command : commands) {
    if (word == command.name) return command;
    names.emplace_back(command.name);
  }
  const std::string hint = suggestion(word, names);
  throw Misuse("there is no command \"" + word + "\"" +
               (hint.empty() ? "; the first word is one of " + joined(names) : hint));
}

// `chosen` is set as soon as it is known, for the messages.
void dispatch(const std::vector<Command>& commands, std::vector<std::string> words, const Command*& chosen) {
  if (words[0] == "help" && words.size() > 1) words = {words[1], "--help"};
  if (words[0] == "help" || asks_for_help(words[0])) {
    std::fputs(overview(commands).c_str(), stdout);
  } else if (words[0] == "--version") {
    std::printf("torshq %d.%d.%d\n", TORSHQ_VERSION_MAJOR, TORSHQ_VERSION_MINOR, TORSHQ_VERSION_PATCH);
  } else {
    chosen = &find_command(commands, words[0]);
    if (std::any_of(words.begin(), std::find(words.begin(), words.end(), "--"), asks_for_help)) {
      std::fputs(chosen->help().c_str(), stdout);
    } else {
      chosen->run(Arguments(*chosen, {words.begin() + 1, words.end()}));
    }
  }
}

int run_program(const std::vector<std::string>& words) {
  const std::vector<Command> commands = {info_command(),     run_command(),     analyze_command(),
                                         quantize_command(), compile_command(), bench_command()};
  if (words.empty()) {
    std::fputs(overview(commands).c_str(), stderr);
    return kMisuse;
  }
  torshq::set_log_sink(print_warning);
  handle_interrupts();
  const Command* chosen = nullptr;
  try {
    dispatch(commands, words, chosen);
    return kSuccess;
  } catch (const Misuse& misuse) {
    std::fprintf(stderr, "torshq: %s\n", misuse.what());
    if (chosen != nullptr) std::fprintf(stderr, "Usage: %s\n", chosen->usage().c_str());
    std::fprintf(stderr, "See \"torshq %s--help\".\n",
                 chosen != nullptr ? (chosen->name + std::string(" ")).c_str() : "");
    return kMisuse;
  } catch (const std::bad_alloc&) {
    std::fputs("torshq: out of memory\n", stderr);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "torshq: %s\n", with_option_names(error.what()).c_str());
  }
  return kFailure;
}

}  // namespace
}  // namespace cli

int main(int argc, char** argv) { return cli::run_program(cli::command_line(argc, argv)); }
