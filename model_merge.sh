#!/usr/bin/env bash
# Merge sharded checkpoints to Hugging Face weights: bash model_merge.sh RUN [STEP...]. With no step, all are merged.
# HF_CONFIG_DIR names a folder whose config and tokenizer replace the checkpoint's own.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/scripts/environment.sh"

use_environment local requirements.txt
exec "$PYTHON" -m memsearcher merge "$@" ${HF_CONFIG_DIR:+--config-dir "$HF_CONFIG_DIR"}
