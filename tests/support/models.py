"""Tiny random models, with a byte-level tokenizer laid out like Qwen's."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
VOCABULARY = 320  # Wider than the tokenizer, as Qwen's head is.


def make_tokenizer(template=CHATML):
    merges = [("t", "h"), ("th", "e"), ("i", "n")]
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *("".join(pair) for pair in merges)]
    bpe = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, merges))
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    bpe.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    bpe.add_tokens(["<tool_call>", "</tool_call>"])
    return PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<|im_end|>", chat_template=template)


def write_model(folder, family="qwen2", tied=True, seed=0, **changes):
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
    AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape | changes)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def load_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def plain_logprobs(model, context, temperature=1.0):
    """One context at a time through the stock model: the sampled tokens' log-probabilities, and their entropies."""
    token_ids, mask = torch.tensor(context.token_ids), torch.tensor(context.loss_mask[1:])
    distributions = (model(token_ids[None]).logits[0, :-1] / temperature).log_softmax(-1)[mask]
    return distributions.gather(-1, token_ids[1:][mask, None])[:, 0], -(distributions.exp() * distributions).sum(-1)
