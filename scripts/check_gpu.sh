#!/usr/bin/env bash
# Builds the package for this machine's GPU, times it, and tests it there. It downloads nothing and leaves the Python
# environment as it is. docs/kernels.md lists what that must hold.
#
#   scripts/check_gpu.sh [build] [check] [bench] [test] [memcheck] [initcheck] [racecheck] [-- options of `pft3a bench`]
#
# Without stages it runs all seven. The later ones use what `build` left in build/gpu. DEVICE=cpu tries the script
# itself on a machine with no GPU.
set -euo pipefail
all_stages=(build check bench test memcheck initcheck racecheck)
root=$(cd "$(dirname "$0")/.." && pwd)
python=$("${PYTHON:-python3}" -c 'import sys; print(sys.executable)')
site=$root/build/gpu
tests=$root/python_tests
paths=$tests/emulation/test_cuda_paths.py
pytest=("$python" -m pytest -p support.gpu_selection -p no:cacheprovider -q)
export DEVICE=${DEVICE:-cuda} PYTHONPATH=$site:$tests${PYTHONPATH:+:$PYTHONPATH}
export PATH=$site/bin:$(dirname "$python"):$PATH:${CUDA_HOME:-/usr/local/cuda}/bin

# Without this, the GPU tests would skip or fall back on the reference, and every stage would seem to pass.
require_kernels() {
  [ -d "$site/pft3a_fast" ] || { echo "run the build stage first" >&2; exit 1; }
  [ "$DEVICE" = cpu ] || "$python" - <<'PYTHON'
import sys, pft3a_fast
gpus = pft3a_fast.build_info()["gpus"]
if set(gpus.values()) != {"usable"}:
    sys.exit(f"the CUDA kernels cannot run here: {gpus or 'torch sees no GPU'}")
PYTHON
}

stage_build() {
  rm -rf "$site"
  PFT3A_CUDA=on TORCH_CUDA_ARCH_LIST=${ARCHITECTURE:-} \
    "$python" -m pip install --no-index --no-build-isolation --no-deps --target "$site" "$root"
}

stage_check() { "$python" -m pft3a_fast info --check "$DEVICE"; }

# The objective and the adapter come first in it.
stage_bench() { "$python" -m pft3a_fast bench --device "$DEVICE" "$@"; }

# Hopper's eigensolver has a path of its own, so the second run takes the one that other cards do.
stage_test() { "${pytest[@]}" "$tests" && PFT3A_CUDA_CLUSTERS=0 "${pytest[@]}" "$paths"; }

# The self-check runs every kernel. Without torch's cache each tensor is an allocation of its own, whose ends show.
sanitize() {
  local option=${2:---tool}
  if [ "$DEVICE" = cpu ] || ! grep -q -e "${option%=*}" < <(compute-sanitizer --help 2>/dev/null); then
    echo "skipped: it needs a GPU, and a compute-sanitizer that can do $*"
    skipped+=("$1")
    return
  fi
  local sanitizer=(env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$@" --error-exitcode 1
                   --kernel-name kns=pft3a)
  "${sanitizer[@]}" "$python" -m pft3a_fast info --check "$DEVICE" &&
    "${sanitizer[@]}" "${pytest[@]}" "$paths" -m "not not_emulated"
}

stage_memcheck() { sanitize memcheck; }

# Shared memory only: torch's own kernels are not watched, so their writes to global memory would go unseen.
stage_initcheck() { sanitize initcheck --initcheck-address-space=shared; }

stage_racecheck() { sanitize racecheck; }

stages=()
while [ $# -gt 0 ] && [ "$1" != -- ]; do
  declare -F "stage_$1" >/dev/null || { echo "a stage must be one of ${all_stages[*]}, got '$1'" >&2; exit 2; }
  stages+=("$1")
  shift
done
[ $# -eq 0 ] || shift
[ ${#stages[@]} -gt 0 ] || stages=("${all_stages[@]}")

# In the project's root, the source directory would shadow the built package.
mkdir -p "$root/build"
cd "$root/build"
failed=() skipped=()
for stage in "${stages[@]}"; do
  echo "==== $stage"
  if [ "$stage" = build ]; then
    stage_build || exit
  else
    require_kernels
    "stage_$stage" "$@" || failed+=("$stage")
  fi
done
echo "==== failed: ${failed[*]:-none}; skipped: ${skipped[*]:-none}"
[ ${#failed[@]} -eq 0 ]
