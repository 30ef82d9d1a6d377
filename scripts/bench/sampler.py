"""The transformers sampler with each of its KV caches, on the shapes of `recipe=laptop`'s memories.

python scripts/bench/sampler.py [--json]
"""

import argparse
import json
import random
import time

import torch
from transformers import AutoModelForCausalLM

from memsearcher.inference.kv_cache import RowCache, choose_cache
from memsearcher.inference.prefix_cache import PrefixCache
from memsearcher.utils.hub import model_folder

SHAPES = {"training": (8, 12), "evaluation": (48, 1)}  # Prompts, and rows for each.
PROMPT_TOKENS, REPLY_TOKENS = (140, 220), 12


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(model_folder(arguments.model), dtype=torch.float32)
    rng = random.Random(0)
    figures = {}
    RowCache(model, [(0,)], PrefixCache())  # So that no timing pages the weights in.
    for shape, (count, siblings) in SHAPES.items():
        prompts = [tuple(rng.choices(range(1000), k=rng.randint(*PROMPT_TOKENS))) for _ in range(count)]
        for name in ("row", "shared_prefix"):
            model.set_attn_implementation("sdpa")
            kind = RowCache if name == "row" else choose_cache(model)
            rows = range(count * siblings)
            started = time.monotonic()
            cache = kind(model, prompts, PrefixCache())
            prefilled = time.monotonic()
            for step in range(REPLY_TOKENS):
                cache.step([row if step else row // siblings for row in rows], list(rows))
            figures[f"{shape}_{name}_prefill_seconds"] = round(prefilled - started, 1)
            figures[f"{shape}_{name}_decode_seconds"] = round(time.monotonic() - prefilled, 1)
    lines = [f"{key}: {value}" for key, value in figures.items()]
    print(json.dumps(figures) if arguments.json else "\n".join(lines))


if __name__ == "__main__":
    main()
