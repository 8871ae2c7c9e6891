"""Runs amalgamate.py on small source trees, and a compiler on what it makes."""

import os
import runpy
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

SCRIPT = Path(__file__).resolve().parents[2] / "amalgamate.py"
COMPILER = os.environ.get("CXX", "c++")

SOURCES = {
    "torshq.hpp": '// Use.\n#pragma once\n#define TORSHQ_VERSION 7\n#include "onnx/load.hpp"\n#include "base/a.hpp"\n',
    "base/a.hpp": "#pragma once\n#include <cstdint>\nstruct A { int max() const { return 1; } };\nint answer();\n",
    "base/a.cpp": '#include "base/a.hpp"\n#include "base/inner.hpp"\nint answer() { return Inner::kValue; }\n',
    "base/inner.hpp": "#pragma once\nstruct Inner { static constexpr int kValue = 42; };\n",
    "base/unused.hpp": "#pragma once\nstruct Unused {};\n",
    "cpu/isa/each.inc": "".join(
        f"namespace {isa} {{\n#define TORSHQ_LANES {lanes}\n#include TORSHQ_KERNEL_TEXT\n#undef TORSHQ_LANES\n}}\n"
        for isa, lanes in (("narrow", 1), ("wide", 8))
    )
    + "#undef TORSHQ_KERNEL_TEXT\n",
    "cpu/x.inc": "#include <vector>\nint lanes() { return int(std::vector<int>(TORSHQ_LANES).size()); }\n",
    "cpu/y.inc": "int twice() { return 2 * lanes(); }\n",
    "cpu/x.cpp": "".join(f'#define TORSHQ_KERNEL_TEXT "cpu/{x}.inc"\n#include "cpu/isa/each.inc"\n' for x in "xy"),
    "cuda/gpu.cu": '#include "base/a.hpp"\nint on_gpu() { return answer() + A().max(); }\n',
    "onnx/load.hpp": '#pragma once\n#include "base/a.hpp"\nint load_onnx(A);\n',
    "onnx/load.cpp": '#include "onnx/load.hpp"\nint load_onnx(A) { return 5; }\n',
}
IMPLEMENTATION = '#define TORSHQ_IMPLEMENTATION\n#include "torshq.hpp"\n'
# A derivative in each of its forms. None would link without the tape.
OPS = {
    "ops/op.hpp": """#pragma once
struct Derivation {};
using At = int;
int tape();
struct Op { virtual int lower() const; virtual void derive(Derivation& step) const; };
struct Apart : Op {
  void derive(Derivation& step) const override;
};
struct Within : Op {
  void derive(Derivation& step) const override { tape(); }
  int lower() const override { return 3; }
};
""",
    "ops/op.cpp": """#include "ops/op.hpp"
int Op::lower() const { return 2; }
void Op::derive(Derivation&) const {}
static int helper() { return 1; }
void Apart::derive(Derivation& step) const {
  if (helper() == '}') { tape(); }  // }
}
int (*rule)(At) = [](At d) { int a = d, b = tape(); return a + b; };
""",
    "autograd/tape.cpp": "int tape() { return 10; }\n",
}


class AmalgamateTest(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.root = Path(folder.name)
        self.write(SOURCES)

    def write(self, sources):
        for name, text in sources.items():
            path = self.root / "src" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)

    def amalgamate(self, *options):
        command = [sys.executable, SCRIPT, "--src", self.root / "src", "--out", self.root, *options]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    def header(self):
        result = self.amalgamate()
        self.assertEqual((result.returncode, result.stderr), (0, ""))
        return (self.root / "torshq.hpp").read_text()

    def run_program(self, text, *more):
        self.header()
        (self.root / "app.cpp").write_text(text)
        subprocess.run([COMPILER, "-std=c++17", "-Werror", "app.cpp", *more, "-o", "app"], cwd=self.root, check=True)
        return subprocess.run([self.root / "app"], check=False).returncode

    def assert_refused(self, sources, message):
        self.write(sources)
        self.amalgamate()
        result = self.amalgamate("--check")
        self.assertEqual(result.returncode, 1)
        self.assertIn(message, result.stderr)

    def test_declarations_then_implementation_in_one_file(self):
        main = "int main() { Unused{}; return answer() + load_onnx({}) + TORSHQ_VERSION; }"
        self.assertEqual(self.run_program('#include "torshq.hpp"\n' + IMPLEMENTATION * 2 + main), 54)

    def test_declarations_hold_nothing_internal(self):
        self.assertEqual(self.run_program('#include "torshq.hpp"\nenum Inner { k = 3 };\nint main() { return k; }'), 3)

    def test_kernel_text_is_pasted_for_each_isa_behind_its_standard_headers(self):
        self.assertEqual(
            self.run_program(IMPLEMENTATION + "int main() { return wide::twice() + narrow::lanes(); }"), 17
        )

    def test_onnx_can_be_left_out_and_what_it_included_stays(self):
        program = IMPLEMENTATION + "const int load_onnx = 9;\nint main() { return load_onnx + A().max(); }"
        self.assertEqual(self.run_program(program, "-DTORSHQ_NO_ONNX"), 10)

    def test_runtime_only_leaves_out_derivatives_and_the_upper_layers(self):
        self.write(OPS)
        program = IMPLEMENTATION + "int main() { return Apart().lower() * Within().lower() + (rule ? rule(1) : 0); }"
        self.assertEqual(self.run_program(program), 17)
        program += "\nstruct load_onnx {};\nload_onnx unrelated;"
        self.assertEqual(self.run_program(program, "-DTORSHQ_RUNTIME_ONLY", "-Wall"), 6)

    def test_header_of_an_omitted_layer_stays_if_a_kept_file_includes_it(self):
        self.write({"ops/losses/k.hpp": "enum { kKept = 4 };\n", "ops/a.cpp": '#include "ops/losses/k.hpp"\n'})
        self.assertEqual(self.run_program(IMPLEMENTATION + "int main() { return kKept; }", "-DTORSHQ_RUNTIME_ONLY"), 4)

    def test_parts_and_groups_hold_each_source_once(self):
        layers = ("base", "ops", "nn", "onnx")
        self.write({f"{layer}/{n}.cpp": f"int source_{layer}{n};\n" for layer in layers for n in range(9)})
        self.header()

        def sources(*macros):
            command = [COMPILER, "-E", "-x", "c++", "torshq.hpp", "-DTORSHQ_IMPLEMENTATION", *macros]
            return [word for word in subprocess.check_output(command, cwd=self.root).split() if word[:7] == b"source_"]

        whole = sorted(sources())
        self.assertEqual(len(whole), 36)
        groups = [[f"-DTORSHQ_GROUP=TORSHQ_{group}"] for group in ("LOOPS", "OPS", "TOOLS", "ONNX")]
        for count, choices in ((1, groups), (2, groups), (3, [[]]), (4, [[]])):
            cuts = [[f"-DTORSHQ_PARTS={count}", f"-DTORSHQ_PART={part + 1}"] for part in range(count)]
            parts = [sources(*group, *cut) for group in choices for cut in cuts]
            self.assertEqual(sorted(word for part in parts for word in part), whole)
            self.assertTrue(all(parts[-count:]))

    def test_part_or_group_that_does_not_exist_is_refused(self):
        self.header()
        for macros in ("PARTS=2", "PART=1", "PARTS=2 PART=0", "PARTS=2 PART=3", "PARTS=65 PART=1", "GROUP=LOOPS"):
            flags = [f"-DTORSHQ_{macro}" for macro in ("IMPLEMENTATION", *macros.split())]
            command = [COMPILER, "-E", "-x", "c++", "torshq.hpp", *flags]
            result = subprocess.run(command, cwd=self.root, capture_output=True, text=True, check=False)
            self.assertRegex(result.stderr, "error.*TORSHQ_(PART|GROUP)", macros)

    def test_tables_name_only_what_src_has(self):
        script = runpy.run_path(str(SCRIPT))
        names = script["Tree"](SCRIPT.parent / "src").files
        paths = [path for table in ("OMITTED_UNDER", "GROUPS") for row in script[table].values() for path in row]
        self.assertEqual([path for path in paths if not any(script["is_among"](name, [path]) for name in names)], [])

    def test_cuda_file_links_with_the_implementation(self):
        program = IMPLEMENTATION + "int on_gpu();\nint main() { return on_gpu(); }"
        self.assertEqual(self.run_program(program, "-x", "c++", "torshq_cuda.cu"), 43)
        self.assertNotIn("on_gpu", self.header())

    def test_host_macros_are_set_aside_and_given_back(self):
        program = "#include <vector>\n#define max(a, b) 11\n" + IMPLEMENTATION + "int main() { return max(1, 2); }"
        self.assertEqual(self.run_program(program), 11)

    def test_literals_and_comments_are_left_alone(self):
        text = 'const char* kText = R"x(\n#include "gone.hpp"\n\n\n\n#define N 1\n)x";\n/*\n#include <set>\n*/\n'
        self.write({"base/text.cpp": "int n = 1'000; char quote = '\"';\n" + text})
        self.assertIn(text, self.header())

    def test_conditional_system_include_stays_in_its_condition(self):
        text = "#ifdef __sun\n#include <sys/procset.h>\n#endif\n"
        self.write({"base/os.cpp": text})
        self.assertEqual(self.header().count("procset"), 1)
        self.assertIn(text, self.header())

    def test_check_passes_only_while_nothing_drifts(self):
        self.assertEqual(self.amalgamate("--check").returncode, 1)
        before = self.header()
        self.assertEqual(self.amalgamate("--check").returncode, 0)
        self.write({"cpu/y.inc": "int twice();\n"})
        self.assertIn("torshq.hpp differs", self.amalgamate("--check").stderr)
        self.assertEqual((self.root / "torshq.hpp").read_text(), before)

    def test_include_that_points_up_is_refused(self):
        self.assert_refused({"base/b.cpp": '\n#include "onnx/load.hpp"\n'}, "src/base/b.cpp:2: base may not include")

    def test_back_ends_may_not_include_each_other(self):
        self.assert_refused({"cpu/c.hpp": "", "cuda/d.cu": '#include "cpu/c.hpp"\n'}, "cuda may not include cpu/c.hpp")

    def test_leaked_macro_is_refused(self):
        self.write({"base/b.cpp": "#define SQUARE(x) x * x\n#undef SQUARE\n"})
        self.header()
        self.assert_refused({"base/b.cpp": "#define SQUARE(x) x * x\n"}, "SQUARE would leak")

    def test_helper_in_the_public_namespace_is_refused(self):
        helper = "namespace {\nstruct Step {};\n}  // namespace\n"
        self.write({"base/b.cpp": f"namespace torshq::detail {{\n{helper}}}  // namespace torshq::detail\n"})
        self.header()
        exposed = f"namespace torshq {{\n{helper}}}  // namespace torshq\n"
        self.assert_refused({"base/b.cpp": exposed}, "src/base/b.cpp:2: users would see these names")

    def test_heavy_public_include_is_refused(self):
        self.assert_refused({"onnx/load.hpp": "#include <regex>\n"}, "src/onnx/load.hpp:1: <regex> is too heavy")

    def test_missing_include_is_refused(self):
        self.assert_refused({"base/b.cpp": '#include "a.hpp"\n'}, "src/base/b.cpp:1: a.hpp is no file")

    def test_fragment_that_includes_itself_is_refused(self):
        self.assert_refused({"cpu/y.inc": '#include "cpu/y.inc"\n'}, "cpu/y.inc includes itself")

    def test_file_outside_the_layers_is_refused(self):
        self.assert_refused({"misc/b.cpp": ""}, "src/misc/b.cpp lies in no layer")


if __name__ == "__main__":
    unittest.main()
