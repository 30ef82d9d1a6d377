"""Advantages, loss, packing, the FSDP2 learner and checkpoints. Needs torch and transformers only."""
