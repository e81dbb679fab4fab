# Sourced by each script in stages/, which then runs alone as `bash .ci/stages/NAME.sh [pytest arguments]`.
#   start_engine N [vllm flags]   engine N (0-9); put TINY=1, LEASE=12 or ENGINE_STATE_URI=... before the call
#   start_redis                   sets $redis_uri
#   wait_for_engines              until all answer; sets REAL_ENGINE_URLS, in the order they were started
#   run_tests FILE...
# $scratch is an empty folder. Whatever was started is stopped when the stage ends, however it ends.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/../scripts/venv.sh"
cd "$root"
use_venv dev

lab=${LAB_SCRIPT:-$root/../shared/vllm-cpu/lab}
lab_home=${VLLM_LAB:-${XDG_CACHE_HOME:-$HOME/.cache}/vllm-lab}
[ -x "$lab_home/venv/bin/pd-router" ] || "$lab" install "$root"
# Only the AVX2 kernels are built. They also run on a CPU with AVX-512, where vLLM looks for them under other names.
for kernels in "$lab_home"/venv/lib/*/site-packages/vllm/_C_AVX2.abi3.so; do
  for name in "${kernels%_AVX2.*}"{,_AVX512}.abi3.so; do
    [ ! -e "$kernels" ] || [ -e "$name" ] || ln -s "$kernels" "$name"
  done
done

pytest_arguments=("$@")
scratch=$(mktemp -d)
engines=()
redis_pid=

start_engine() {
  engines+=("$1")
  PYTHONPATH=$root "$lab" start "$@"
}

start_redis() {
  redis-server --bind 127.0.0.1 --port 16379 --save '' --dir "$scratch" >"$scratch/redis.log" &
  redis_pid=$!
  redis_uri=redis://127.0.0.1:16379/0
}

wait_for_engines() {
  "$lab" wait "${engines[@]}"
  export REAL_ENGINE_URLS=
  for n in "${engines[@]}"; do REAL_ENGINE_URLS+="http://127.0.0.1:$((18100 + n)) "; done
}

run_tests() {
  REAL_NO_SKIPS=1 python -m pytest -q -rfEs --capture=tee-sys --disable-warnings --durations=5 "$@" "${pytest_arguments[@]}"
}

stop_all() {
  local status=$?
  trap '' INT TERM
  for n in "${engines[@]}"; do
    [ $status -eq 0 ] || tail -v -n 15 "$lab_home/engine$n.log" | cut -c-300 || true
    "$lab" stop "$n" || true
  done
  [ -z "$redis_pid" ] || kill "$redis_pid" || true
  rm -rf "$scratch"
}
trap stop_all EXIT
trap 'exit 130' INT TERM
