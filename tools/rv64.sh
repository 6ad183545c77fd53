#!/usr/bin/env bash
# Run this checkout on an emulated riscv64 machine. Each command first sets the machine up, once, and cross-builds
# the extension in place, beside the host's.
#   test [CPU] [PYTEST ARGS]   the tests; with no arguments, the main ones of the kernels that this CPU would use
#   python [CPU] ARGS          Python, with the checkout on its path
#   count [CPU] ARGS           the same on one thread, counting instructions as rv64-env.sh describes
#   wheel FOLDER               cross-build a wheel there, and nothing in place
#   build                      only set up and build
# CPU: --vlen 128|256|512|1024 (default 256), --no-v, --ext zvfh,zvfbfmin,zvfbfwma, --aligned
set -euo pipefail
checkout=$(dirname "$(dirname "$(realpath "$0")")")
machine=$checkout/tools/rv64-env.sh

# The emulated Python, with the cross compiler and the build's requirements.
builder() {
  local requirements
  "$machine" setup
  requirements=$("$machine" root)/opt/build-requirements
  [[ -d $requirements/pybind11 ]] || python3 -m pip -q install --target "$requirements" pybind11
  CXX="$machine cxx" PYTHONPATH=$requirements "$machine" python "$@"
}

build() (
  cd "$checkout"
  local stamp=build/rv64.stamp sources
  sources=$(find setup.py csrc -type f -print0 | sort -z | xargs -0 cat | cksum)$("$machine" root)${CXXFLAGS:-}
  [[ $(cat $stamp 2>/dev/null) == "$sources" ]] && compgen -G 'dnnl_torch/_C.*riscv64*' >/dev/null && exit
  builder setup.py -q build_ext --inplace
  echo "$sources" >$stamp
)

verb=${1:-}
[[ $verb =~ ^(test|python|count|wheel|build)$ ]] || { sed -n '2,9s/^# //p' "$0" >&2; exit 2; }
shift
if [[ $verb == wheel ]]; then
  folder=$(realpath -m "${1:?wheel takes a folder}")
  cd "$checkout"
  builder -c 'import sys, setuptools.build_meta as backend; print(backend.build_wheel(sys.argv.pop()))' "$folder"
  exit
fi
cpu=() family=rvv
while :; do case ${1:-} in
  --vlen | --ext) cpu+=("$1" "${2:-}"); shift; shift || true ;;
  --aligned) cpu+=("$1"); shift ;;
  --no-v) cpu+=("$1"); family=portable; shift ;;
  *) break ;;
esac; done

build >&2
export PYTHONPATH=$checkout${PYTHONPATH:+:$PYTHONPATH}
case $verb in
  python) exec "$machine" python "${cpu[@]}" "$@" ;;
  count) exec "$machine" count "${cpu[@]}" python "$@" ;;
  test) # Hypothesis starts by parsing every module that is loaded, which takes minutes here.
    (($#)) || set -- "$checkout"/tests/test_{cpu_{products,tiles,w4a8,formats},grouped_gemm,matmul,moe,moe_lora}.py \
      "$checkout"/tests/test_{eltwise,binary,chains,reorder,rms_norm,route,attend,attend_prompt,rotate}.py \
      -m 'not slow and not hypothesis' --assert=plain -k "$family-cpu"
    exec "$machine" python "${cpu[@]}" -m pytest -q -p no:cacheprovider "$@" ;;
esac
