"""Run a batch script with two tasks under a private one-node Slurm, and exit with its status.

The daemons keep their files in a temporary folder, and listen on loopback. Once both tasks have
made a file `awaits-signal-*` in the current folder, the job gets SIGUSR1.
"""

from __future__ import annotations

import getpass
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "srun", "scontrol", "scancel", "sinfo")
PATH = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin"])
START_TIMEOUT = 30  # Seconds.

# A requeued job is held for as long as a credential lasts, which by default is two minutes.
CONFIG = """\
ClusterName=sweep
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES MaxTime=INFINITE State=UP
"""


def obstacle() -> str | None:
    """Returns why Slurm can't run here, if there is a reason."""
    if missing := [name for name in PROGRAMS if not shutil.which(name, path=PATH)]:
        return f"there is no `{missing[0]}`"
    # The daemons listen either on every address, or on that of the host's name.
    if socket.gethostbyname(socket.gethostname()) != "127.0.0.1":
        return "the host's name does not stand for 127.0.0.1"
    return None


def version() -> str:
    return ask(shutil.which("slurmd", path=PATH), "-V")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def ask(*words: str) -> str:
    return subprocess.run(words, stdout=subprocess.PIPE, text=True).stdout.strip()


@contextmanager
def daemon(*words: str) -> Iterator[None]:
    with subprocess.Popen(words) as process:
        try:
            yield
        finally:
            process.terminate()


@contextmanager
def cluster() -> Iterator[None]:
    """Starts the daemons, and points Slurm's commands in this process's children at them."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)  # munged demands that everybody can reach its socket.
        (folder / "spool").mkdir()
        key, config = folder / "munge.key", folder / "slurm.conf"
        key.touch(0o600)
        key.write_bytes(os.urandom(128))
        config.write_text(
            CONFIG.format(
                host=socket.gethostname().partition(".")[0],
                user=getpass.getuser(),
                folder=folder,
                controller_port=free_port(),
                node_port=free_port(),
            )
        )
        os.environ.update(SLURM_CONF=str(config), PATH=PATH)
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        stack.enter_context(daemon("munged", "-F", f"--socket={folder}/munge.socket", *files))
        wait_until((folder / "munge.socket").exists, "munged did not start.")
        stack.enter_context(daemon("slurmctld", "-D"))
        stack.enter_context(daemon("slurmd", "-D"))
        wait_until(lambda: ask("sinfo", "-h", "-o", "%t") == "idle", "The node did not come up.")
        yield


def wait_until(condition: Callable[[], bool], complaint: str) -> None:
    deadline = time.monotonic() + START_TIMEOUT
    while not condition():
        if time.monotonic() > deadline:
            sys.exit(complaint)
        time.sleep(0.2)


def run_job(script: str) -> int:
    options = ["--parsable", "--ntasks=2", "--output=slurm.log", "--open-mode=append"]
    job = subprocess.check_output(["sbatch", *options, script], text=True).strip()
    while True:
        fields = dict(re.findall(r"(\w+)=(\S*)", ask("scontrol", "show", "job", job)))
        if fields["JobState"] not in ("PENDING", "RUNNING", "COMPLETING", "REQUEUED"):
            print(f"The job is {fields['JobState']}, after {fields['Restarts']} restarts.")
            status, signal = map(int, fields["ExitCode"].split(":"))
            return 128 + signal if signal else status
        waiting = list(Path().glob("awaits-signal-*"))
        if len(waiting) == 2:
            for file in waiting:
                file.unlink()
            # As with `#SBATCH --signal`, this reaches the tasks but not the batch script.
            subprocess.check_call(["scancel", "--signal=USR1", job])
        time.sleep(0.5)


def main() -> int:
    if reason := obstacle():
        sys.exit(f"Slurm can't run here: {reason}.")
    with cluster():
        return run_job(sys.argv[1])


if __name__ == "__main__":
    sys.exit(main())
