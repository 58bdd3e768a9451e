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
import warnings
from contextlib import nullcontext
from itertools import count
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from helpers import DATA, K25, MEDIA, assert_same_rows, noise
from material import write_video
from moonvit3d import Encoder, Sampling
from moonvit3d.index import Index, build, build_index, encoding, store
from moonvit3d.index.changes import sha256_of
from moonvit3d.index.header import require_header

OLD_METHODS = DATA / "formats" / "index-old-methods"
CLOCK = count(10**18, 10**9)  # modification times, which are then different however fast the edits come


def old_library(library, name):
    """Puts a stored index beside its two files, which have the times that they had. Gives the index."""
    folder = shutil.copytree(OLD_METHODS / name, library / "index")
    for file in ("grey.jpg", "vfr.mp4"):
        os.utime(shutil.copy(MEDIA / file, library), ns=(10**18, 10**18))
    return folder


def run(library, index, *, kill_at=None, signal_number=None, **options):
    """Gives the hashes of what it began to embed, and whether it finished before the signal at write `kill_at`."""
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        moments, replace, encode = count(), Path.replace, encoding.encode_pieces

        def maybe_die():
            if next(moments) == kill_at:
                signal.raise_signal(signal_number or signal.SIGKILL)

        def logging(encoder, pieces, *rest):
            os.write(writing, "".join(f"{sha256_of(piece.path)} " for piece in pieces).encode())
            return encode(encoder, pieces, *rest)

        Path.replace, encoding.encode_pieces = lambda *paths: (maybe_die(), replace(*paths), maybe_die()), logging
        try:
            build_index(library, index, ENCODER, **options)
            os.write(writing, b"finished")
        except Exception:
            traceback.print_exc()
            os._exit(1)
        finally:
            os._exit(0)

    os.close(writing)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) in (0, -(signal_number or signal.SIGKILL))
    with os.fdopen(reading) as pipe:
        text = pipe.read()
    return text.removesuffix("finished").split(), text.endswith("finished")


def searchable(index):
    hits = Index(index).search(like=np.ones(ENCODER.config.vector_size), top=1000, missing=True)
    return {Path(hit.path).name for hit in hits}


def kill_at_every_write(library, start, clean, *, keeps, may_embed):
    """Copies of `start` are brought up to date, each with a kill at another moment. Gives the number of kills."""
    for moment in count():
        index = shutil.copytree(start, f"{start}-{moment}")
        _, finished = run(library, index, kill_at=moment, prune=True)
        assert keeps <= searchable(index)
        assert len(run(library, index, prune=True)[0]) <= (0 if finished else may_embed)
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


def swap(first, second):
    spare = first.rename(first.with_name("spare"))
    second.rename(first)
    spare.rename(second)


def edit(library, rng):
    files = sorted(library.glob("*/*.png"))
    if len(files) < 2:
        return
    first, second = rng.sample(files, 2)
    other = library / rng.choice("abc") / f"{rng.randrange(8)}.png"  # new, or one that is there
    other.parent.mkdir(exist_ok=True)
    match rng.choice(["write", "touch", "copy", "swap", *(["delete", "rename"] if len(files) > 4 else [])]):
        case "write":
            write_file(other, rng)
        case "touch":
            os.utime(first, ns=(next(CLOCK),) * 2)
        case "copy" if other != first:
            os.utime(shutil.copy(first, other), ns=(next(CLOCK),) * 2)
        case "swap":
            swap(first, second)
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
    """The hash of the content that each file's rows were made from, by its path."""
    opened = store.Store(require_header(library / "index"))
    return {Path(path): record.sha256 for path, record in opened.records.items()}


def checked_run(library, *, prune=None, exclude=(), **options):
    """Gives whether the run finished.

    Content keeps its rows and is not embedded again, unless it is pruned or excluded, or other content took its path.
    """
    before = contents(library)
    excluded = {sha256_of(str(path)) for path in library.glob(f"{exclude}/*")} if exclude else set()

    def may_lose_rows(path):
        if path.parent.name == exclude or (before[path] in excluded and not path.exists()):
            return True
        return sha256_of(str(path)) != before[path] if path.exists() else bool(prune and path.is_relative_to(prune))

    safe = {sha256 for path, sha256 in before.items() if not may_lose_rows(path)}
    embedded, finished = run(prune or library, library / "index", prune=bool(prune), exclude=exclude, **options)
    after = contents(library)
    assert len(embedded) == len(set(embedded))
    assert not safe & set(embedded)
    assert safe <= set(after.values())
    for path in [path for path in before if path.exists() and path.parent.name != exclude]:
        assert after.get(path) in (before[path], sha256_of(str(path))) or (prune and may_lose_rows(path)), path
    return finished


def random_history(folder, seed):
    """Edits, moves, swapped volumes, damage, pruning, exclusions, kills and Ctrl-C. Gives the runs that it stopped."""
    rng, library, stopped, excluded = random.Random(seed), folder / "library", 0, None
    for number in range(9):
        write_file(library / "abc"[number % 3] / f"{number}.png", rng)
    volumes = [folder / "second card", folder / "empty mount point"]
    for number in (0, 20, 21):  # one name is on both cards
        write_file(volumes[0] / f"{number}.png", rng)
    volumes[1].mkdir()
    run(library, library / "index")

    for step in range(8):
        for _ in range(rng.randrange(5)):
            edit(library, rng)
        if rng.random() < 0.6:
            swap(library / "a", rng.choice(volumes))
        if rng.random() < 0.2:
            library = library.rename(folder / f"library-{step}")
            checked_run(library, kill_at=rng.randrange(12))
        if rng.random() < 0.3:
            damage(library / "index", rng)
        if not excluded and rng.random() < 0.2:
            checked_run(library, exclude=(excluded := rng.choice("bc")))
        if not excluded and rng.random() < 0.2:
            checked_run(library, prune=library / "b")

        stop = {"kill_at": rng.randrange(24), "signal_number": rng.choice([signal.SIGKILL, signal.SIGINT])}
        stopped += not checked_run(library, **stop)
        assert not any(path.parent.name == excluded for path in contents(library))

    run(library, library / "index", include=excluded or ())
    run(None, library / "index", prune=True)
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


def upgrade_under_kills(library, name):
    start = old_library(library, name)
    Image.fromarray(noise(16, 16)).save(library / "new.png")
    run(library, library / "clean", sampling=Sampling(fps=1))
    return kill_at_every_write(library, start, library / "clean", keeps={"grey.jpg", "vfr.mp4"}, may_embed=3)


if __name__ == "__main__":
    torch.set_num_threads(1)  # so that it is safe to fork
    warnings.simplefilter("ignore")
    build.isolated_decoding = nullcontext  # each of these many runs would start decoders of its own
    store.COMMIT_SECONDS, store.PART_ROWS = 0, 3
    root, histories = Path(sys.argv[1]), int(sys.argv[2])

    ENCODER = Encoder.from_pretrained(OLD_METHODS / "model", device="cpu")
    build_index([MEDIA / "grey.jpg", MEDIA / "vfr.mp4"], root / "warm-up", ENCODER)  # no child then has imports to do
    stopped = {name: upgrade_under_kills(root / name, name) for name in ("v1", "v3-reuse")}
    ENCODER = Encoder.from_pretrained(K25, device="cpu")
    stopped["update"] = update_under_kills(root / "update")
    stopped["random"] = sum(random_history(root / f"random-{seed}", seed) for seed in range(histories))
    print(json.dumps(stopped))
