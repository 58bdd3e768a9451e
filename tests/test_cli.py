import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from helpers import K25, MEDIA, ROOT, SAMPLE, copy_checkpoint, needs_triton, run_cli, run_python
from moonvit3d import Embedding, Encoder, Sampling


def test_help_does_not_import_torch():
    result = run_python("-X", "importtime", "-m", "moonvit3d", "embed", "--help")
    assert "--max-patches" in result.stdout
    assert "torch" not in result.stderr


def test_embed(tmp_path, capsys, tiny):
    output = tmp_path / "new folder" / "out.safetensors"
    status, out, err = run_cli(capsys, "embed", SAMPLE, "-o", output, "--model", K25, "--fps", 1, "--device", "cpu")
    assert (status, out.startswith(str(output)), "100%" in err and "left" in err) == (0, True, True)
    assert torch.equal(Embedding.load(output).tokens, tiny.encode(SAMPLE, Sampling(fps=1)).tokens)
    assert run_cli(capsys, "embed", SAMPLE, "-o", output, "--model", K25, "--no-tokens")[0] == 0
    assert Embedding.load(output).tokens is None
    assert list(output.parent.iterdir()) == [output]


def test_plan(capsys):
    planned = json.loads(run_cli(capsys, "plan", SAMPLE, "--json")[1])
    assert (planned["frames"], planned["groups"], planned["tokens"]) == (12, 3, 3 * 10 * 19)
    out = run_cli(capsys, "plan", SAMPLE, "--model", K25, "--num-frames", 5)[1]
    assert [line.split()[:2] for line in out.splitlines()[:4]] == [
        ["frames", "5"],
        ["grid", "4x8"],
        ["groups", "2"],
        ["tokens", "16"],
    ]


def test_extract_keeps_the_stored_dtype(tmp_path, capsys, tiny):
    assert run_cli(capsys, "extract", K25, tmp_path / "tower")[0] == 0
    assert {tensor.dtype for tensor in load_file(tmp_path / "tower" / "model.safetensors").values()} == {torch.bfloat16}
    assert Encoder.from_pretrained(tmp_path / "tower").model.identity.fingerprint == tiny.model.identity.fingerprint


def test_an_input_is_never_overwritten(tmp_path, capsys):
    video, model = shutil.copy(SAMPLE, tmp_path), copy_checkpoint(tmp_path)
    (tmp_path / "link").symlink_to(video)
    for output in (video, tmp_path / "link", model / "config.json"):
        assert "overwrite" in run_cli(capsys, "embed", video, "-o", output, "--model", model)[2]
    assert "overwrite" in run_cli(capsys, "extract", model, model)[2]
    assert (tmp_path / "sample.mp4").read_bytes() == SAMPLE.read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([MEDIA / "truncated_half.mp4"], "truncated_half.mp4: is truncated"),
        (["absent.mp4"], "absent.mp4"),
        ([SAMPLE, "--fps", "-1"], "fps must be"),
        ([SAMPLE, "--fps", "fast"], "--fps"),
        ([SAMPLE, "--speed", "2"], "--speed"),
        ([SAMPLE, "--backend", "tpu"], "backend"),
        ([SAMPLE, "--model", MEDIA], "has no config.json"),
        ([SAMPLE, "-o", MEDIA], "folder"),
    ],
)
def test_bad_input_is_one_line_and_no_output(tmp_path, capsys, arguments, message):
    status, out, err = run_cli(capsys, "embed", "-o", tmp_path / "out", "--model", K25, *arguments)
    assert (status in (1, 2), out, err.count("\n"), list(tmp_path.iterdir())) == (True, "", 1, [])
    assert message in err


def test_tokens_that_would_not_fit_are_refused_before_the_weights_load(tmp_path, capsys):
    config = json.loads((K25 / "config.json").read_text())
    config["vision_config"]["text_hidden_size"] = 7168
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert (
        "--no-tokens" in run_cli(capsys, "embed", SAMPLE, "-o", tmp_path / "out", "--model", tmp_path, "--fps", 3e5)[2]
    )


def test_benchmark(tmp_path, capsys):
    status, out, _ = run_cli(
        capsys, "benchmark", "--model", K25, "--frames", "9", "--size", "84x56", "-o", tmp_path / "b"
    )
    assert (status, out.startswith("Expect about")) == (0, True)
    (row,) = json.loads((tmp_path / "b.json").read_text())["rows"]
    assert (row["frames"], row["tokens"], row["out_of_memory"]) == (9, 18, False)
    assert row["flops_per_second"] == row["flops"] / row["seconds"]
    assert (tmp_path / "b.png").read_bytes().startswith(b"\x89PNG")


def test_running_out_of_memory_is_a_row(tmp_path, capsys):
    options = "--model", "k2.5", "--frames", "1,4", "--memory-limit-gb", 0.05, "-o", tmp_path / "b"
    status, out, _ = run_cli(capsys, "benchmark", *options)
    assert (status, out.count("out of memory"), "random weights" in out) == (0, 2, True)


@pytest.mark.parametrize("option", [("--frames", "0"), ("--frames", "1,,2"), ("--size", "224"), ("--size", "0x9")])
def test_nonsense_benchmarks(capsys, option):
    assert option[0] in run_cli(capsys, "benchmark", "--model", "k2.5", *option)[2]


@needs_triton
def test_the_gpu_benchmark_in_its_cpu_mode(tmp_path):
    run_python(ROOT / "benchmarks" / "gpu.py", "--cpu", "--output", tmp_path / "gpu.json")
    rows = json.loads((tmp_path / "gpu.json").read_text())["rows"]
    assert {row["op"] for row in rows if row.get("passed")} == {"attention", "rope", "pool_merge", "add_norm", "tower"}
    assert any(row["op"] == "sweep" and "ms" in row for row in rows)
