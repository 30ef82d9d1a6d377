"""Checking the model that a run starts from. No weights are fetched or loaded."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_FOR_MASKED_LM_MAPPING_NAMES

from memsearcher.utils.errors import UserError
from memsearcher.utils.hub import first_line, model_folder

_FIX = "Set model (MODEL_PATH) to a causal language model in Hugging Face's format."


def causal_config(folder: Path) -> Any:
    if not (folder / "config.json").is_file():
        model_folder(str(folder))  # Refuses it, and says how to merge a run.
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # Each family validates its config in its own way.
        raise UserError(f"transformers cannot read {folder}/config.json ({first_line(error):.200}). {_FIX}") from error
    kind = config.model_type
    # BERT and its like are listed as causal too, but are so only when their config says it.
    is_encoder = kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False)
    if kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or is_encoder or config.is_encoder_decoder:
        raise UserError(f"{folder} holds a {kind} model, which is not a causal language model. {_FIX}")
    return config


def check_weights(name: str, folder: Path) -> str:
    """`folder` is the model's own, or else the part of a Hugging Face model that is in the cache."""
    is_local, (files, missing) = Path(name).expanduser().is_dir(), _weight_files(folder)
    if not is_local and (missing or not files):
        return _check_on_hub(name)
    model_folder(str(folder))
    if missing:
        raise UserError(f"{folder} lacks {missing[0]}. Download or copy the model again.")
    for file in files:
        try:
            with safe_open(file, "pt"):  # Reads the header, and compares it with the file's length.
                pass
        except SafetensorError as error:
            raise UserError(f"{file} is cut short or damaged ({error}). Download or copy it again.") from error
    return f"{sum(file.stat().st_size for file in files) / 1e9:.1f} GB in {len(files)} file(s)"


def _weight_files(folder: Path) -> tuple[list[Path], list[str]]:
    """The files that transformers would read, and the names of those among them that are not there."""
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"], []
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except FileNotFoundError:
        return [], ["model.safetensors"]
    except (ValueError, LookupError, TypeError) as error:
        raise UserError(f"{index} is damaged ({error!r:.200}). Download or copy it again.") from error
    return [folder / name for name in names], [name for name in names if not (folder / name).is_file()]


def _check_on_hub(name: str) -> str:
    from huggingface_hub import list_repo_files

    try:
        files = list_repo_files(name)
    except Exception as error:  # The hub's errors share no base class.
        raise UserError(
            f"The weights of {name} are not in the cache, and Hugging Face cannot be asked ({first_line(error)}). "
            "Check the network, or download the model and give its folder."
        ) from error
    if not any(file.endswith(".safetensors") and "/" not in file for file in files):
        raise UserError(f"{name} has no safetensors weights. {_FIX}")
    return "on Hugging Face, to be downloaded"
