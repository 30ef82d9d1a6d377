"""What runs inside vLLM's workers, which import this module."""

import logging
from typing import Any

from vllm.config import get_current_vllm_config_or_none


class WorkerExtension:
    """vLLM mixes this class into each of its workers."""

    def load_weights_from(self: Any, folder: str) -> None:
        self.reload_weights(weights_path=folder)
        if self.device.type == "cpu" and _is_tied(self.vllm_config):
            # The CPU backend multiplies by a packed copy of a tied head, which a reload leaves on the old weights.
            for module in self.model_runner.get_model().modules():
                if type(module).__name__ == "ParallelLMHead":
                    module.quant_method.process_weights_after_loading(module)


def _is_tied(config: Any) -> bool:
    return bool(config and getattr(config.model_config.hf_text_config, "tie_word_embeddings", False))


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """A tied head is updated with the embeddings, but each update would report it as failed."""
    about_the_head = record.getMessage() == "ParallelLMHead: Failed to load weights"
    return not (about_the_head and _is_tied(get_current_vllm_config_or_none()))


logging.getLogger("vllm.model_executor.model_loader.reload.layerwise").addFilter(_is_worth_logging)
