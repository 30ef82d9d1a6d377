"""Stands in for SGLang's GPU kernels, which it imports even when it computes with plain torch."""


def __getattr__(name):
    if name.startswith("__") or name == "scalar_type":
        raise AttributeError(name)

    def kernel(*_, **__):
        raise RuntimeError(f"The GPU kernel {name} was called")

    return kernel
