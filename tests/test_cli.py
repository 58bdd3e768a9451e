import json
import logging
import shutil
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import moonvit3d
from helpers import DATA, K25, MEDIA, SAMPLE, TINY_SIGLIP, copy_checkpoint, needs_triton, run_cli, run_python
from moonvit3d import Embedding, Encoder, Sampling
from moonvit3d.cli import app
from moonvit3d.cli.options import Loading, sampling_flags
from moonvit3d.model import loading

COMMANDS = [command.callback.__name__ for command in app.registered_commands]
VLM = DATA / "formats" / "pair-v1"


def test_help_does_not_import_torch():
    result = run_python("-X", "importtime", "-m", "moonvit3d", "embed", "--help")
    assert "--max-patches" in result.stdout
    assert "torch" not in result.stderr


def test_version(capsys):
    assert run_cli(capsys, "--version") == (0, f"moonvit3d {version('moonvit3d')}\n", "")
    assert moonvit3d.__version__ == version("moonvit3d")


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example_and_a_whole_summary(capsys, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "80")
    own, overview = run_cli(capsys, command, "--help")[1], run_cli(capsys, "--help")[1]
    assert f"moonvit3d {command} " in own.partition("Example")[2]
    assert "list[" not in own
    (summary,) = (line for line in overview.splitlines() if line.startswith(f"  {command} "))
    assert not summary.endswith("...")


def test_a_bug_is_not_blamed_on_the_file(capsys, monkeypatch):
    monkeypatch.setattr("moonvit3d.inference.planning._summarise", lambda *_: {}["grid"])
    for arguments in (["--verbose", "plan", SAMPLE], ["plan", SAMPLE, "--verbose"]):
        status, _, err = run_cli(capsys, *arguments, "--model", K25)
        assert (status, "Traceback" in err, "planning.py" in err) == (1, True, True)
    status, _, err = run_cli(capsys, "plan", SAMPLE, "--model", K25)
    assert (status, err.count("\n"), "bug in moonvit3d, not a bad file (KeyError" in err) == (1, 1, True)
    assert not logging.getLogger("moonvit3d").handlers


def test_embed_opens_its_file_once(tmp_path, capsys, monkeypatch):
    opened, real_open = [], Path.open
    monkeypatch.setattr(
        Path, "open", lambda path, *rest, **named: opened.append(path) or real_open(path, *rest, **named)
    )
    for media in (SAMPLE, MEDIA / "grey.jpg"):
        status, _, err = run_cli(capsys, "embed", media, "-o", tmp_path / "out", "--model", K25, "--workers", 2)
        assert (status, opened.count(media), err.startswith(f"Loading {K25}\n")) == (0, 1, True)


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(frames_apart=True, start_seconds=0),
        Sampling(frames_apart=False, split_at_cuts=True),
    ],
    ids=repr,
)
def test_sampling_flags_give_the_sampling_back(tmp_path, capsys, sampling):
    run_cli(capsys, "embed", MEDIA / "grey.jpg", "-o", tmp_path / "out", "--model", K25, *sampling_flags(sampling))
    assert Embedding.load(tmp_path / "out").sampling == sampling


@pytest.mark.parametrize(
    ("model", "cpu", "options", "expected"),
    [
        (K25, {"bfloat16", "int8"}, {}, (torch.bfloat16, None)),
        (K25, {"int8"}, {}, (torch.float32, None)),
        (K25, {"bfloat16"}, {"dtype": "float32"}, (torch.float32, None)),
        pytest.param(K25, {"bfloat16"}, {"backend": "triton"}, (torch.float32, None), marks=needs_triton),
        (TINY_SIGLIP, {"bfloat16", "int8"}, {}, (torch.float32, "int8")),
        (TINY_SIGLIP, {"bfloat16"}, {}, (torch.bfloat16, None)),
        (TINY_SIGLIP, {"int8"}, {"dtype": "float32"}, (torch.float32, None)),
        (TINY_SIGLIP, {"int8"}, {"backend": "torch"}, (torch.float32, None)),
    ],
)
def test_the_precision_that_commands_choose(monkeypatch, model, cpu, options, expected):
    monkeypatch.undo()
    monkeypatch.setattr(loading, "has_bfloat16", lambda: "bfloat16" in cpu)
    monkeypatch.setattr(loading, "has_good_int8", lambda: "int8" in cpu)
    chosen = Loading(str(model), device="cpu", **options).load(fastest=True).model
    assert (chosen.dtype, chosen.identity.quantize) == expected
    exact = Encoder.from_pretrained(model, device="cpu").model
    assert (exact.dtype, exact.identity.quantize) == (torch.float32, None)


@pytest.mark.filterwarnings("ignore:The projector is untrained")
def test_ask_runs_in_bfloat16_where_the_cpu_has_it(tmp_path, capsys, monkeypatch):
    from moonvit3d.vlm import VideoLM

    monkeypatch.undo()
    loaded, load = [], VideoLM.from_pretrained
    monkeypatch.setattr(VideoLM, "from_pretrained", lambda *a, **k: loaded.append(load(*a, **k)) or loaded[-1])
    monkeypatch.setattr(loading, "has_bfloat16", lambda: True)
    common, stored = ("--model", VLM, "--device", "cpu"), tmp_path / "float32.safetensors"
    run_cli(capsys, "embed", MEDIA / "grey.jpg", "-o", stored, *common)
    for media in (MEDIA / "grey.jpg", stored):
        status, _, err = run_cli(capsys, "ask", media, "What?", "--max-new-tokens", 2, "--workers", 3, *common)
        assert (status, "Expect about" in err) == (0, True), err
    vlm = loaded[0]
    assert (vlm.encoder.model.dtype, vlm.language_model.dtype, vlm.encoder.workers) == (torch.bfloat16,) * 2 + (3,)


def test_search_jobs_run_in_bfloat16_where_the_cpu_has_it(tmp_path, capsys, monkeypatch):
    monkeypatch.undo()
    dtypes, load = [], Encoder.from_pretrained

    def load_and_note(*args, **kwargs):
        dtypes.append((encoder := load(*args, **kwargs)).model.dtype)
        return encoder

    monkeypatch.setattr(Encoder, "from_pretrained", load_and_note)
    monkeypatch.setattr(loading, "has_bfloat16", lambda: True)
    photo, search = MEDIA / "grey.jpg", ("search", tmp_path / "index", "--like", MEDIA / "grey.jpg")
    for command in (
        ("index", photo, "-o", tmp_path / "index", "--model", K25, "--workers", 1),
        search,
        (*search, "--dtype", "float32"),
        ("embed", photo, "-o", tmp_path / "out", "--model", K25),
    ):
        assert run_cli(capsys, *command, "--device", "cpu")[0] == 0
    assert dtypes == [torch.bfloat16, torch.bfloat16, torch.float32, torch.float32]


@pytest.mark.parametrize(
    "option",
    [("--max-new-tokens", 0), ("--start-seconds", 99), ("--workers", 0), ("--decoder", "vlc"), ("--dtype", "x")],
)
def test_ask_checks_its_options_before_loading(capsys, option):
    status, _, err = run_cli(capsys, "ask", SAMPLE, "What?", "--model", VLM, *option)
    assert (status, err.count("\n"), option[0][2:].replace("-", "_") in err.replace("-", "_")) == (1, 1, True)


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
        ([SAMPLE, "--workers", "0"], "workers"),
        ([SAMPLE, "--decoder", "vlc"], "decoder"),
        ([SAMPLE, "--backend", "tpu"], "backend"),
        ([SAMPLE, "--model", MEDIA], "has no config.json"),
        ([SAMPLE, "--model", "k2.5"], "k2.5: names an architecture"),
        ([SAMPLE, "--dtype", "int8"], "--quantize int8"),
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


def test_a_png_is_not_written_under_another_formats_name(tmp_path, capsys):
    for command in (
        ("search", tmp_path, "a cat", "--sheet", tmp_path / "hits.jpg"),
        ("timeline", SAMPLE, "a cat", "--model", TINY_SIGLIP, "--plot", tmp_path / "timeline.pdf"),
    ):
        status, _, err = run_cli(capsys, *command)
        assert (status, err.count("\n"), "Name it NAME.png" in err, list(tmp_path.iterdir())) == (1, 1, True, [])


def test_an_embeddings_suffix_may_be_in_upper_case(tmp_path, capsys):
    saved, model = tmp_path / "SAMPLE.SAFETENSORS", ("--model", TINY_SIGLIP)
    run_cli(capsys, "embed", SAMPLE, "-o", saved, *model)
    status, out, _ = run_cli(capsys, "timeline", saved, "a cat", "--min-score", 0, "--json", *model)
    assert (status, [(each["label"], each["end_seconds"]) for each in json.loads(out)]) == (0, [("a cat", 6)])
