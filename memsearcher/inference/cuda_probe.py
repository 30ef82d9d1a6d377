"""Tries CUDA and prints what it found as JSON. It runs as a process of its own, whose CUDA context ends with it."""

import importlib
import json
import sys
from typing import Any


def probe(with_triton: bool) -> dict[str, Any]:
    found: dict[str, Any] = {"stage": "torch"}
    try:
        import torch

        found |= {"stage": "cuda", "torch": torch.__version__, "cuda": torch.version.cuda, "hip": torch.version.hip}
        torch.cuda.init()  # Counting the cards goes through NVML, which also works on a driver that is too old.
        cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
        found["cards"] = [(card.name, card.total_memory / 1e9) for card in cards]
        for index in range(len(cards)):  # One is enough, and other jobs may have filled some.
            try:
                torch.cuda.set_device(index)
                torch.ones(2, device="cuda").sum().item()
                break
            except RuntimeError:
                if index == len(cards) - 1:
                    raise
        if with_triton:  # This compiles Triton's binding to the driver, as its first kernel would.
            found["stage"] = "triton"
            importlib.import_module("triton.runtime").driver.active.get_current_target()
    except Exception as error:
        found["error"] = str(error).strip().partition("\n")[0][:300] or type(error).__name__
    return found


if __name__ == "__main__":
    print(json.dumps(probe("triton" in sys.argv)))
