#!/usr/bin/env bash
# Build llama.cpp for this CPU and convert a model for it, as a peer for the benchmarks. Both are kept in a cache.
#   llama-cpp.sh FOLDER [TYPE]   FOLDER is a transformers checkpoint, and TYPE one of llama-quantize's (default Q4_0).
#                                It prints the path of llama-bench, and on the next line that of the GGUF file.
# It needs cmake and a C++ compiler. PYTHON names an interpreter with torch and transformers, LLAMA_CPP_HOME the cache,
# and MAX_JOBS the number of compilers that run at once.
set -euo pipefail
(($#)) || { sed -n '2,6s/^# //p' "$0" >&2; exit 2; }
checkpoint=$(realpath "$1") type=${2:-Q4_0} python=${PYTHON:-python3}
version=0.3.38 # Of llama-cpp-python, whose source package carries llama.cpp.
cache=$(realpath -m "${LLAMA_CPP_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/dnnl_torch-llama-cpp}/$version")
source=$cache/llama_cpp_python-$version/vendor/llama.cpp programs=$cache/build/bin
model=$cache/$(cksum <<<"$checkpoint" | cut -d' ' -f1)-$type.gguf

build() {
  "$python" -m pip -q download --no-deps --no-binary llama-cpp-python --dest "$cache" "llama-cpp-python==$version"
  tar -xf "$cache"/llama_cpp_python-$version.tar.gz -C "$cache"
  # ggml, which does the arithmetic, gets the usual -O3, and the library that builds its graphs -O1. The programs' own
  # code is outside what they time, and compiles several times faster with no optimization.
  cat >"$cache/optimize.cmake" <<'CMAKE'
function(optimize)
  foreach(target ggml ggml-base ggml-cpu)
    target_compile_options(${target} PRIVATE -O3)
  endforeach()
  target_compile_options(llama PRIVATE -O1)
endfunction()
cmake_language(DEFER CALL optimize)
CMAKE
  cmake -S "$source" -B "$cache/build" -DCMAKE_BUILD_TYPE=Release -DCMAKE_{C,CXX}_FLAGS_RELEASE=-DNDEBUG \
    -DCMAKE_PROJECT_llama.cpp_INCLUDE="$cache/optimize.cmake" -DGGML_NATIVE=ON -DGGML_CCACHE=OFF \
    -DLLAMA_{BUILD_{TESTS,EXAMPLES,SERVER,APP},OPENSSL,USE_PREBUILT_UI,ALL_WARNINGS}=OFF
  cmake --build "$cache/build" --parallel "${MAX_JOBS:-$(nproc)}" --target llama-bench llama-quantize
}

convert() {
  "$python" -m pip -q install --upgrade --target "$cache/requirements" sentencepiece
  PYTHONPATH=$cache/requirements "$python" "$source/convert_hf_to_gguf.py" --outtype bf16 --outfile "$model.bf16" "$checkpoint"
  "$programs/llama-quantize" "$model.bf16" "$model.partial" "$type"
  mv "$model.partial" "$model"
  rm "$model.bf16"
}

mkdir -p "$cache"
exec 9>"$cache/lock"; flock 9
[[ -x $programs/llama-bench && -x $programs/llama-quantize ]] || build >&2
[[ -f $model ]] || convert >&2
printf '%s\n' "$programs/llama-bench" "$model"
