// Runs a part of a test in a process of its own.
#pragma once
#include <doctest/doctest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <exception>
#include <string>

#include "base/span.hpp"

#if defined(__has_feature)
#define TORSHQ_TEST_HAS_FEATURE(name) __has_feature(name)
#else
#define TORSHQ_TEST_HAS_FEATURE(name) 0
#endif

namespace torshq::testing {

// The thread sanitizer ends a child that starts threads, if its parent had some.
#if defined(__SANITIZE_THREAD__) || TORSHQ_TEST_HAS_FEATURE(thread_sanitizer)
inline constexpr bool kThreadSanitizer = true;
#else
inline constexpr bool kThreadSanitizer = false;
#endif
#if defined(__SANITIZE_ADDRESS__) || TORSHQ_TEST_HAS_FEATURE(address_sanitizer)
inline constexpr bool kSanitizer = true;
#else
inline constexpr bool kSanitizer = kThreadSanitizer;
#endif

struct ChildOutcome {
  std::string ending;   // "exit 0", "signal 9"
  std::string printed;  // on standard output and standard error, with the message of an exception that ended it
};

inline std::string ended_by(int signal) { return "signal " + std::to_string(signal); }

// `work` returns the exit status. A child that hangs is ended by SIGALRM.
inline ChildOutcome in_child(detail::FunctionRef<int()> work) {
  int ends[2];
  REQUIRE(pipe(ends) == 0);
  std::fflush(nullptr);
  const pid_t child = fork();
  REQUIRE(child >= 0);
  if (child == 0) {
    alarm(300);
    dup2(ends[1], STDOUT_FILENO);
    dup2(ends[1], STDERR_FILENO);
    int status = 1;
    try {
      status = work();
    } catch (const std::exception& error) {
      std::fputs(error.what(), stderr);
    }
    std::fflush(nullptr);
    _exit(status);
  }
  close(ends[1]);
  ChildOutcome outcome;
  char block[256];
  for (ssize_t count = 0; (count = read(ends[0], block, sizeof block)) > 0;) {
    outcome.printed.append(block, static_cast<std::size_t>(count));
  }
  close(ends[0]);
  int status = 0;
  REQUIRE(waitpid(child, &status, 0) == child);
  outcome.ending = WIFEXITED(status) ? "exit " + std::to_string(WEXITSTATUS(status)) : ended_by(WTERMSIG(status));
  return outcome;
}

// The child must find that `holds`, and print nothing.
inline void check_in_child(detail::FunctionRef<bool()> holds) {
  const ChildOutcome outcome = in_child([&] { return holds() ? 0 : 2; });
  CHECK(outcome.ending == "exit 0");
  CHECK(outcome.printed == "");
}

inline void check_child_threw(const ChildOutcome& outcome, const std::string& phrase) {
  CHECK(outcome.ending == "exit 1");
  CHECK_MESSAGE(outcome.printed.find(phrase) != std::string::npos, "\"", phrase, "\" is not in: ", outcome.printed);
}

}  // namespace torshq::testing
