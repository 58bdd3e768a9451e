#!/usr/bin/env bash
# Runs tests in Windows' Python under Wine, or in Arm's under QEMU, from Debian on x86-64. See docs/platforms.md.
# Usage: scripts/test_on.sh windows|arm [pytest's arguments]. All that it installs goes into build/windows or build/arm.
set -euo pipefail
cd "$(dirname "$0")/.."
system=${1:?Name the system: windows or arm}
shift
home=$PWD/build/$system

# pip reads dependency markers for this machine, and would fetch CUDA for torch. So the packages that need torch are
# installed without their dependencies, and those are listed here, along with the ones that only Windows needs.
packages=(
    av colorama distributed einops fastapi filelock httpx huggingface_hub jinja2 matplotlib networkx numpy openai pandas
    pillow pillow-heif prometheus-client protobuf psutil pyarrow pytest rich safetensors sentencepiece setuptools sympy
    tokenizers transformers typer tzdata uvicorn
)

# Usage: install_once "conda's platform and packages" "pip's platforms" "the packages that need torch"
install_once() {
    [[ -f $home/installed && $(<"$home/installed") == "$* ${packages[*]}" ]] && return
    rm -rf "$home"
    micromamba create --yes --quiet --prefix "$home/python" --channel conda-forge --platform $1
    local pip="${PYTHON:-python3} -m pip install --quiet --no-compile --python-version 3.11 --only-binary :all: $2"
    $pip --target "$home/site" "${packages[@]}"
    $pip --target "$home/site" --no-deps accelerate timm $3
    echo "$* ${packages[*]}" >"$home/installed"
}

unset PYTHONDONTWRITEBYTECODE # compiling torch in every process would take most of the time
export OMP_NUM_THREADS=1
case $system in
windows)
    install_once "win-64 python=3.11 vc14_runtime" "--platform win_amd64" "torch==2.14.1 torchvision==0.29.1"
    export WINEPREFIX=$home/wine WINEDEBUG=-all LC_ALL=C.UTF-8
    # Wine must fetch no add-ons and open no debugger, and NumPy and torch need Microsoft's own C runtime.
    export WINEDLLOVERRIDES="mscoree,mshtml,winedbg.exe=;ucrtbase,msvcp140,msvcp140_atomic_wait,vcruntime140,vcruntime140_1=n,b"
    export KMP_AFFINITY=disabled # Intel's OpenMP would call a function that Wine 8 lacks
    export WINEPATH="Z:$home/python;Z:$home/python/Library/bin" PYTHONPATH="Z:$home/site;Z:$PWD;Z:$PWD/kernels"
    [[ -d $WINEPREFIX ]] || wine winecfg -v win10
    # Libraries in Rust take random bytes from a DLL that Wine 8 lacks. This one forwards to an older function.
    printf 'EXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >"$home/random.def"
    x86_64-w64-mingw32-ld --shared --entry 0 "$home/random.def" -o "$home/python/bcryptprimitives.dll"
    trap 'wineserver --kill || true' EXIT
    (($#)) || set -- tests/test_{media_workers,platforms,index_moves,index_upgrades,media_files}.py
    wine "$home/python/python.exe" -m pytest "$@" </dev/null 2>&1 | cat # Wine takes only pipes for these
    ;;
arm)
    install_once "linux-aarch64 python=3.11" "$(echo --platform=manylinux{_2_28,_2_27,2014}_aarch64)" \
        "torch==2.10.0 torchvision==0.25.0"
    # The tests run in a copy, so that the kernels for Arm do not replace this machine's.
    rm -rf "$home/checkout" && mkdir "$home/checkout"
    git ls-files -z --cached --others --exclude-standard | xargs -0 cp --parents --target-directory "$home/checkout"
    cd "$home/checkout"
    CXX=aarch64-linux-gnu-g++ PYTHONPATH=kernels/moonvit3d_kernels/cpu "${PYTHON:-python3}" \
        -c 'import build; build.compile_library("portable")'
    # QEMU emulates one process. Python takes this script for its own executable, so child processes are emulated too.
    cat >"$home/python/bin/emulated" <<END
#!/bin/sh
exec qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu -0 "\$0" "$home/python/bin/python3.11" "\$@"
END
    chmod +x "$home/python/bin/emulated"
    (($#)) || set -- tests/test_{cpu_kernels,platforms}.py -k "not (sanitizer or wheel or emulation or thread_count)"
    PYTHONPATH=$home/site:$PWD:$PWD/kernels "$home/python/bin/emulated" -m pytest "$@"
    ;;
*)
    echo "The system is windows or arm, not $system." >&2
    exit 2
    ;;
esac
