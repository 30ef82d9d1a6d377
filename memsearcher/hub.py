"""From a model's name to a local folder. Everything past this point reads folders only."""

import logging
from pathlib import Path

from memsearcher.errors import UserError

log = logging.getLogger(__name__)

_WANTED = ["*.json", "*.txt", "*.jinja", "*.model", "*.safetensors"]


def model_folder(name: str) -> Path:
    """`name` if it is a folder, or else that Hugging Face model, downloaded if it is not in the cache."""
    path = Path(name).expanduser()
    if not path.is_dir():
        path = _download(name)
    if not (path / "config.json").is_file():
        raise UserError(
            f"{path} has no config.json, so it is not a Hugging Face model. "
            "For a training run, merge it with `memsearcher merge RUN` and name RUN/global_step_N."
        )
    return path.resolve()


def _download(name: str) -> Path:
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise UserError(f"The model folder {name} does not exist. Give an existing folder or a Hugging Face name.")
    from huggingface_hub import snapshot_download

    log.info("Fetching %s, unless it is cached", name)
    try:
        return Path(snapshot_download(name, allow_patterns=_WANTED, ignore_patterns=["*/*"]))
    except Exception as error:  # The hub's errors share no base class, and all mean the same to the user.
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise UserError(
            f"{name} is not a folder, and could not be fetched from Hugging Face ({cause}). "
            "Check the name and the network, or download the model and give its folder."
        ) from error
