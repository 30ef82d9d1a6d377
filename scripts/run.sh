#!/usr/bin/env bash
# For the authors' Python scripts, which any Python may start: run.sh THAT_PYTHON NEED [arguments of `memsearcher`].
# NEED is extras of pyproject.toml, or faiss-gpu for a retriever that is to search on GPUs where there are any.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/environment.sh"

use_python "$1"
if [[ "$2" == faiss-gpu ]] && has_gpu; then
    use_gpu_environment faiss-gpu "memsearcher[local,retriever]" faiss-gpu
else
    use_environment "${2/faiss-gpu/local,retriever}" requirements.txt
fi
exec "$PYTHON" -m memsearcher "${@:3}"
