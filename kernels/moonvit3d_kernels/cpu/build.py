"""Compiles the kernels, once per instruction set. The package's build runs this file, so it imports no torch.

After changing a source in a checkout, run: python kernels/moonvit3d_kernels/cpu/build.py
"""

import hashlib
import os
import platform
import shlex
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

FOLDER = Path(__file__).parent

_AVX2 = ("-mavx2", "-mfma")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mprefer-vector-width=512")
# The compiler's flags for each, narrowest first. "portable" is NEON on Arm, and SSE2 on x86-64.
INSTRUCTION_SETS = {
    "portable": (),
    "avx2": _AVX2,
    "avx512": _AVX512,
    "avx512_bf16": (*_AVX512, "-mavx512bf16"),
    "avx512_vnni": (*_AVX512, "-mavx512bf16", "-mavx512vnni"),
}
_FLAGS = "-std=c++17 -O3 -fopenmp -shared -fPIC -fvisibility=hidden -ffp-contract=fast -fno-strict-aliasing"


def library_path(instruction_set: str, folder: Path = FOLDER) -> Path:
    """Named after the sources' content, so that a library built from other sources is never loaded."""
    sources = sorted([*FOLDER.glob("*.cpp"), *FOLDER.glob("*.h")])
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    return folder / f"{instruction_set}-{digest[:12]}.so"


def compile_library(instruction_set: str, folder: Path = FOLDER, extra_flags: Sequence[str] = ()) -> Path:
    """Honours `CXX` and `CXXFLAGS`. Raises OSError if there is none, and CalledProcessError if it fails."""
    library = library_path(instruction_set, folder)
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    flags = [
        *_FLAGS.split(),
        *INSTRUCTION_SETS[instruction_set],
        *shlex.split(os.environ.get("CXXFLAGS", "")),
        *extra_flags,
    ]
    subprocess.run([*compiler, *flags, *map(str, FOLDER.glob("*.cpp")), "-o", str(library)], check=True)
    return library


def compile_all(folder: Path = FOLDER) -> list[Path]:
    """The libraries that could be built for this architecture. An old compiler may lack the widest sets."""

    def attempt(instruction_set: str) -> Path | None:
        try:
            return compile_library(instruction_set, folder)
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"The {instruction_set} kernels were not compiled: {error}")
            return None

    if platform.system() != "Linux":  # on macOS, a second OpenMP library beside torch's would abort the process
        return []
    for old in folder.glob("*.so"):
        old.unlink()
    with ThreadPoolExecutor() as pool:
        libraries = pool.map(attempt, INSTRUCTION_SETS if platform.machine() == "x86_64" else ["portable"])
    return [library for library in libraries if library]


if __name__ == "__main__":
    compile_all()
