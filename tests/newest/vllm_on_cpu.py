"""Assembles a vLLM 0.35 that runs on an x86-64 CPU, for tests only.

PyPI has 0.35 only for CUDA. Its Python files run on the compiled extensions of the CPU build of 0.32, since the
signatures of the attention operators have not changed. So the front end, the scheduler, the loaders and the LoRA
manager are the official ones. The model runner is vLLM's own for CPUs without Triton, and not the one of a GPU.

    python vllm_on_cpu.py OFFICIAL_WHEEL CPU_WHEEL SITE_PACKAGES
"""

import shutil
import sys
from pathlib import Path
from zipfile import ZipFile


def assemble(official_wheel, cpu_wheel, site):
    package = site / "vllm"
    for earlier in (*site.glob("vllm"), *site.glob("vllm-*.dist-info")):
        shutil.rmtree(earlier)
    with ZipFile(official_wheel) as wheel:
        wheel.extractall(site, [name for name in wheel.namelist() if not name.endswith(".so")])
    with ZipFile(cpu_wheel) as wheel:
        wheel.extractall(site, [name for name in wheel.namelist() if name.endswith(".so")])

    # vLLM and grpo-serve both recognise a CPU build by this suffix of its version.
    [metadata] = site.glob("vllm-*.dist-info/METADATA")
    version = metadata.parent.stem.removeprefix("vllm-")
    replace(metadata, f"\nVersion: {version}\n", f"\nVersion: {version}+cpu\n")

    # vLLM keeps its runner without Triton for other CPUs than x86, and PyPI has no Triton for a CPU.
    replace(package / "platforms/cpu.py", " == CpuArchEnum.X86 and not HAS_TRITON:", " is None:")
    replace(package / "platforms/cpu.py", "HAS_TRITON and cls.get_cpu_architecture() != CpuArchEnum.X86", "HAS_TRITON")

    # torch refuses a function that must compile as one graph while TORCH_COMPILE_DISABLE is set, as it is on a CPU.
    replace(package / "v1/worker/cpu/logprob.py", "fullgraph=True", "fullgraph=False", times=2)
    replace(package / "v1/worker/cpu/sampler.py", "fullgraph=True", "fullgraph=False")

    shutil.copy(Path(__file__).with_name("vllm_operators.py"), package / "_test_operators.py")
    with open(package / "_cpu_ops.py", "a") as operators:
        operators.write("\nfrom vllm._test_operators import *\n")


def replace(path, old, new, times=1):
    text = path.read_text()
    if text.count(old) != times:
        sys.exit(f"{path} has {old!r} {text.count(old)} times, not {times}; adapt {__file__} to this vLLM.")
    path.write_text(text.replace(old, new))


if __name__ == "__main__":
    assemble(*map(Path, sys.argv[1:]))
