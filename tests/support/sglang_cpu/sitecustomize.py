"""With this folder on PYTHONPATH, SGLang and its child processes start beside CPU torch, with no file of it edited."""

import torch

# torchvision's compiled operators do not load beside this torch, and its import fails unless these two are declared.
for operator in ("nms", "qnms"):
    torch.library.define(f"torchvision::{operator}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
