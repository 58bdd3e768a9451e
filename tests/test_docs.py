"""The Python snippets of each page run, in order, with tiny checkpoints in place of the models that they name."""

import re

import pytest

from helpers import K25, ROOT, single_frame_vlm, tiny_siglip
from material import photo
from moonvit3d import Encoder
from servers import serving

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "benchmarks/README.md", *sorted(ROOT.glob("docs/*.md"))]
SNIPPET = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
SIGLIP2, SMOLVLM2 = "google/siglip2-base-patch16-224", "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tiny_siglip(folder / "siglip")
    single_frame_vlm().save_pretrained(folder / "vlm")
    return {SIGLIP2: folder / "siglip", SMOLVLM2: folder / "vlm", "moonshotai/Kimi-K2.5": K25}


def write_what_the_pages_take_for_granted(folder, models):
    (folder / "examples").symlink_to(ROOT / "examples")
    (folder / "clips").mkdir()
    photo("chelsea.png").resize((60, 40)).save(folder / "photo.jpg")
    (folder / "clips/labels.csv").write_text("path,label\n../photo.jpg,cat\n../examples/sample.mp4,rocket")
    Encoder.from_pretrained(models[SIGLIP2]).save_pretrained(folder / "my-model")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "page", [each for each in PAGES if SNIPPET.search(each.read_text())], ids=lambda each: each.name
)
def test_the_snippets_run(page, models, tmp_path, monkeypatch, capsys):
    write_what_the_pages_take_for_granted(tmp_path, models)
    monkeypatch.chdir(tmp_path)
    if "onnxruntime" in page.read_text():
        from moonvit3d.export import export_onnx

        export_onnx(Encoder.from_pretrained(K25, device="cpu").model, "tower.onnx")

    names = {"__name__": "__main__"}
    for code in SNIPPET.findall(page.read_text()):
        for name, folder in models.items():
            code = code.replace(name, str(folder))
        code = code.replace(
            "pretrained=True", f"pretrained=True, pretrained_cfg_overlay={{'file': '{models[SIGLIP2]}'}}"
        )
        if "client." not in code:
            exec(compile(code, page.name, "exec"), names)
            continue
        with serving(single_frame_vlm() if "chat" in code else Encoder.from_pretrained(models[SIGLIP2])) as served:
            names["client"] = served.client
            exec(code.replace("127.0.0.1:8000", f"127.0.0.1:{served.port}"), names)
    assert capsys.readouterr().out or "print(" not in "".join(SNIPPET.findall(page.read_text()))


def test_the_readme_states_the_real_shapes(monkeypatch):
    monkeypatch.chdir(ROOT)
    names, checked = {}, 0
    for line in "".join(SNIPPET.findall((ROOT / "README.md").read_text())[:2]).splitlines():
        if stated := re.search(r"# \(([\d, ]+)\)", line):
            assert eval(line, names).shape == eval(stated[1]), line
            checked += 1
        else:
            exec(line, names)
    assert checked == 4


@pytest.mark.parametrize("page", PAGES, ids=lambda each: str(each.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], path
