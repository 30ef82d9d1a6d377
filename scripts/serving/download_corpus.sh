#!/usr/bin/env bash
# Download wiki-18 and its E5 index, and point retriever_config.yaml at them: bash download_corpus.sh [DIR].
# It needs 80 GB of disk. Run it again to go on after an interruption. See docs/retriever.md.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/../environment.sh"

use_environment retriever requirements.txt
exec "$PYTHON" -m memsearcher index download "${1:-$ROOT/corpus-large}" \
    --config "$ROOT/scripts/serving/retriever_config.yaml" "${@:2}"
