"""A Hugging Face model as a GGUF file for llama.cpp, whose conda package has no converter."""

import json

import gguf
import torch
from safetensors import safe_open
from transformers import AutoTokenizer

# llama.cpp's names for the architecture and the pre-tokenizer of SmolLM2, and of Granite 4.0 without Mamba layers.
FAMILIES = {"llama": (gguf.MODEL_ARCH.LLAMA, "smollm"), "granitemoehybrid": (gguf.MODEL_ARCH.GRANITE, "dbrx")}


def write_gguf(folder, path):
    """In float32: conda's build has no AVX, and is quick only where it can leave the work to BLAS."""
    config = json.loads((folder / "config.json").read_text())
    architecture, pre_tokenizer = FAMILIES[config["model_type"]]
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    _add_shape(writer, config)
    _add_tokenizer(writer, folder, pre_tokenizer)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weight in _weights(folder, config):
        writer.add_tensor(names.get_name(name, [".weight"]), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_shape(writer, config):
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    if "logits_scaling" in config:
        writer.add_logit_scale(config["logits_scaling"])
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])


def _add_tokenizer(writer, folder, pre_tokenizer):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    kinds = [gguf.TokenType.NORMAL] * len(tokenizer)
    for number, token in tokenizer.added_tokens_decoder.items():
        kinds[number] = gguf.TokenType.CONTROL if token.special else gguf.TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    writer.add_token_types(kinds)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)


def _weights(folder, config):
    width = config["hidden_size"] // config["num_attention_heads"]
    with safe_open(folder / "model.safetensors", "pt") as file:
        for name in file.offset_keys():
            weight = file.get_tensor(name).to(torch.float32)
            if "q_proj" in name or "k_proj" in name:  # Its RoPE turns neighbours, and transformers' a head's halves.
                weight = weight.unflatten(0, (-1, 2, width // 2)).transpose(1, 2).flatten(0, 2)
            if "input_linear" in name:
                for part, half in zip(("gate", "up"), weight.chunk(2), strict=True):
                    yield name.replace("shared_mlp.input_linear", f"mlp.{part}_proj"), half
            else:
                yield name.replace("shared_mlp.output_linear", "mlp.down_proj"), weight
