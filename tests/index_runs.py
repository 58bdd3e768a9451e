"""Index runs that are killed. Usage: index_runs.py FOLDER HISTORIES. Prints how many were, in each scenario.

Every run is a forked child of this script, which so imports torch and loads the model only once.
"""

import json
import os
import random
import shutil
import signal
import sys
import traceback
from contextlib import nullcontext
from itertools import count
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from helpers import K25, assert_same_rows, noise
from material import write_video
from moonvit3d import Encoder
from moonvit3d.index import Index, build, build_index, store
from moonvit3d.index.changes import sha256_of

CLOCK = count(10**18, 10**9)  # modification times, which are then different however fast the edits come


def run(library, index, *, kill_at=None, signal_number=signal.SIGKILL, **options):
    """Gives the number of files that were embedded, or None if the signal came before or after write `kill_at`."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        moments, replace = count(), Path.replace

        def maybe_die():
            if next(moments) == kill_at:
                signal.raise_signal(signal_number)

        Path.replace = lambda *paths: (maybe_die(), replace(*paths), maybe_die())
        try:
            os.write(writing, str(build_index(library, index, ENCODER, **options).indexed).encode())
        except Exception:
            traceback.print_exc()
            os._exit(1)
        finally:
            os._exit(0)

    os.close(writing)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) in (0, -signal_number)
    with os.fdopen(reading) as pipe:
        return json.loads(pipe.read() or "null")


def searchable(index):
    return {hit.path for hit in Index(index).search(like=np.ones(ENCODER.config.hidden_size), top=1000)}


def kill_at_every_write(library, start, clean, *, keeps, may_embed):
    """Copies of `start` are brought up to date, each with a kill at another moment. Gives the number of kills."""
    for moment in count():
        index = shutil.copytree(start, f"{start}-{moment}")
        finished = run(library, index, kill_at=moment) is not None
        assert keeps <= searchable(index)
        assert run(library, index) <= may_embed
        assert_same_rows(index, clean)
        assert all(path.match("part-*.parquet") for path in Path(index).iterdir())
        if finished:
            return moment


def write_file(path, rng):
    """Few seeds and sizes, so that copies and equal sizes come about by chance."""
    path.parent.mkdir(parents=True, exist_ok=True)
    seed, kind = rng.randrange(12), rng.random()
    if kind < 0.1:
        path.write_text("not a picture")
    elif kind < 0.35:
        write_video(path.with_suffix(".mp4"), noise(5 + seed % 2 * 4, 16, 16, seed=seed), fps=2).rename(path)
    else:
        Image.fromarray(noise(16, 16, seed=seed)).save(path, "BMP")
    os.utime(path, ns=(next(CLOCK),) * 2)


def edit(library, rng, unplugged):
    files = sorted(library.glob("*/*.png"))
    if len(files) < 2:
        return
    first, second = rng.sample(files, 2)
    other = (
        library / rng.choice([name for name in "abc" if name != unplugged]) / f"{rng.randrange(8)}.png"
    )  # new, or one that is there
    other.parent.mkdir(exist_ok=True)
    match rng.choice(["write", "touch", "copy", "swap", *(["delete", "rename"] if len(files) > 4 else [])]):
        case "write":
            write_file(other, rng)
        case "touch":
            os.utime(first, ns=(next(CLOCK),) * 2)
        case "copy" if other != first:
            os.utime(shutil.copy(first, other), ns=(next(CLOCK),) * 2)
        case "swap":
            spare = first.rename(library / "spare")
            second.rename(first)
            spare.rename(second)
        case "delete":
            first.unlink()
        case "rename":
            first.rename(other)


def damage(index, rng):
    part = rng.choice(sorted(index.glob("part-*.parquet")))
    match rng.choice(["overwrite", "truncate", "delete", "copy"]):
        case "overwrite":
            with part.open("r+b") as file:
                file.seek(rng.randrange(part.stat().st_size))
                file.write(rng.randbytes(64))
        case "truncate":
            os.truncate(part, rng.randrange(part.stat().st_size))
        case "delete":
            part.unlink()
        case "copy":
            shutil.copy(part, part.with_stem(f"{part.stem} (copy)"))


def contents(library):
    """The hash of the content that each file's rows were made from, by its name inside the library."""
    opened = store.Store(library / "index", store.require_header(library / "index"))
    return {os.path.relpath(path, library): record.sha256 for path, record in opened.records.items()}


def check_the_rule(library, before, unplugged, excluded):
    """Rows go only when their file is gone or excluded, or has changed and its new rows are there."""
    after = contents(library)
    for name, sha256 in before.items():
        if excluded and name.startswith(f"{excluded}/"):
            continue
        if unplugged and name.startswith(f"{unplugged}/"):
            assert after.get(name) == sha256 or sha256 in after.values(), name  # a copy may pass for a move
        elif (library / name).exists():
            assert after.get(name, "none") in (sha256, sha256_of(str(library / name))), name


def random_history(folder, seed):
    """Edits, moves, unplugging, damage, exclusions, kills and Ctrl-C. Gives the number of runs that were stopped."""
    rng, library, stopped, unplugged, excluded = random.Random(seed), folder / "library", 0, None, None
    for number in range(9):
        write_file(library / "abc"[number % 3] / f"{number}.png", rng)
    run(library, library / "index")

    for step in range(8):
        for _ in range(rng.randrange(5)):
            edit(library, rng, unplugged)
        if unplugged and rng.random() < 0.5:
            (folder / "drive").replace(library / unplugged)
            unplugged = None
        elif not unplugged and rng.random() < 0.4:
            (library / (unplugged := rng.choice("abc"))).rename(folder / "drive")
            (library / unplugged).mkdir()
        elif not unplugged and rng.random() < 0.3:
            library = library.rename(folder / f"library-{step}")
            run(library, library / "index", kill_at=rng.randrange(12))
        if rng.random() < 0.3:
            damage(library / "index", rng)
        if not excluded and rng.random() < 0.2:
            excluded = rng.choice("abc")
            run(library, library / "index", exclude=excluded)

        before = contents(library)
        stop = {"kill_at": rng.randrange(16), "signal_number": rng.choice([signal.SIGKILL, signal.SIGINT])}
        stopped += run(library, library / "index", **stop) is None
        check_the_rule(library, before, unplugged, excluded)
        assert not any(name.startswith(f"{excluded}/") for name in contents(library))

    if unplugged:
        (folder / "drive").replace(library / unplugged)
    run(library, library / "index", prune=True, include=excluded or ())
    run(library, folder / "clean")
    assert_same_rows(library / "index", folder / "clean")
    actual, expected = (Index(each).info() for each in (library / "index", folder / "clean"))
    assert (actual.failures, actual.missing, actual.damaged_parts) == (expected.failures, [], [])
    return stopped


def update_under_kills(folder):
    (library := folder / "library").mkdir(parents=True)
    for number in range(5):
        Image.fromarray(noise(16, 16, seed=number)).save(library / f"{number}.png")
    run(library, folder / "index")
    (library / "0.png").unlink()
    (library / "1.png").rename(library / "renamed.png")
    shutil.copy(library / "2.png", library / "copy.png")
    for number in (3, 5):
        Image.fromarray(noise(20, 20, seed=number)).save(library / f"{number}.png")
    run(library, folder / "clean")
    keeps = searchable(folder / "index") & searchable(folder / "clean")
    assert len(keeps) == 3
    return kill_at_every_write(library, folder / "index", folder / "clean", keeps=keeps, may_embed=2)


def upgrade_under_kills(folder):
    """The caller has put a library, its version 1 index and a clean index there."""
    keeps = searchable(folder / "clean")
    return kill_at_every_write(folder / "library", folder / "index", folder / "clean", keeps=keeps, may_embed=0)


if __name__ == "__main__":
    torch.set_num_threads(1)  # so that it is safe to fork
    ENCODER = Encoder.from_pretrained(K25, device="cpu")
    build.isolated_decoding = nullcontext  # each of these many runs would start decoders of its own
    store.COMMIT_SECONDS, store.PART_ROWS = 0, 3
    root, histories = Path(sys.argv[1]), int(sys.argv[2])
    build_index(root / "upgrade" / "library", root / "warm-up", ENCODER)  # so that no child has lazy imports to do
    stopped = {
        "update": update_under_kills(root / "update"),
        "upgrade": upgrade_under_kills(root / "upgrade"),
        "random": sum(random_history(root / f"random-{seed}", seed) for seed in range(histories)),
    }
    print(json.dumps(stopped))
