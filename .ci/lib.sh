# Shared by tests/run and the CI steps. Sourcing it moves to the repository's root.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
root=$PWD
jobs=$(getconf _NPROCESSORS_ONLN)
build=${TORSHQ_BUILD_DIR:-build/suite}
cache=${XDG_CACHE_HOME:-$HOME/.cache}/torshq

if [[ -n ${TORSHQ_OBJECTS:-} ]]; then export CMAKE_CXX_COMPILER_LAUNCHER=$root/.ci/compile-once; fi

die() {
  echo "$*" >&2
  exit 1
}

have() { command -v "$1" >/dev/null; }

as_root() {
  if [[ $EUID == 0 ]]; then "$@"; else sudo "$@"; fi
}

# need_packages NAME...: installs those of these Debian packages that are missing.
need_packages() {
  have apt-get || die "There is no apt-get here. Please install the equivalent of: $*"
  local name missing=()
  for name in "$@"; do
    [[ $(dpkg-query -W -f='${db:Status-Status}' "$name" 2>/dev/null) == installed* ]] || missing+=("$name")
  done
  ((${#missing[@]} > 0)) || return 0
  echo "Installing ${missing[*]}"
  (
    flock 9 # steps run side by side, and apt-get update does not wait for its turn
    as_root apt-get -qq update
    as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 install --no-install-recommends \
      "${missing[@]}" >/dev/null
  ) 9<"$root/.ci/lib.sh"
}

# need_command COMMAND [PACKAGE]: installs the package unless the command is there, from wherever it came.
need_command() { have "$1" || need_packages "${2:-$1}"; }

# need_clang_runtime NAME: Clang, with the library of this sanitizer or of the fuzzer.
need_clang_runtime() {
  need_command clang++ clang
  ls "$(clang++ -print-runtime-dir)/libclang_rt.$1"* &>/dev/null || need_packages libclang-rt-dev
}

# need_python [NAME...]: puts a cached Python environment first on the PATH. It holds these packages of
# .ci/requirements.txt, or all of them. TORSHQ_PYTHON_ENV names an environment to use as it is instead.
need_python() {
  local environment=${TORSHQ_PYTHON_ENV:-$cache/python}
  if [[ -z ${TORSHQ_PYTHON_ENV:-} ]]; then
    local pip=("$environment/bin/python" -m pip --quiet --disable-pip-version-check)
    if ! "${pip[@]}" --version &>/dev/null; then
      python3 -c 'import ensurepip' 2>/dev/null || need_packages python3 python3-venv
      python3 -m venv --clear "$environment"
    fi
    (($# > 0)) || set -- $(sed -n '/# alone/d; s/==.*//p' .ci/requirements.txt)
    if [[ " $* " == *" torch "* ]] && ! "${pip[@]}" show torch &>/dev/null; then
      # The CPU build is a tenth of the size, but not every index has it.
      "${pip[@]}" install --no-compile "$(grep '^torch==' .ci/requirements.txt)+cpu" 2>/dev/null || echo "Taking the full PyTorch"
    fi
    "${pip[@]}" install --no-compile --constraint .ci/requirements.txt "$@"
  fi
  export PATH=$environment/bin:$PATH
}

# need_python_alone NAME: after need_python, a package without its dependencies. OpenVINO's would send usage statistics.
need_python_alone() {
  [[ -n ${TORSHQ_PYTHON_ENV:-} ]] ||
    python -m pip --quiet --disable-pip-version-check install --no-compile --no-deps --constraint .ci/requirements.txt "$1"
}

# sources PATTERN...: the files of the checkout that match, less the generated ones, each ending in a NUL.
sources() {
  # Git 2.39 misreads exclusions when all the patterns share a folder, so one more is given that matches nothing.
  git ls-files -z --cached --others --exclude-standard -- .nothing "$@" ':!/torshq.hpp' ':!/torshq_cuda.cu' \
    ':!/tests/release/files/'
}

# build_targets [TARGET...]: builds these targets of tests/CMakeLists.txt, or all, in the folder $build. The steps share
# it, so that nothing is compiled twice.
build_targets() {
  need_command "${CXX:-c++}" g++
  need_command cmake
  need_doctest
  if have ninja; then export CMAKE_GENERATOR=${CMAKE_GENERATOR:-Ninja}; else need_command make; fi
  cmake -S . -B "$build" -DTORSHQ_BUILD_TESTS=ON -DTORSHQ_TEST_AMALGAMATED="${amalgamated:-ON}" \
    -DTORSHQ_TEST_PRECOMPILED=ON -DTORSHQ_DOCTEST_DIR="$doctest_dir"
  cmake --build "$build" --parallel "$jobs" ${1:+--target "$@"}
}

# Once the target torshq_sources is built: the folder of the single header, and the archive of its implementation.
header_dir=$build/tests/amalgamated
implementation=$build/tests/libtorshq_sources.a

# Compiles $whole_object, unless it is newer than the header: tests/portability/replay.cpp with all of the
# implementation but ONNX, in one file at -O2, as the release's first command had it. It takes minutes, so steps share it.
whole_object=$build/whole.o
build_whole_object() {
  [[ $whole_object -nt $header_dir/torshq.hpp ]] ||
    c++ -std=c++17 -O2 -pthread -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Werror -DTORSHQ_NO_ONNX -I"$header_dir" \
      -DTORSHQ_IMPLEMENTATION -DCnn=ReplayedCnn -c tests/portability/replay.cpp -o "$whole_object"
}

# The folders of tests/ that TORSHQ_TEST_DEVICE moves to another device.
folders_with_devices() { (cd "$root/tests" && grep -l 'test_device()' -- */*_test.cpp | cut -d/ -f1 | sort -u); }

# Sets doctest_dir to the folder that holds doctest/doctest.h, or to nothing if the compiler finds that by itself.
need_doctest() {
  doctest_dir=
  "${CXX:-c++}" -E -x c++ - <<<'#include <doctest/doctest.h>' &>/dev/null && return
  doctest_dir=$root/build/doctest/usr/include
  [[ -f $doctest_dir/doctest/doctest.h ]] && return
  mkdir -p "$doctest_dir/doctest"
  (cd build/doctest && unpack_debian_doctest) || (cd "$doctest_dir/doctest" && download_doctest) ||
    die "Could not get doctest. Please install it, or put doctest.h in $doctest_dir/doctest"
}

# Needs no root, unless the package lists have never been fetched.
unpack_debian_doctest() {
  have apt-get || return
  echo "Unpacking the system's doctest package into build/"
  apt-get -qq download doctest-dev 2>/dev/null ||
    { [[ $EUID == 0 ]] && apt-get -qq update && apt-get -qq download doctest-dev; } || return
  dpkg -x doctest-dev_*.deb .
}

download_doctest() {
  local url=${TORSHQ_DOCTEST_URL:-https://raw.githubusercontent.com/doctest/doctest/v2.4.11/doctest/doctest.h}
  local sha256=44faa038e9c3f9728efbda143748d01124ea0a27f4bf78f35a15d8fab2e039fb
  echo "Downloading $url"
  echo "file(DOWNLOAD \"$url\" \"$PWD/download\" EXPECTED_HASH SHA256=$sha256)" >download.cmake
  cmake -P download.cmake && mv download doctest.h
}
