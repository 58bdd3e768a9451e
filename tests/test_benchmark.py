"""`moonvit3d benchmark`, FLOP counts, and attention maps."""

import csv
import json
from itertools import pairwise

import pytest
import torch
import transformers
from matplotlib.figure import Figure
from torch.utils.flop_counter import FlopCounterMode

from helpers import (
    K25,
    KERNEL_DEVICE,
    MEDIA,
    ROOT,
    SAMPLE,
    needs_triton,
    noise,
    relative_error,
    run_cli,
    run_example,
    small_config,
)
from material import write_video
from moonvit3d import Clip, MoonViT3D, MoonViT3DConfig, Sampling, pack, plan
from moonvit3d.benchmark import figure, results, scaling
from moonvit3d.benchmark.workload import Workload, peers_of
from moonvit3d.checkpoints.families import moonshot

VERSION_1 = ROOT / "tests/data/formats/benchmark-v1.json"


@pytest.fixture
def figures(monkeypatch):
    drawn, save = [], Figure.savefig
    monkeypatch.setattr(
        Figure, "savefig", lambda self, *args, **kwargs: drawn.append(self) or save(self, *args, **kwargs)
    )
    return drawn


def read_csv(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_benchmark(tmp_path, capsys):
    status, out, _ = run_cli(
        capsys, "benchmark", "--model", K25, "--frames", "9", "--size", "84x56", "-o", tmp_path / "b"
    )
    assert (status, out.startswith("Expect about")) == (0, True)
    (row,) = json.loads((tmp_path / "b.json").read_text())["rows"]
    assert (row["frames"], row["tokens"], row["over_limit"]) == (9, 18, None)
    assert row["flops_per_second"] == row["flops"] / row["seconds"]
    assert (tmp_path / "b.png").read_bytes().startswith(b"\x89PNG")


def test_running_out_of_memory_is_a_row(tmp_path, capsys):
    options = "--model", "k2.5", "--frames", "1,4", "--memory-limit-gb", 0.05, "-o", tmp_path / "b"
    status, out, _ = run_cli(capsys, "benchmark", *options)
    assert (status, out.count("over the memory limit"), "random weights" in out) == (0, 2, True)


def test_benchmark_on_a_video(tmp_path, capsys):
    slides = [noise(56, 84, seed=frame // 20) for frame in range(38)]
    video = write_video(tmp_path / "$a_^$.mkv", slides, fps=2, codec="ffv1", pixel_format="bgr0")
    status, out, err = run_cli(capsys, "benchmark", "--model", K25, "--video", video, "-o", tmp_path / "b")
    assert (status, "only 38 frames" in out, "2 of 10" in out) == (0, True, True), err
    first, _, last = rows = json.loads((tmp_path / "b.json").read_text())["rows"]
    assert [(row["frames"], row["groups_encoded"]) for row in rows] == [(1, 1), (4, 1), (38, 2)]
    assert last["over_one_frame"] == last["seconds"] / first["exact_seconds"]
    assert last["exact_over_one_frame"] == last["exact_seconds"] / first["exact_seconds"]
    assert last["lowest_cosine"] < last["mean_cosine"] < 1  # the last group is shorter than the one that stands in
    assert (tmp_path / "b.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("counts", [[1, 4, 8], [1, 2, 3, 4, 16, 64, 256, 1000, 1500, 2000]], ids=str)
def test_the_plots_labels_do_not_overlap(tmp_path, figures, counts):
    row = results.read_rows(VERSION_1)[0]
    figure.draw_scaling(
        tmp_path / "b.png", [[row | {"frames": n, "model_flops": n * 1e12, "tokens": n * 100} for n in counts]]
    )
    figures[0].draw_without_rendering()
    for axes in figures[0].axes:
        boxes = [label.get_window_extent() for label in axes.get_xticklabels(which="both") if label.get_text()]
        assert len(boxes) >= 3
        assert all(left.x1 < right.x0 for left, right in pairwise(boxes))


@pytest.mark.parametrize(
    "option",
    [
        ("--frames", "0"),
        ("--frames", "1,,2"),
        ("--size", "224"),
        ("--size", "0x9"),
        ("--fps", "2"),
        ("--size", "9x9", "--video", SAMPLE),
        ("--video", MEDIA / "grey.jpg"),
    ],
)
def test_nonsense_benchmarks(capsys, option):
    assert option[0] in run_cli(capsys, "benchmark", "--model", "k2.5", *option)[2]


def test_an_option_that_would_be_ignored_or_mislabelled_is_refused(tmp_path, capsys):
    for arguments, message in [
        ((VERSION_1, "--dtype", "bfloat16"), "--dtype does not apply"),
        ((VERSION_1, "--model", "k3"), "--model does not apply"),
        (("--model", "k3", "--backend", "transformers"), "backend must be one of"),
    ]:
        status, _, errors = run_cli(capsys, "benchmark", *arguments, "-o", tmp_path / "b")
        assert (status, message in errors, list(tmp_path.iterdir())) == (1, True, [])


def test_lists_make_series_that_are_drawn_again_beside_an_old_run(tmp_path, capsys, figures):
    options = "--model", K25, "--layers", 1, "--frames", "8,1", "--size", "56x56", "--attention", "frame,group,full"
    assert run_cli(capsys, "benchmark", *options, "-o", tmp_path / "b", "--format", "svg")[0] == 0
    rows = [row for row in read_csv(tmp_path / "b.csv") if row["frames"] == "8"]
    assert [(row["attention"], row["groups"], row["tokens"]) for row in rows] == [
        ("frame", "8", "32"), ("group", "2", "8"), ("full", "1", "32"),
    ]  # fmt: skip
    whole = [Workload(model=str(K25), width=56, height=56, attention=row["attention"]).plan(8).flops for row in rows]
    assert [int(row["model_flops"]) for row in rows] == whole
    assert "1 of 2 layers, no projector" in figures[0].get_suptitle() and "<svg" in (tmp_path / "b.svg").read_text()

    assert run_cli(capsys, "benchmark", tmp_path / "b.json", VERSION_1, "-o", tmp_path / "both.pdf")[0] == 0
    old = json.loads(VERSION_1.read_text())["rows"]
    assert [float(row["seconds"]) for row in read_csv(tmp_path / "both.csv")[6:]] == [row["seconds"] for row in old]
    assert (len(figures[1].legends[0].get_texts()), (tmp_path / "both.pdf").read_bytes()[:4]) == (4, b"%PDF")
    for other in (SAMPLE, K25 / "config.json"):
        assert "is no result of" in run_cli(capsys, "benchmark", other, "-o", tmp_path / "c")[2]


def test_a_shortened_tower_does_not_flatter_groups(tmp_path, figures):
    workloads = [Workload(model="k2.5", width=224, height=224, layers=1, attention=kind) for kind in ("frame", "group")]
    frame, group = (scaling._counts(each, 4) for each in workloads)
    assert group["model_flops"] / frame["model_flops"] == pytest.approx(1.09, abs=0.005)
    assert group["flops"] / frame["flops"] == pytest.approx(1.09, abs=0.02)


@pytest.mark.parametrize("version", [2, 3])
def test_flops_are_drawn_for_the_whole_model_and_memory_from_zero(tmp_path, figures, version):
    rows = results.read_rows(VERSION_1.with_name(f"benchmark-v{version}.json"))
    assert (rows[0]["layers"], rows[0]["projector_dropped"]) == ("1 of 27", version == 3)
    figure.draw_scaling(tmp_path / "b.png", [rows])
    _, memory, flops, _ = figures[0].axes
    assert (memory.get_yscale(), memory.get_ylim()[0]) == ("linear", 0)
    assert flops.lines[0].get_ydata()[0] == plan(noise(28, 28), "k2.5").flops / 1e9


def test_a_point_past_the_time_limit_is_predicted_and_dashed(tmp_path, figures):
    workload = Workload(model=str(K25), width=56, height=56, attention="full")
    measured, over = rows = list(scaling.measure_series(workload, [4, 100_000], 5, 1e10))
    assert (measured["over_limit"], over["over_limit"], "seconds" in over) == (None, "time", False)
    assert over["predicted_seconds"] == pytest.approx(measured["seconds"] * over["flops"] / measured["flops"])
    figure.draw_scaling(tmp_path / "b.png", [[row | {"hardware": "a CPU"} for row in rows]])
    (dashed,) = (line for line in figures[0].axes[0].lines if line.get_linestyle() == "--")
    assert list(dashed.get_xdata()) == [4, 100_000]


@pytest.mark.parametrize(
    ("model", "attention", "peer"),
    [
        *((str(K25), each, False) for each in ("frame", "group", "full")),
        ("k2.5", "group", True),
        ("siglip-base", "frame", True),
    ],
)
def test_each_series_does_the_work_that_it_reports(model, attention, peer):
    workload = Workload(model=model, width=112, height=112, layers=1, attention=attention, device="cpu")
    workload = peers_of([workload])[0] if peer else workload
    run = workload.runner()
    with FlopCounterMode(display=False) as counter:
        run(workload.clip(8))
    pool = 0.25 if model == "siglip-base" else 0  # beside one layer, its attention pool counts
    assert counter.get_total_flops() == pytest.approx(workload.plan(8).flops, rel=0.1 + pool)


def test_transformers_has_no_full_attention_and_no_k3():
    assert peers_of([Workload(model="k2.5", width=28, height=28, attention="full")]) == []
    assert peers_of([Workload(model="k3", width=28, height=28)]) == []


def test_plan_takes_an_architectures_name(capsys):
    planned = json.loads(run_cli(capsys, "plan", SAMPLE, "--model", "k2.5", "--json")[1])
    assert planned["flops"] == plan(SAMPLE, MoonViT3DConfig()).flops


@pytest.mark.parametrize("backend", ["torch", "cpu", "int8", pytest.param("triton", marks=needs_triton)])
def test_torchs_flop_counter_agrees_with_plan(backend):
    config = small_config(hidden_size=64, intermediate_size=128, num_attention_heads=2)
    model, clip = (
        MoonViT3D(config, backend="cpu" if backend == "int8" else backend).eval(),
        Clip([noise(112, 112)] * 4, fps=2),
    )
    model.quantize_int8() if backend == "int8" else model.to(KERNEL_DEVICE if backend == "triton" else "cpu")
    packed = pack([clip], config)
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        model(packed.pixel_values, packed.grid_thw)
    assert counter.get_total_flops() == pytest.approx(plan(clip, config).flops, rel=0.01)


def test_attention_maps_are_those_of_transformers_eager_attention(monkeypatch):
    from transformers.models.kimi_k25 import modeling_kimi_k25

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    theirs = transformers.Kimi_K25VisionModel(transformers.Kimi_K25VisionConfig(**sizes, initializer_range=0.2)).eval()
    theirs.set_attn_implementation("eager")
    model = MoonViT3D(config := MoonViT3DConfig(**sizes, projector="none")).eval()
    model.load_state_dict(moonshot.convert(config, theirs.state_dict())[1])

    eager, weights = modeling_kimi_k25.eager_attention_forward, []
    monkeypatch.setattr(
        modeling_kimi_k25, "eager_attention_forward", lambda *a, **k: weights.append(eager(*a, **k)) or weights[-1]
    )
    patches, grids = torch.randn(8 + 72, 3, 14, 14), torch.tensor([[1, 2, 4], [3, 4, 6]])
    theirs(patches, grids)
    maps = model.attention_maps(patches, grids, 8 + 31, layers=[0, -1])
    for ours, (_, expected) in zip(maps, weights[1::2], strict=True):  # two groups in each of two layers
        assert ours.shape == (2, 3, 4, 6) and ours.max() > 2 / 72
        assert relative_error(ours.flatten(1), expected[0, :, 31]) < 1e-5

    (apart,) = model.attention_maps(patches, grids, 8 + 31, sampling=Sampling(frames_apart=True))
    torch.testing.assert_close(apart.sum((2, 3)), torch.tensor([[0.0, 1, 0]] * 2))


def test_the_attention_example(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    *shares, _ = run_example("attention.py", capsys).splitlines()
    assert len(shares) == 12 and all(0 < float(line.split()[2].rstrip("%")) < 100 for line in shares)
    assert (tmp_path / "attention.png").read_bytes().startswith(b"\x89PNG")
