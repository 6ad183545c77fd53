#!/usr/bin/env bash
# Run the tests of the C++ kernels under AddressSanitizer and UBSan, which come with g++. Arguments go to pytest.
# It builds in build/sanitized, so the checkout's own extension stays as it is. PYTHON names the interpreter.
set -euo pipefail
cd "$(dirname "$(realpath "$0")")/.."
python=$("${PYTHON:-python3}" -c 'import sys; print(sys.executable)')
copy=build/sanitized

mkdir -p $copy
find $copy -mindepth 1 -maxdepth 1 ! -name build -exec rm -rf {} +
cp -a benchmarks csrc dnnl_torch tests tools triton_kernels LICENSE README.md pyproject.toml setup.py $copy
cd $copy
rm -f dnnl_torch/_C.*

# Scopes are not tracked: that keeps each vector of an inlined kernel in memory, and takes minutes to compile.
sanitizers="-fsanitize=address,undefined -fno-sanitize-address-use-after-scope -fno-sanitize-recover=all"
CXX=g++ CXXFLAGS="$sanitizers -O1 -g1 -w" "$python" setup.py -q build_ext --inplace

(($#)) || set -- -n 2 -k 'avx512-cpu or avx2-cpu or portable-cpu'
unset ONEDNN_LIB # It is loaded with a libc of its own, which cannot free what the sanitizer allocates.
# Python links neither library, and the sanitizer must meet C++'s exceptions before anything throws one.
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 UBSAN_OPTIONS=print_stacktrace=1 \
  exec "$python" -m pytest -q --capture=sys "$@"
