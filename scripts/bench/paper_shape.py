"""The paper's lengths, and models with random weights whose tokenizer makes each byte a token."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Config

PROMPT, QUESTION, PASSAGES, REPLY, ROLLOUTS = 480, 20, 750, 100, 5
FIELDS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size".split()
SHAPES = {
    "cuda": (2048, 11008, 36, 16, 2, 151_936),
    "cpu": (512, 2752, 2, 8, 1, 2304),  # A quarter as wide, with the head again a tenth of the arithmetic.
    "thin": (64, 344, 1, 2, 1, 320),  # Beside so little arithmetic, every other cost stands out.
}
DEVICE, PRECISION = ("cuda", "bfloat16") if torch.cuda.is_available() else ("cpu", "float32")

_CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def write_model(folder: Path, shape: tuple[int, ...]) -> Path:
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    bpe = Tokenizer(models.BPE({letter: number for number, letter in enumerate(letters)}, []))
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    bpe.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    special = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bpe, chat_template=_CHATML, **special)
    tokenizer.save_pretrained(folder)

    torch.manual_seed(0)
    fields = dict(zip(FIELDS, shape, strict=True))
    config = Qwen2Config(**fields, tie_word_embeddings=True, eos_token_id=tokenizer.eos_token_id)
    with torch.device(DEVICE):
        AutoModelForCausalLM.from_config(config, dtype=getattr(torch, PRECISION)).save_pretrained(folder)
    return folder
