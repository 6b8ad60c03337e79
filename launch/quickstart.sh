#!/usr/bin/env bash
# Trains an LSTM on Bach's chorales and scores it beside the baselines. Flags go to nmp_jax.train.
set -euo pipefail
caller=$PWD
source "$(dirname "$0")/environment.sh"
use_environment requirements.txt
cd "$caller"
exec "$VENV/bin/python" -m nmp_jax.train --config=quickstart "$@"
