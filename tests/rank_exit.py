"""How a test's script ends a rank, if the rank can reach the script's last line."""

import os
import sys

import torch.distributed as dist


def leave():
    """End this rank with status 0, without shutting the interpreter down.

    A gloo thread lets go of a collective's tensors after the caller has gone on, and needs the GIL
    for that. Python ends a thread that asks for the GIL during shutdown, here inside a C++
    destructor, which aborts the process: "terminate called without an active exception".
    `destroy_process_group` joins those threads only if nothing else holds the group, as a device
    mesh or DDP does.
    """
    dist.destroy_process_group()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)
