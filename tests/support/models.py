"""Tiny random models, with a byte-level tokenizer laid out like Qwen's."""

import json
from dataclasses import dataclass, field

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
VOCABULARY = 320  # Wider than the tokenizer, as Qwen's head is.


@dataclass(frozen=True)
class Family:
    packed: bool  # Whether the packed path is right for it.
    fields: dict = field(default_factory=dict)
    vision: dict | None = None  # With this, the fields are its text model's.


_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    **{f"linear_num_{part}_heads": 2 for part in ("key", "value")},
    **{f"linear_{part}_head_dim": 32 for part in ("key", "value")},
}
_WINDOW = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 64}
_VISION = {"hidden_size": 32, "intermediate_size": 32}
FAMILIES = {
    "qwen2": Family(True),
    "qwen3": Family(True),
    "llama": Family(True, {"attention_dropout": 0.5}),
    "qwen3_moe": Family(True, {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 32}),
    "qwen3_5_text": Family(False, _HYBRID),
    "qwen3_5": Family(False, _HYBRID, _VISION | {"depth": 1, "num_heads": 1, "out_hidden_size": 64}),
    "gemma2": Family(False, {"sliding_window": 16384, "final_logit_softcapping": 2.0}),
    "gemma3_text": Family(False, _WINDOW),
    "gemma3": Family(False, _WINDOW, _VISION | {"num_hidden_layers": 1, "num_attention_heads": 1}),
    "granite": Family(False, {"logits_scaling": 8.0}),
}


def make_tokenizer(template=CHATML):
    merges = [("t", "h"), ("th", "e"), ("i", "n")]
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *("".join(pair) for pair in merges)]
    bpe = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, merges))
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    bpe.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    bpe.add_tokens(["<tool_call>", "</tool_call>"])
    return PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<|im_end|>", chat_template=template)


def write_model(folder, family="qwen2", tied=True, seed=0, vision=None, **changes):
    tokenizer = make_tokenizer()
    shape = {
        "vocab_size": VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "initializer_range": 0.1,
        "max_position_embeddings": 16384,
        "tie_word_embeddings": tied,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
    }
    torch.manual_seed(seed)
    if vision:
        parts = {"text_config": shape | changes, "vision_config": vision, "tie_word_embeddings": tied}
        AutoModelForImageTextToText.from_config(AutoConfig.for_model(family, **parts)).save_pretrained(folder)
    else:
        AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape | changes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write_family(folder, family, **changes):
    return write_model(folder, family, vision=FAMILIES[family].vision, **FAMILIES[family].fields | changes)


def amend_config(folder, **fields):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))
    return folder


def drop_weights(folder, part):
    """Those whose names hold `part`."""
    weights = load_file(file := folder / "model.safetensors")
    kept = {name: weight.clone() for name, weight in weights.items() if part not in name}
    assert len(kept) < len(weights)
    save_file(kept, file)
    return folder


def write_sensitive_model(folder):
    """Like Qwen2.5's first layer, its attention has scores in the ten thousands, which magnify any rounding."""
    model = load_model(write_model(folder, hidden_size=512))
    for layer in model.model.layers:
        for part in (layer.self_attn.q_proj, layer.self_attn.k_proj):
            part.bias.detach()[[15, 31]] = 200.0
    model.save_pretrained(folder)
    return folder


def load_model(folder):
    kind = AutoModelForImageTextToText if AutoConfig.from_pretrained(folder).sub_configs else AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=torch.float32)


def plain_logprobs(model, context, temperature=1.0):
    """One context at a time through the stock model: the sampled tokens' log-probabilities, and their entropies."""
    token_ids, mask = torch.tensor(context.token_ids), torch.tensor(context.loss_mask[1:])
    distributions = (model(token_ids[None]).logits[0, :-1] / temperature).log_softmax(-1)[mask]
    return distributions.gather(-1, token_ids[1:][mask, None])[:, 0], -(distributions.exp() * distributions).sum(-1)
