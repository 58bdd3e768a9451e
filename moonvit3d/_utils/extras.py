"""Optional dependencies."""

from importlib.util import find_spec

_PACKAGES = {
    "transformers": ("transformers", "sentencepiece"),
    "index": ("pyarrow",),
    "dask": ("distributed",),
    "serve": ("fastapi", "uvicorn", "httpx", "prometheus_client", "transformers"),
    "sentence-transformers": ("sentence_transformers", "sentencepiece"),
    "plot": ("matplotlib",),
    "onnx": ("onnx", "onnxscript"),
    "heif": ("pillow_heif",),
    "decord": ("decord",),
}


def require_extra(extra: str, purpose: str, error: type[Exception] = ImportError) -> None:
    """Raise `error` with the install line unless the extra is installed."""
    for package in _PACKAGES[extra]:
        require_package(package, extra, purpose, error)


def require_package(package: str, extra: str, purpose: str, error: type[Exception] = ImportError) -> None:
    """Raise `error` with the install line of `extra` unless this one package of it is installed."""
    if find_spec(package) is None:
        raise error(f"{purpose} needs {package}. In the moonvit3d folder, run: pip install -e '.[{extra}]'")
