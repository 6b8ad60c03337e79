# Sourced by the other scripts: makes a virtual environment with pinned packages, once.
# $PYTHON chooses the interpreter and $VENV the folder.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
VENV=${VENV:-$PWD/.venv}

use_environment() {
  local requirements=$1 stamp="$VENV/installed-$1"
  if [ ! -x "$VENV/bin/pip" ]; then
    "${PYTHON:-python3}" -c 'import sys; sys.exit("error: nmp_jax needs Python 3.11 or newer; set PYTHON to one" if sys.version_info < (3, 11) else 0)'
    "${PYTHON:-python3}" -m venv "$VENV"
  fi
  if ! cat requirements*.txt | cmp -s - "$stamp"; then
    echo "installing $requirements into $VENV" >&2
    "$VENV/bin/python" -m pip install --quiet --requirement "$requirements" --editable . >&2
    cat requirements*.txt >"$stamp"
  fi
}
