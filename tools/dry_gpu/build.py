"""Building the stand-in for the torch that is installed."""

from __future__ import annotations

import hashlib
import os
import re
import subprocess
import sys
from importlib import metadata, util
from pathlib import Path
from tempfile import TemporaryDirectory

LIBRARY = "libcuda.so.1"

_SOURCES = Path(__file__).parent / "driver"
_CALLERS = ("torch_cuda", "torch_cpu", "torch_python", "c10_cuda", "caffe2_nvrtc")
_CUDA_FUNCTION = re.compile(r"\b(?:__)?cu(?!File)(?:da|blas|dnn|[A-Z])\w*")


def driver_folder(cache: Path) -> Path:
    """The folder that holds the stand-in, which is built if its sources or torch have changed."""
    inputs = [Path(__file__), *sorted(_SOURCES.iterdir())]
    digest = hashlib.sha256(b"".join([metadata.version("torch").encode(), *map(Path.read_bytes, inputs)])).hexdigest()
    folder = cache / f"driver-{digest[:12]}"
    if not (folder / LIBRARY).exists():
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=cache) as scratch:
            _build(Path(scratch))
            for name in ("libcuda.so", LIBRARY):
                (Path(scratch) / name).replace(folder / name)
    return folder


def _build(folder: Path) -> None:
    site = _torch_folder().parent
    callers = [site / "torch" / "lib" / f"lib{name}.so" for name in _CALLERS]
    triton = site / "triton" / "backends" / "nvidia"
    headers = [site / "nvidia" / "cu13" / "include", triton / "include"]
    if not all(path.exists() for path in (*callers, *headers)):
        sys.exit("dry_gpu needs torch's build for CUDA 13 on x86-64 Linux. `make test-dry-gpu` installs one.")
    symbols = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *callers], text=True)
    # Triton compiles its own calls of the driver when it first runs.
    sources_of_triton = (source.read_text() for source in triton.glob("driver.*"))
    functions = sorted(set(_CUDA_FUNCTION.findall("\n".join([symbols, *sources_of_triton]))))
    defaults = folder / "defaults.c"
    defaults.write_text("".join(f"__attribute__((weak)) int {name}(void) {{ return 0; }}\n" for name in functions))
    flags = ["-shared", "-fPIC", "-O1", "-Wall", f"-Wl,-soname,{LIBRARY}", *(f"-isystem{path}" for path in headers)]
    sources = [*_SOURCES.glob("*.c"), defaults]
    command = [os.environ.get("CC", "cc"), *flags, *_versions(), *sources, "-ldl", "-lpthread", "-o", folder / LIBRARY]
    subprocess.run(command, check=True)
    (folder / "libcuda.so").symlink_to(LIBRARY)


def _torch_folder() -> Path:
    spec = util.find_spec("torch")
    assert spec
    assert spec.origin
    return Path(spec.origin).parent


def _versions() -> list[str]:
    """torch refuses a cuDNN that is older than the one it was built with."""
    cuda_major, cuda_minor, *_ = map(int, metadata.version("nvidia-cuda-runtime").split("."))
    cudnn_major, cudnn_minor, *_ = metadata.version("nvidia-cudnn-cu13").split(".")
    return [
        f"-DDRY_GPU_CUDA_VERSION={1000 * cuda_major + 10 * cuda_minor}",
        f"-DDRY_GPU_CUDNN_MAJOR={cudnn_major}",
        f"-DDRY_GPU_CUDNN_MINOR={cudnn_minor}",
    ]
