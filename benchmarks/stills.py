"""Peak memory and time to read a 12-megapixel photo in each format, beside Pillow's decoding alone. Linux only."""

import re
import tempfile
import timeit
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pillow_heif
from PIL import Image

from material import photo
from moonvit3d.media import open_media

SIZE = (4000, 3000)
FORMATS = {
    "JPEG": ("JPEG", {"quality": 92}),
    "PNG": ("PNG", {"compress_level": 1}),
    "TIFF, LZW": ("TIFF", {"compression": "tiff_lzw"}),
    "Progressive JPEG": ("JPEG", {"progressive": True}),
    "HEIC": ("HEIF", {"enc_params": {"preset": "ultrafast"}}),
    "AVIF": ("AVIF", {"speed": 10}),
    "Progressive JPEG, 4:4:4": ("JPEG", {"progressive": True, "subsampling": 0}),
    "WebP": ("WEBP", {"method": 0}),
}


def read(path: Path) -> None:
    with open_media(path) as source:
        for _ in source.strips():
            pass


def peak_bytes() -> int:
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def bytes_per_pixel(path: Path) -> float:
    before = peak_bytes()
    read(path)
    return (peak_bytes() - before) / (SIZE[0] * SIZE[1])


def main() -> None:
    pillow_heif.register_heif_opener()
    picture = photo("astronaut.png").resize(SIZE)
    print("| Format | Bytes per pixel | Time, over Pillow's |\n|---|---|---|")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        path = Path(folder) / "photo"
        for name, (kind, options) in FORMATS.items():
            picture.save(path, kind, **options)
            ours = min(timeit.repeat(lambda: read(path), number=1))
            pillow = min(timeit.repeat(lambda: Image.open(path).load(), number=1))
            print(f"| {name} | {pool.submit(bytes_per_pixel, path).result():.1f} | {ours / pillow:.2f} |")


if __name__ == "__main__":
    main()
