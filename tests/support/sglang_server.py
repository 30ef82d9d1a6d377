"""Real SGLang on a CPU, through launch_server.sh."""

from contextlib import contextmanager

from support.commands import ROOT, free_port, running_server

PRIVATE = {"GLOO_SOCKET_IFNAME": "lo", "TORCHDYNAMO_DISABLE": 1, "OMP_NUM_THREADS": 1, "HF_HUB_OFFLINE": 1}


@contextmanager
def sglang_server(model, engines, log):
    """Gives its URL. `engines` is the engines tier's environment."""
    port = free_port()
    on_a_cpu = "--device cpu --dtype float32 --attention-backend torch_native --sampling-backend pytorch"
    on_a_cpu += " --grammar-backend none --disable-overlap-schedule --max-total-tokens 8192"
    variables = {"MODEL_PATH": model, "PORT": port, "HOST": "", "SGLANG_HOST_IP": "127.0.0.1"}
    variables |= {"SGLANG_PYTHON": engines / "sglang/bin/python", "SGLANG_USE_CPU_ENGINE": 1}
    variables |= {"PYTHONPATH": ROOT / "tests/support/sglang_cpu"}
    command, url = ["bash", ROOT / "launch_server.sh", *on_a_cpu.split()], f"http://127.0.0.1:{port}"
    with running_server(command, f"{url}/health", log, seconds=600, **PRIVATE, **variables):
        yield url
