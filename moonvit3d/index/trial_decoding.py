"""The child process of `crashes.find_crashes`. It runs as a script, so that it imports neither torch nor the index.

It prints a line when it is ready, and another for each path on stdin that it has decoded and survived.
"""

import faulthandler
import json
import os
import sys
from contextlib import suppress

from moonvit3d.media import read_frames
from moonvit3d.sampling import Sampling

_HANG_SECONDS = 600  # without a frame


def main(sampling: Sampling, decoder: str) -> None:
    replies = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a decoder prints is no reply
    os.write(replies, b"\n")
    for line in sys.stdin:
        faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
        with suppress(Exception):  # the run itself reports an ordinary error
            for _ in read_frames(json.loads(line), sampling, decoder=decoder):
                faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
        os.write(replies, b"\n")


if __name__ == "__main__":
    main(Sampling(**json.loads(sys.argv[1])), sys.argv[2])
