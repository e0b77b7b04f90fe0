#!/bin/sh
# Sets up a virtual environment and runs the quick tests. Arguments go to pytest: `-m ""` runs every test.
set -eu
cd "$(dirname "$0")"
venv=${VENV:-.venv}
"${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/python" -m pip install --quiet --editable ".[test]"
exec "$venv/bin/python" -m pytest -q -n 2 --dist worksteal -m "not (slow or thorough)" "$@"
