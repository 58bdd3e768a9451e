"""Compiles the CPU kernels into the wheel. Without a compiler the wheel is pure Python, and uses torch's ops."""

import runpy
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CpuKernelsHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._staging = tempfile.TemporaryDirectory()
        compile_all = runpy.run_path(f"{self.root}/kernels/moonvit3d_kernels/cpu/build.py")["compile_all"]
        if version == "editable":
            compile_all()  # beside the sources, where an editable install looks
            return

        for library in compile_all(Path(self._staging.name)):
            build_data["force_include"][str(library)] = f"moonvit3d_kernels/cpu/{library.name}"
            build_data["pure_python"] = False
            build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_').replace('.', '_')}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._staging.cleanup()
