"""Engines that sample tokens, a file each, behind `agent.interfaces.Sampler`."""
