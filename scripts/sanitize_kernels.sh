#!/usr/bin/env bash
# Runs the kernels' tests on an NVIDIA GPU under each tool of compute-sanitizer: scripts/sanitize_kernels.sh LOG_FOLDER
set -euo pipefail
logs=$(realpath -m "${1:?name a folder for the logs}")
cd "$(dirname "$0")/../tests/kernels"
mkdir -p "$logs"

python -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "this needs an NVIDIA GPU")'
# First as they are, which fills Triton's cache: the sanitized runs then compile nothing.
python -m pytest -q -n 12 test_graphs.py test_integration.py test_ops.py test_router.py

# sanitize TOOL NAME PYTEST_ARGUMENTS...: one process each, as pytest's workers do not start under the sanitizer.
sanitize() {
    compute-sanitizer --tool "$1" --target-processes application-only --error-exitcode 1 \
        python -m pytest -q -p no:cacheprovider "${@:3}" >"$logs/$1-$2.log" 2>&1 &
    runs+=("$! $1-$2")
}

finish() {
    for run in "${runs[@]}"; do
        wait "${run% *}" || status=1
        echo "${run#* }: $(tail -n 2 "$logs/${run#* }.log" | paste -sd ' ')"
    done
    runs=()
}

runs=() status=0
# CUDA graphs need PyTorch's caching allocator.
sanitize memcheck graphs test_graphs.py test_integration.py -k 'graph or stream'
# Without it, each tensor is an allocation of its own, so an access past its end is seen.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1
for tool in memcheck racecheck initcheck synccheck; do
    sanitize "$tool" ops test_ops.py
    sanitize "$tool" router test_router.py
done
sanitize memcheck launches test_integration.py -k 'alignment or arguments'
finish
# Under the sanitizer a Python function does not free its tensors: in one process these would need over 80 GB.
large=test_integration.py::test_more_than_2_to_the_31_elements
sanitize memcheck large-routers "$large" -k 'topk or tournament or portable or gate or rms_norm'
finish
sanitize memcheck large-ops "$large" -k 'not (topk or tournament or portable or gate or rms_norm)'
finish
exit "$status"
