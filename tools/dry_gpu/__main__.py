"""Run Python on a stand-in GPU, whose kernels do nothing: `python -m tools.dry_gpu [options] script.py ...`.

What follows the options goes to Python, so `-m pytest ...` works too. Child processes get the same GPU.
"""

from __future__ import annotations

import argparse
import os
import resource
import sys
from pathlib import Path

from tools.dry_gpu.build import LIBRARY, driver_folder
from tools.dry_gpu.state import CARD, HOST_RAM, VALUES

_HERE = Path(__file__).resolve().parent


def environment(card: str, values: bool) -> dict[str, str]:
    # Tuning results from here mean nothing, so they must never reach the caches that a real GPU uses.
    cache = Path(sys.prefix) / "dry_gpu"
    driver, kernels = driver_folder(cache), cache / (f"{card}-values" if values else card)
    in_front = {
        "PYTHONPATH": f"{_HERE / 'startup'}:{_HERE.parent.parent}",
        "LD_LIBRARY_PATH": driver,
        "LD_PRELOAD": driver / LIBRARY,
    }
    settings = {
        **{name: ":".join(filter(None, (str(path), os.environ.get(name)))) for name, path in in_front.items()},
        CARD: card,
        "LOWTIDE_CALIBRATION": 0,  # nor may a real card's constants be used here, or be replaced from here
        "TRITON_LIBCUDA_PATH": driver,
        "TORCHINDUCTOR_CACHE_DIR": kernels / "inductor",
        "TRITON_CACHE_DIR": kernels / "triton",
        "PYTORCH_KERNEL_CACHE_PATH": cache,
    }
    if values:
        settings |= {VALUES: 1, "TRITON_INTERPRET": 1, "TORCHINDUCTOR_COMPILE_THREADS": 1}
    return os.environ | {name: str(value) for name, value in settings.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.dry_gpu", description=__doc__)
    parser.add_argument("--card", choices=["t4", "4090", "a100", "h100"], default="h100")
    parser.add_argument("--values", action="store_true", help="compute real values on the CPU; for small tensors")
    parser.add_argument("--ram", type=int, default=12, metavar="GIB", help="the most RAM for each process")
    parser.add_argument("--host-ram", type=float, default=512, metavar="GIB", help="the RAM that seems free to pin")
    parser.add_argument("-m", nargs=argparse.REMAINDER, dest="module", help="a module to run, and its arguments")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="a script to run, and its arguments")
    args = parser.parse_args()
    if not (args.module or args.script):
        parser.error("give a script, or -m and a module")
    variables = environment(args.card, args.values) | {HOST_RAM: str(int(args.host_ram * 2**30))}
    # A count that is read back from the device can be garbage. A MemoryError is better than a machine out of RAM.
    resource.setrlimit(resource.RLIMIT_DATA, (args.ram << 30, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    os.execve(sys.executable, [sys.executable, *(["-m", *args.module] if args.module else args.script)], variables)


if __name__ == "__main__":
    main()
