"""`python -m moonvit3d`, which is also how `torchrun -m moonvit3d` starts."""

from moonvit3d.cli import main

if __name__ == "__main__":
    main()
