"""check.py passes a small, correct manual, and reports each kind of fault in one."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

PROJECT = {
    "torshq.hpp": "#error the single header is not the one to compile\n",
    "src/torshq.hpp": """#pragma once
#define TORSHQ_VERSION 1
namespace torshq {
namespace detail {
struct Base { int inherited() const; };
void internal();
}
enum class Colour { red };
class Widget : public detail::Base {
  int secret;
 public:
  struct Part { int weight; };
  template <class T> T size() const;
 protected:
  virtual void hook();
};
namespace nn { int build(int count); }
}
""",
    "tests/docs/sample_context.hpp": '#include "torshq.hpp"\nusing namespace torshq;\nextern int given;\n',
    "README.md": """# Top
[one](docs/reference.md#the-names), [two](#top), [three](https://example.org/none), `[not](a-link)`

```cpp
#include "torshq.hpp"
int main() { return torshq::nn::build(1); }
```

```cpp
int made = nn::build(given);
```

```cpp
int twice(int count) { return 2 * nn::build(count); }
```
""",
    "docs/reference.md": """## The `names`
| `TORSHQ_VERSION` | |
| `Colour` | `red` |
| `Widget` | `size<T>()`, `hook()`, `inherited()` |
| `Widget::Part` | `weight` |
| `build(count)` | |
""",
}

# The file, a text in it, what replaces that, and what must be reported.
FAULTS = [
    ("README.md", "reference.md#", "missing.md#", "README.md:2: the link docs/missing.md#the-names leads to no file"),
    ("README.md", "#the-names", "#other", "README.md:2: the link docs/reference.md#other leads to no heading"),
    ("README.md", "build(1)", "build(given)", "README.md:6:"),
    ("README.md", "nn::build(given)", "nn::build(absent)", "README.md:10:"),
    ("README.md", "2 * nn", "2.5 * nn", "README.md:14:"),
    ("docs/reference.md", "| `TORSHQ_VERSION` | |", "", "it lacks TORSHQ_VERSION"),
    ("docs/reference.md", "`red`", "red", "it lacks Colour::red"),
    ("docs/reference.md", "`size<T>()`, ", "", "it lacks Widget::size"),
    ("docs/reference.md", "`hook()`, ", "\n`hook()`\n`Widget` ", "it lacks Widget::hook"),
    ("docs/reference.md", ", `inherited()`", "", "it lacks Widget::inherited"),
    ("docs/reference.md", "`weight`", "", "it lacks Part::weight"),
    ("docs/reference.md", "`build(count)`", "`internal()`", "internal is not a public name"),
    ("src/torshq.hpp", "namespace nn {", "namespace nn { using Added = int;", "it lacks Added"),
]


def check(files: dict[str, str]) -> subprocess.CompletedProcess[str]:
    with tempfile.TemporaryDirectory() as root:
        for name, text in files.items():
            Path(root, name).parent.mkdir(parents=True, exist_ok=True)
            Path(root, name).write_text(text)
        command = [sys.executable, str(Path(__file__).with_name("check.py")), root]
        return subprocess.run(command, capture_output=True, text=True, check=False)


class CheckTest(unittest.TestCase):
    def test_a_correct_manual_passes(self) -> None:
        result = check(PROJECT)
        self.assertEqual((result.returncode, result.stdout), (0, "pages: 2, samples: 3, problems: 0\n"), result.stderr)

    def test_each_fault_is_reported(self) -> None:
        for name, old, new, report in FAULTS:
            with self.subTest(report):
                result = check({**PROJECT, name: PROJECT[name].replace(old, new)})
                self.assertEqual(result.returncode, 1)
                self.assertIn(report, result.stderr)


if __name__ == "__main__":
    unittest.main()
