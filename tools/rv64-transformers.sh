#!/usr/bin/env bash
# Put transformers in /opt/transformers of the riscv64 root, once. Debian has all that it needs but a new enough regex.
set -euo pipefail
machine=$(dirname "$(realpath "$0")")/rv64-env.sh
"$machine" setup
root=$("$machine" root)
folder=$root/opt/transformers regex=regex==2025.11.3
[[ -f $folder/.ready ]] && exit

python3 -m pip -q install --upgrade --no-deps --no-compile --target "$folder" transformers==5.17.0 $regex
python3 -m pip -q download --no-deps --no-binary regex --dest "$folder/sources" $regex
tar -xf "$folder"/sources/regex-*.tar.gz -C "$folder/sources"
rm -f "$folder"/regex/_regex.*.so
"$machine" cxx -x c -w -shared -fPIC -I"$root/usr/include/$(readlink "$root/usr/bin/python3")" \
  -o "$folder/regex/_regex.so" "$folder"/sources/regex-*/src/*.c
touch "$folder/.ready"
