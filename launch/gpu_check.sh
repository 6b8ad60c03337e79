#!/usr/bin/env bash
# Runs every GPU test and benchmark on a Hopper GPU, with the python3 that is on the PATH. That needs
# this project's dependencies, JAX 0.11.2 or newer for CUDA, PyTorch, pytest and pytest-xdist.
#
#   launch/gpu_check.sh [FOLDER]    # the results go in FOLDER; the default is runs/gpu_check
#
# It is planned to take under eight minutes on an H100 with 16 cores. That has not been measured.
set -euo pipefail

root="$(cd "$(dirname "$0")/.." && pwd)"
results="$(realpath -m "${1:-$root/runs/gpu_check}")"
cd "$root"
export XLA_PYTHON_CLIENT_PREALLOCATE=false # several processes share the GPU

# Without this, the tests would pass in the interpreter and say nothing about a GPU.
python3 - <<'PYTHON'
import sys

from data_pipeline.errors import UserError
from nmp_jax.scan import LSTM, choose

try:
    choose(LSTM, 128, "kernel")
except UserError as error:
    sys.exit(f"error: {str(error).partition(';')[0]}")
PYTHON

mkdir -p "$results"
status=0 # a failed test does not cost the benchmarks their run
python3 -m pytest -n 8 -m "kernel or gpu" | tee "$results/tests.txt" || status=1
python3 -m benchmarks --plot="$results/benchmarks.svg" | tee "$results/benchmarks.md" || status=1
if grep -qs '^SLOWER' "$results/benchmarks.md"; then status=1; fi
echo "Finished in $SECONDS s, with status $status. The results are in $results."
exit "$status"
