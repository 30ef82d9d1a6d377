#!/usr/bin/env bash
# Evaluate the model behind an SGLang server on the seven benchmarks: bash eval.sh [arguments of `memsearcher eval`].
# The variables below stand for arguments; an argument wins over a variable. See docs/evaluation.md.
set -euo pipefail
# shellcheck source=scripts/environment.sh
source "$(dirname "${BASH_SOURCE[0]}")/scripts/environment.sh"

model="${SGL_REMOTE_URL:-http://127.0.0.1:80}"
retriever="${RETRIEVER_URL:-${SEARCH_URL:-http://127.0.0.1:8000/search}}"
names="${DATASETS:-nq triviaqa popqa hotpotqa 2wikimultihopqa musique bamboogle}"
read -ra datasets <<<"${names//[,$'\n']/ }"
# Twenty turns are for agents that choose when to stop. iter-retgen would use them all.
if [[ " ${AGENT:-} $* " != *iter-retgen* ]]; then MAX_TURNS="${MAX_TURNS:-20}"; fi

# option NAME DEFAULT ARGUMENT...: the value that the arguments give to --NAME.
option() {
    local name="--$1" value="$2" previous='' argument
    for argument in "${@:3}"; do
        if [[ "$previous" == "$name" || "$argument" == "$name="* ]]; then value="${argument#"$name="}"; fi
        previous="$argument"
    done
    echo "$value"
}
model="$(option model "$model" "$@")" retriever="$(option retriever "$retriever" "$@")"

# A model behind a server needs no torch, so the light core will do unless something runs on this machine.
if [[ "$model" == *://* && "$retriever" == *://* || " $* " =~ \ (-h|--help)\  ]]; then
    use_environment "" requirements.txt
elif [[ "$model" != *://* && "$(option engine auto "$@")" != transformers ]] && has_gpu; then
    use_gpu_environment gpu "memsearcher[local,retriever]" vllm
else
    use_environment local,retriever requirements.txt
fi
exec "$PYTHON" -m memsearcher eval --data "${datasets[@]}" --data-dir="${DATA_DIR:-./data}" \
    --model="$model" --retriever="$retriever" --out="${SAVE_DIR:-./eval}/${SAVE_NOTE:-default}" \
    --temperature="${MEMSEARCHER_TEMPERATURE:-0}" ${MAX_TURNS:+"--max-turns=$MAX_TURNS"} \
    ${GENERATOR_MODEL:+"--tokenizer=$GENERATOR_MODEL"} ${LIMIT:+"--limit=$LIMIT"} \
    ${AGENT:+"--agent=$AGENT"} ${PROTOCOL:+"--protocol=$PROTOCOL"} "$@"
