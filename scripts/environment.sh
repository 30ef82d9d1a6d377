# shellcheck shell=bash
# Sourced by the other scripts, to find or make a Python environment for their job.

ROOT="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
export PYTHONPATH="$ROOT${PYTHONPATH:+:$PYTHONPATH}"

# use_environment EXTRA REQUIREMENTS: set PYTHON to the active Python if it has all that EXTRA needs, or else to .venv.
use_environment() {
    has_packages "memsearcher[$1]" || use_venv .venv "$2"
}

# has_packages PACKAGE...: set PYTHON to the active Python, and say whether it has them as pyproject.toml asks.
has_packages() {
    for PYTHON in python python3; do
        if "$PYTHON" "$ROOT/scripts/has_extra.py" "$@" 2>/dev/null; then return; fi
    done
    return 1
}

# use_venv FOLDER REQUIREMENTS: set PYTHON to that environment in the checkout, installing the requirements once.
use_venv() {
    local venv="$ROOT/$1" requirements="$ROOT/$2" wanted stamp
    PYTHON="$venv/bin/python"
    wanted="$(cat "$ROOT/pyproject.toml" "$ROOT/requirements.txt" "$ROOT/tests/requirements.txt" "$requirements" | cksum)"
    stamp="$venv/.installed-${2//\//-}"
    if [[ -x "$PYTHON" && -f "$stamp" && "$(cat "$stamp")" == "$wanted" ]]; then return; fi

    echo "Installing $2 into $venv. This happens once, and takes a few minutes." >&2
    if ! "$PYTHON" -m pip --version >/dev/null 2>&1; then
        local base
        base="$(find_python)"
        if ! "$base" -m venv "$venv" >&2; then
            echo "error: $base cannot make an environment. On Debian or Ubuntu, install python3-venv." >&2
            exit 1
        fi
    fi
    if ! "$PYTHON" -m pip install -r "$requirements" -e "$ROOT" >"$venv/install.log" 2>&1; then
        tail -n 20 "$venv/install.log" >&2
        echo "error: the installation failed; $venv/install.log has the rest. Run this again to go on." >&2
        exit 1
    fi
    echo "$wanted" >"$stamp"
}

find_python() {
    local candidate
    for candidate in python3.11 python3.12 python3.13 python3 python; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "error: MemSearcher needs Python 3.11 or later. Install it, or put it on PATH." >&2
    return 1
}
