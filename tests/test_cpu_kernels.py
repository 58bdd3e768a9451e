"""The C++ kernels: on every instruction set that this CPU has, and how they are built."""

import os
import shutil
import subprocess
import threading
import zipfile

import psutil
import pytest
import torch

from cpu_kernel_checks import CHECKS, PRODUCT_CHECKS, offsets, quantized_attention
from helpers import ROOT, run_python
from moonvit3d_kernels.cpu import build, library, ops
from moonvit3d_kernels.cpu.reference import Rows

MARGIN = 1024
WITH_PRODUCTS = [name for name in library.available() if name in ops.PRODUCT_DTYPES]
needs_compiler = pytest.mark.skipif(shutil.which("c++") is None, reason="there is no C++ compiler")
needs_avx2 = pytest.mark.skipif("avx2" not in library.available(), reason="needs AVX2")


def widest():
    return ops.Kernels(build.library_path(library.available()[-1]))


@needs_compiler
def test_the_install_compiled_the_current_sources():
    assert library.available(), "Run: python kernels/moonvit3d_kernels/cpu/build.py"
    expected = {"AVX512": "avx512", "AVX2": "avx2"}.get(torch.backends.cpu.get_cpu_capability(), "portable")
    assert expected in library.available()


@pytest.mark.parametrize(
    ("instruction_set", "check"),
    [(name, check) for name in library.available() for check in CHECKS + PRODUCT_CHECKS * (name in WITH_PRODUCTS)],
)
def test_against_float64_with_nan_around_every_buffer(monkeypatch, instruction_set, check):
    buffers = []

    def new_empty(self, *shape, dtype=None):
        shape, dtype = torch.Size(shape[0] if isinstance(shape[0], tuple) else shape), dtype or self.dtype
        buffers.append(
            torch.full((shape.numel() + 2 * MARGIN,), torch.nan if dtype.is_floating_point else 0, dtype=dtype)
        )
        return buffers[-1][MARGIN:-MARGIN].view(shape)

    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)
    check(ops.Kernels(build.library_path(instruction_set)))
    for buffer in buffers:
        margins = torch.cat([buffer[:MARGIN], buffer[-MARGIN:]])
        assert (margins.isnan() if buffer.is_floating_point() else margins == 0).all()


@needs_compiler
def test_under_address_sanitizer(tmp_path):
    runtime = subprocess.check_output(["c++", "-print-file-name=libasan.so"], text=True).strip()
    sanitized = build.compile_library(library.available()[-1], tmp_path, ["-O1", "-fsanitize=address"])
    environment = os.environ | {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"}
    run_python(ROOT / "tests" / "cpu_kernel_checks.py", sanitized, env=environment)


@needs_compiler
def test_the_thread_count_is_torchs_and_changes_no_bit():
    qkv, outputs, started, before = torch.randn(900, 3, 2, 72), [], [], torch.get_num_threads()

    def attend(threads):  # on a thread of its own, OpenMP starts a new team
        known = {thread.id for thread in psutil.Process().threads()}
        torch.set_num_threads(threads)
        outputs.append(widest().attention(qkv, offsets([900])))
        started.append(len({thread.id for thread in psutil.Process().threads()} - known))

    for threads in (1, 5):
        (thread := threading.Thread(target=attend, args=(threads,))).start()
        thread.join()
    torch.set_num_threads(before)
    assert started[0] == 0 and started[1] >= 4
    assert torch.equal(*outputs)


def test_the_switch_forces_a_narrower_set(monkeypatch):
    for name in (None, *library.available()):
        monkeypatch.setenv(library.SWITCH, name or "none")
        assert library.chosen() == name
    monkeypatch.delenv(library.SWITCH)
    monkeypatch.setattr(library, "available", lambda: tuple(build.INSTRUCTION_SETS))
    assert library.chosen() == "avx512_vnni"
    monkeypatch.setenv(library.SWITCH, "mmx")
    with pytest.raises(ValueError, match="must be one of none, portable"):
        library.chosen()


@pytest.mark.parametrize("compiler", [pytest.param("c++", marks=needs_compiler), "no-such-compiler"])
def test_a_wheel_has_the_kernels_if_there_is_a_compiler(tmp_path, compiler):
    environment = os.environ | {"CXX": compiler, "CXXFLAGS": "-O0"}
    run_python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT, env=environment)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    compiled = compiler != "no-such-compiler"
    assert library.available(tmp_path / "site" / "moonvit3d_kernels" / "cpu") == (
        library.available() if compiled else ()
    )
    assert wheel.name.endswith("-any.whl") != compiled


@needs_compiler
def test_the_arithmetic_of_vnni_attention_in_emulation(tmp_path):
    emulated = ops.Kernels(build.compile_library("portable", tmp_path, ["-O1", "-DEMULATE_VNNI"]))
    torch.manual_seed(0)
    quantized_attention(emulated)
    qkv = torch.randn(50, 3, 2, 72)
    assert not torch.equal(*(emulated.attention(qkv, offsets([50]), quantized=each) for each in (False, True)))


@needs_avx2
def test_16_bit_attention_is_close_to_float32():
    torch.manual_seed(0)
    quantized_attention(ops.Kernels(build.library_path("avx2")), 1e-3)


@needs_compiler
@pytest.mark.parametrize(
    "call",
    [
        *(
            lambda kernels, qkv, each=each: kernels.attention(qkv, torch.tensor(each))
            for each in ([0, 10**6, 8], [-5, 8], [2, 8], [0, 9], [0.0, 8.0], [[0, 8]], [0, 2**32 + 4, 8])
        ),
        lambda kernels, qkv: kernels.attention(qkv.half(), offsets([8])),
        lambda kernels, qkv: kernels.attention(qkv.byte(), offsets([8])),
        lambda kernels, qkv: kernels.attention(qkv[:, :2], offsets([8])),
        lambda kernels, qkv: kernels.convert(Rows(qkv.flatten(1).byte()), torch.float32),
        lambda kernels, qkv: kernels.convert(Rows(qkv.flatten(1), torch.ones(7, 1)), torch.float32),
        lambda kernels, qkv: kernels.gelu(Rows(qkv.flatten(1), None, torch.ones(24).bfloat16()), torch.float32),
        lambda kernels, qkv: kernels.norm(qkv.flatten(1), torch.ones(24), torch.ones(2), 1e-5, False, torch.float32),
        lambda kernels, qkv: kernels.rope(Rows(qkv.flatten(1)), None, qkv.byte()),
    ],
)
def test_what_c_would_trip_over_is_refused(call):
    with pytest.raises(ValueError, match=r"must|expected"):
        call(widest(), torch.ones(8, 3, 2, 4))


@needs_avx2
@pytest.mark.parametrize(
    "call",
    [
        lambda kernels, x, int8: kernels.product(Rows(x), torch.ones(4, 63)),
        lambda kernels, x, int8: kernels.product(Rows(x), torch.ones(64, 4).T),
        lambda kernels, x, int8: kernels.product(Rows(x), x, torch.ones(7)),
        lambda kernels, x, int8: kernels.product(Rows(x), x[:0]),
        lambda kernels, x, int8: kernels.product(Rows(x[:0]), x),
        lambda kernels, x, int8: kernels.product(Rows(x.bfloat16()), x),
        lambda kernels, x, int8: kernels.product(Rows(x.bfloat16()), x.bfloat16()),
        lambda kernels, x, int8: kernels.product(Rows(x), x, out=torch.ones(7, 8)),
        lambda kernels, x, int8: kernels.product(Rows(x), x, out=torch.ones(8, 8).byte()),
        lambda kernels, x, int8: kernels.product(Rows(x), int8),
        lambda kernels, x, int8: kernels.product(Rows(x.byte(), torch.ones(7, 1)), int8),
        lambda kernels, x, int8: kernels.product(Rows(x.repeat(1, 2).byte(), torch.ones(8, 1)), int8),
        lambda kernels, x, int8: kernels.product(Rows(x.byte(), torch.ones(8, 1)), int8._replace(channels=17)),
        lambda kernels, x, int8: kernels.quantize_weight(torch.ones(4, 63)),
    ],
)
def test_what_a_product_would_trip_over_is_refused(call):
    kernels, x = ops.Kernels(build.library_path("avx2")), torch.ones(8, 64)
    int8 = kernels.quantize_weight(x)
    with pytest.raises(ValueError, match=r"must|expected"):
        call(kernels, x, int8)


@pytest.mark.parametrize("name", WITH_PRODUCTS)
def test_a_rows_product_depends_on_neither_the_threads_nor_the_other_rows(monkeypatch, name):
    kernels, x, weight = ops.Kernels(build.library_path(name)), torch.randn(200, 448), torch.randn(40, 448)
    for dtype, each in ((torch.float32, weight), (torch.uint8, kernels.quantize_weight(weight))):
        outputs = []
        for threads, rows in ((1, x), (5, x), (2, x[7:])):
            monkeypatch.setattr(torch, "get_num_threads", lambda threads=threads: threads)
            outputs.append(kernels.product(kernels.convert(Rows(rows), dtype), each, with_gelu=True).values[-193:])
        assert torch.equal(outputs[0], outputs[1]) and torch.equal(outputs[0], outputs[2])
