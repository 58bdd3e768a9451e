"""torchrun, with its store listening on 127.0.0.1. Left alone, it listens on every interface, whatever the address."""

import socket
import sys
from functools import partial

from torch.distributed import TCPStore, run
from torch.distributed.elastic.rendezvous import static_tcp_rendezvous

if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    static_tcp_rendezvous.TCPStore = partial(TCPStore, master_listen_fd=listener.detach())
    run.main(["--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1", *sys.argv[1:]])
