"""H100s that can be compiled for and run nothing. Call `start` before anything uses JAX.

It needs this package's `h100` extra and a C compiler, but no GPU and no driver. It relies on
private parts of JAX, which is why it is not in the package.
"""

import contextlib
import ctypes
import importlib.metadata
import mmap
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from jax._src import xla_bridge
from jax.sharding import Mesh

from langflow_jax.parallel import sharding

PLUGIN = "jax-cuda12-pjrt"
CUDNN = "9.23"
"""Later releases reject the description of a device that is not there."""

H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 23 }
runtime_version { major: 12 minor: 9 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  device_memory_size: 84942979072
  memory_bandwidth: 3352320000000
  l2_cache_size: 52428800
  clock_rate_ghz: 1.98
  core_count: 132
  fpus_per_core: 128
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
}
"""
"""The SXM card, with XLA's figures, for JAX 0.10, whose plugin describes no devices."""

SUCCEEDING = {
    "cuLibraryLoadData(void **handle)": "*handle = (void *)1;",
    "cuLibraryGetKernel(void **handle)": "*handle = (void *)1;",
    "cuLibraryUnload()": "",
    "cuGetErrorName(int error, const char **text)": '*text = "no driver";',
    "cuGetErrorString(int error, const char **text)": '*text = "no driver";',
}
"""cuDNN loads each kernel that it has compiled, so these driver calls must seem to work."""
FAILING = """
cuInit cuDriverGetVersion cuDeviceGet cuDeviceGetCount cuStreamGetCtx
cuCtxGetCurrent cuCtxGetLimit cuCtxPopCurrent cuCtxPushCurrent
cuKernelGetAttribute cuKernelSetAttribute cuOccupancyMaxPotentialClusterSize
cuLaunchCooperativeKernel cuLaunchKernel cuLaunchKernelEx
cuLibraryLoadFromFile cuLinkAddData cuLinkComplete cuLinkCreate cuLinkDestroy
"""
"""These only have to exist. They return CUDA_ERROR_STUB_LIBRARY."""


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return ""


def _load_stand_in_driver() -> None:
    source = [f"int {call} {{ {body} return 0; }}" for call, body in SUCCEEDING.items()]
    source += [f"int {name}() {{ return 34; }}" for name in FAILING.split()]
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "libcuda.so.1")
        command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, "-xc"]
        subprocess.run([*command, "-"], input="\n".join(source), text=True, check=True)
        ctypes.CDLL(str(library))


def start() -> None:
    """Registers the CUDA compiler, while every real computation stays on the CPU."""
    if not (_version(PLUGIN) and _version("nvidia-cudnn-cu12").startswith(CUDNN)):
        sys.exit(
            f"Compiling for an H100 needs JAX's CUDA 12 plugin and cuDNN {CUDNN}. "
            "Install them with: pip install '.[h100]'"
        )
    # Nothing can be tuned without a device, and untuned, cuBLAS is the fairer choice of product.
    flags = ["autotune_level=0", "enable_triton_gemm=false", "collect_cost_model_stats=true"]
    if jax.__version_info__ >= (0, 11):
        flags.append("cudnn_deviceless_compilation_mode=CUDNN_DEVICELESS_COMPILATION_ALWAYS")
    words = [*(f"--xla_gpu_{flag}" for flag in flags), os.environ.get("XLA_FLAGS", "")]
    os.environ["XLA_FLAGS"] = " ".join(words)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    _load_stand_in_driver()
    jax.devices()


def _description() -> str:
    """XLA's own description of the card, which its plugin carries as text."""
    (plugin,) = (x for x in importlib.metadata.files(PLUGIN) if x.name == "xla_cuda_plugin.so")
    last = b'device_description_str: "NVIDIA H100 80GB HBM3"'
    with plugin.locate().open("rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if (end := content.find(last)) < 0:
        return H100
    return (content[content.rfind(b"gpu_device_info {", 0, end) : end] + last).decode()


def mesh(count: int, config: sharding.MeshConfig) -> Mesh:
    """The mesh that `train` would make on one host of `count` H100s."""
    describe = xla_bridge._topology_factories["cuda"]
    topology = describe("", target_config=_description(), topology=f"1x1x{count}")
    devices = topology._make_compile_only_devices()
    return Mesh(np.reshape(devices, config.shape(count)), sharding.AXES, axis_types=sharding.AUTO)


@contextlib.contextmanager
def as_on_h100() -> Iterator[None]:
    """Tracing and lowering in this block take an H100's paths, in JAX and in this package."""
    answers = {
        "jax.default_backend": lambda: "gpu",
        "jax._src.cudnn.fused_attention_stablehlo.check_compute_capability": (
            lambda needed: float(needed) <= 9
        ),
        "langflow_jax.nn.attention.ampere_or_later": lambda: True,
        "langflow_jax.nn.transformer.ampere_or_later": lambda: True,
    }
    with contextlib.ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(mock.patch(name, answer))
        yield
