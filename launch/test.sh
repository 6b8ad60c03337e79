#!/usr/bin/env bash
# Runs the tests. Flags go to pytest.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
use_environment requirements-dev.txt
exec "$VENV/bin/python" -m pytest --quiet --numprocesses=auto --maxprocesses=8 --dist=loadfile "$@"
