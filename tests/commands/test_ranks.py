"""Real ranks, on gloo over loopback."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from commanding import finish
from running import environment, nandiag, survivors, write

from sweeps import ranks

pytestmark = pytest.mark.usefixtures("scratch")

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
ONE_NODE = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]

# It averages gradients itself, since DDP and optimizers cost each rank seconds of imports.
SCRIPT = """
    import os, sys, torch.distributed as dist

    def train(rank):
        model = nn.Linear(4, 1)
        for step in range(6):
            x = torch.rand(8, 4) + rank
            if (rank, step) == (int(sys.argv[1]), 3):
                x = eval(sys.argv[2])
            model.zero_grad()
            loss = model(x).square().mean()
            os.write(1, f"loss {step} {rank} {loss.item()}\\n".encode())
            loss.backward()
            with torch.no_grad():
                for parameter in model.parameters():
                    dist.all_reduce(parameter.grad)
                    parameter -= 0.01 * parameter.grad
        dist.destroy_process_group()  # It joins gloo's threads: see rank_exit.py.

    def spawned(rank):
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        train(rank)

    if __name__ == "__main__" and "RANK" in os.environ:
        dist.init_process_group("gloo")
        train(dist.get_rank())
    elif __name__ == "__main__":
        torch.multiprocessing.start_processes(spawned, nprocs=2, start_method=sys.argv[3])
"""
NAN, KILL = "(x - 9).log()", "os.kill(os.getpid(), 9)"


@pytest.fixture(autouse=True)
def script(scratch):
    write(SCRIPT)
    yield
    assert survivors(scratch) == []


def torchrun(options, *words):
    return subprocess.Popen(
        [*TORCHRUN, *options, *map(str, words)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=environment(),
    )


def losses(text):
    return sorted(line for line in text.splitlines() if line.startswith("loss "))


def test_healthy_ranks_stop_after_the_steps_with_the_losses_of_torchrun():
    plain = finish(torchrun(ONE_NODE, "train.py", -1))
    result = nandiag("run", "train.py", "--nproc", 2, "--steps", 4, "--", -1)
    assert (result.code, result.report["steps_run"], result.report["checked"]["ranks"]) == (0, 4, 2)
    assert len(losses(plain.out)) == 12
    assert losses(result.out) == losses(plain.out)[:8]


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("1 / 0", "Rank 1: ZeroDivisionError: division by zero"),
        (KILL, "Rank 1 was killed by SIGKILL"),
    ],
)
def test_the_rank_that_fails_is_named(ending, message):
    result = nandiag("run", "train.py", "--nproc", 2, "--", 1, ending)
    assert result.code == 3
    assert result.report["message"].startswith(message)


def test_two_nodes_give_one_report_and_both_launchers_fail():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    nodes = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    words = ["-m", "nandiag", "run", "train.py", "--", 1, NAN]
    agents = [torchrun([*nodes, f"--node-rank={node}"], *words) for node in (0, 1)]
    results = [finish(agent) for agent in agents]
    assert all(result.code for result in results)
    assert [result.out.count("NaN at step 3 on rank 1") for result in results] == [0, 1]
    assert {path.name for path in Path("nandiag-out").iterdir()} == {"checkpoint.pt", "report.json"}
    assert json.loads(Path("nandiag-out/report.json").read_text())["fault"]["step"] == 3


def test_a_rank_that_exits_under_torchrun_is_reported_once():
    words = ["-m", "nandiag", "watch", "train.py", "--json", "result.json", "--", 1, "sys.exit(7)"]
    result = finish(torchrun(ONE_NODE, *words))
    assert result.code and result.out.count("The script failed") == 1
    assert result.report["message"] == "Rank 1: It exited with status 7."


@pytest.mark.parametrize(
    ("words", "code", "text"),
    [
        (["--", 1, NAN, "spawn"], 1, "NaN at step 3 on rank 1"),
        (["--steps", 2, "--", -1, "x", "fork"], 0, "Clean: no NaN or Inf did harm in 2 steps"),
        (["--", 0, KILL, "fork"], 3, "SIGKILL"),
    ],
)
def test_ranks_that_the_script_starts(words, code, text):
    result = nandiag("run", "train.py", *words)
    assert result.code == code
    assert text in result.out.partition("The script failed")[2 if code == 3 else 0]


def test_a_rank_that_outlives_the_script_is_followed_to_its_end():
    write("""
        import os, time, torch.distributed as dist
        first = os.getpid()
        rank = int(os.fork() == 0)
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        model = nn.Linear(4, 1)
        model(torch.ones(4)).backward()
        dist.barrier()
        while rank and os.getppid() == first:
            time.sleep(0.01)
        (model(torch.ones(4)).square() - 99 * rank).log().backward()
        dist.destroy_process_group()
    """)
    assert nandiag("run", "train.py").out.startswith("NaN at step 1 on rank 1")


def test_ranks_that_lightning_starts(command):
    write("""
        import lightning

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = nn.Linear(4, 1)

            def training_step(self, x, index):
                sign = -1 if (self.global_rank, self.global_step) == (1, 2) else 1
                return (sign * self.net(x).square()).sqrt().mean()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.01)

        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", barebones=True)
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.rand(40, 4), 4))
    """)
    result = nandiag(command, "train.py")
    origin = result.report["fault"]["origin"]
    assert (result.code, origin["rank"], origin["step"]) == (1, 1, 2)
    assert origin["op"] == "aten.sqrt.default"


def test_training_in_a_thread():
    write("""
        import threading

        def train():
            model = nn.Linear(4, 1)
            for step in range(5):
                (model(torch.ones(4)).square() - 99 * (step == 2)).log().backward()

        threading.Thread(target=train).start()
    """)
    origin = nandiag("run", "train.py").report["fault"]["origin"]
    assert (origin["step"], origin["op"]) == (2, "aten.log.default")


def test_a_slice_of_the_sweep():
    assert ranks.trial(seed=1, ranks=2)[1] is None
