#!/usr/bin/env bash
# Check the builds that the usual compiler does not make, on x86-64 Debian 12. Each installs what it needs with apt, and
# builds in a folder of build/, so the checkout's own extension stays as it is. With no argument, both run.
#   gcc11     build with GCC 11, the default of Ubuntu 22.04 and RHEL 9, and test the products and the tiled moves
#   aarch64   cross-build for aarch64, and run tools/aarch64-check.cpp on those objects under qemu
# PYTHON names an interpreter that has the project's build and test requirements.
set -euo pipefail
cd "$(dirname "$(realpath "$0")")/.."
python=$("${PYTHON:-python3}" -c 'import sys; print(sys.executable)')

install() {
  [[ $(dpkg-query -Wf '${db:Status-Status}\n' "$@" 2>&1 | sort -u) == installed ]] && return
  local sudo=; ((EUID == 0)) || sudo=sudo
  $sudo apt-get -qq update
  $sudo env DEBIAN_FRONTEND=noninteractive apt-get -qq install --no-install-recommends "$@" >/dev/null
}

build_in() { # FOLDER COMPILER: builds a copy of the checkout, and enters it
  mkdir -p "$1"
  find "$1" -mindepth 1 -maxdepth 1 ! -name build -exec rm -rf {} +
  cp -a benchmarks csrc dnnl_torch tests tools triton_kernels LICENSE README.md pyproject.toml setup.py "$1"
  cd "$1"
  rm -f dnnl_torch/_C.*
  CXX=$2 CXXFLAGS=-Werror "$python" setup.py -q build_ext --inplace
}

check_gcc11() (
  install g++-11
  build_in build/gcc11 g++-11
  PYTHONPATH=$PWD "$python" -m pytest -q -m 'not slow' tests/test_cpu_{products,tiles}.py
)

check_aarch64() (
  install g++-aarch64-linux-gnu qemu-user
  build_in build/aarch64 aarch64-linux-gnu-g++
  mapfile -t objects < <(find csrc -name '*.cpp' ! -name bindings.cpp ! -name module.cpp |
    while read -r source; do echo build/temp*/*/"${source%.cpp}.o"; done)
  aarch64-linux-gnu-g++ -std=c++17 -Icsrc -Wall -Wextra -Werror tools/aarch64-check.cpp "${objects[@]}" -fopenmp -o check
  qemu-aarch64 -L /usr/aarch64-linux-gnu ./check
)

(($#)) || set -- gcc11 aarch64
for name; do
  [[ $(type -t "check_$name") ]] || { sed -n '2,6s/^# //p' "$0" >&2; exit 2; }
  "check_$name"
done
