#!/usr/bin/env bash
# For the authors' Python scripts, which any Python may start: run.sh THAT_PYTHON EXTRAS [arguments of `memsearcher`].
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

PATH="$(dirname "$1"):$PATH"
use_environment "$2" requirements.txt
exec "$PYTHON" -m memsearcher "${@:3}"
