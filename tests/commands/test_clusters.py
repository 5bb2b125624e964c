"""Jobs on meshes, under launchers and with restarts, on gloo over loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from commanding import finish, start
from running import NANDIAG, ROOT, environment, line_of, nandiag, survivors, write

MESHES = str(ROOT / "tests/random_meshes.py")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1"]
needs_fsdp = pytest.mark.skipif(torch.__version__ < "2.7", reason="no FSDP2 on the CPU")


@pytest.fixture(autouse=True)
def no_process_is_left(scratch):
    yield
    assert survivors(scratch) == []


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def results_of_ranks():
    found = [Path(f"{rank}.txt").read_text().splitlines() for rank in range(4)]
    for rank in range(4):
        os.remove(f"{rank}.txt")
    return found


def without_nandiag(*args):
    subprocess.run([sys.executable, MESHES, *args], env=environment(), check=True)
    return results_of_ranks()


@needs_fsdp
def test_healthy_jobs_make_the_same_collectives_with_the_same_results():
    expected = without_nandiag("0", "5", "healthy")
    for words in (["watch"], ["watch", "--on-fault", "skip"], ["run", "--on-fault", "skip"]):
        assert nandiag(*words, MESHES, "--", 0, 5, "healthy").code == 0
        assert results_of_ranks() == expected


@needs_fsdp
def test_the_ranks_that_share_a_model_drop_the_same_updates(command):
    expected = without_nandiag("0", "11", "guarded")
    result = nandiag(command, MESHES, "--on-fault", "skip", "--", 0, 11, "faulty")
    assert (result.code, result.report["script_exit_code"]) == (1, 0)
    assert results_of_ranks() == expected


SHARDED = """
    import os, sys, rank_exit, torch._dynamo, torch.distributed as dist
    from torch.distributed.fsdp import FullyShardedDataParallel

    class Net(nn.Linear):
        def forward(self, x, distance):
            return super().forward(x).square().mean() + (self.weight[0, 0].abs() * distance).sqrt()

    def train(rank):
        torch.use_deterministic_algorithms(True)  # It fills new memory with NaN.
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        model = FullyShardedDataParallel(Net(8, 8), device_id=torch.device("cpu"))
        optimizer = torch.optim.AdamW(model.parameters())
        for step in range(5):
            model(torch.randn(4, 8), float((step, rank) != (2, 1))).backward()
            optimizer.step()
            optimizer.zero_grad()
        os.write(1, b"applied %d\\n" % next(iter(optimizer.state.values()))["step"])
        dist.barrier()
        rank_exit.leave()

    torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
"""


@needs_fsdp
@pytest.mark.parametrize("on_fault", ["stop", "skip"])
def test_one_rank_makes_the_nan_and_only_another_ranks_shard_gets_it(on_fault, command):
    result = nandiag(command, write(SHARDED), "--on-fault", on_fault)
    origin = result.report["fault"]["origin"]
    assert (origin["rank"], origin["step"], origin["line"]) == (1, 2, line_of(".sqrt()"))
    assert result.out.count("applied 4") == 2 * (on_fault == "skip")


def test_a_rank_that_has_run_out_of_data_holds_up_nobody():
    write("""
        import os, rank_exit, torch._dynamo, torch.distributed as dist

        def train(rank):
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
            model = nn.parallel.DistributedDataParallel(nn.Linear(4, 1))
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for epoch in range(2):
                with model.join():
                    for step in range(2 + 3 * rank):
                        loss = model(torch.randn(4, 4)).square().mean()
                        (loss * (-1 if step == 3 else 1)).sqrt().backward()
                        optimizer.step()
                        optimizer.zero_grad()
            os.write(1, f"weights {model.module.weight.tolist()}\\n".encode())
            rank_exit.leave()

        torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
    """)
    result = nandiag("watch", "train.py", "--on-fault", "skip")
    (weights,) = {line for line in result.out.splitlines() if line.startswith("weights")}
    assert "nan" not in weights and result.report["skipped_updates"] == 2


PIPELINE = """
    import os, sys, rank_exit, torch.distributed as dist
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    class Stage(nn.Linear):
        shift = 0.0
        def forward(self, x):
            return (super().forward(x).abs() + 1 + self.shift).log()

    def train(rank):
        torch.use_deterministic_algorithms(True)  # It fills new memory with NaN.
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        model = Stage(4, 4)
        optimizer = torch.optim.AdamW(model.parameters())
        schedule = Schedule1F1B(PipelineStage(model, rank, 2, torch.device("cpu")), 70, F.mse_loss)
        for step in range(3):
            model.shift = -9.0 * ((step, rank) == (2, int(sys.argv[1])))
            optimizer.zero_grad()
            x = torch.randn(70, 4)
            schedule.step(x) if rank == 0 else schedule.step(target=x)
            optimizer.step()
        dist.barrier()
        rank_exit.leave()

    torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
"""


@needs_fsdp
@pytest.mark.parametrize("rank", [0, 1])
def test_a_pipeline_with_a_dry_run_and_many_micro_batches(rank, command):
    on_fault = ["stop", "skip"][rank]
    fault = nandiag(command, write(PIPELINE), "--on-fault", on_fault, "--", rank).report["fault"]
    origin = fault["origin"]
    assert (origin["rank"], origin["step"], origin["op"]) == (rank, 2, "aten.log.default")


# It takes its rank as Lightning does under Slurm, where nothing sets RANK.
TASK = """
    import os, sys, rank_exit, torch.distributed as dist
    rank = int(os.getenv("SLURM_PROCID") or os.environ["RANK"])
    attempt = os.getenv("TORCHELASTIC_RESTART_COUNT", "0")
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store{attempt}", rank=rank, world_size=2)
    model = nn.Linear(4, 1)
    for step in range(5):
        x = eval(sys.argv[1]) if (attempt, rank, step) == ("0", 1, 3) else torch.rand(8, 4)
        model(x).square().mean().backward()
        dist.all_reduce(model.weight.grad)
    os.write(1, b"finished\\n")
    rank_exit.leave()
"""
FINE, NAN = "torch.rand(8, 4)", "torch.zeros(8, 4) / 0"


def tasks(x, *launchers):
    started = [
        start("watch", "train.py", "--", x, launcher=launcher, env={"SLURM_PROCID": str(rank)})
        for rank, launcher in enumerate(launchers)
    ]
    return [finish(process) for process in started]


def test_one_command_for_each_task_gives_one_report():
    write(TASK)
    healthy = tasks(FINE, NANDIAG, NANDIAG)
    assert [(result.code, result.out.count("Clean")) for result in healthy] == [(0, 1), (0, 0)]
    os.remove("store0") if os.path.exists("store0") else None
    faulty = tasks(NAN, NANDIAG, NANDIAG)
    assert [(result.code, result.out.count("NaN at")) for result in faulty] == [(1, 0), (1, 1)]
    assert sorted(os.listdir("nandiag-out")) == ["checkpoint.pt", "report.json"]
    assert json.loads(Path("nandiag-out/report.json").read_text())["fault"]["origin"]["rank"] == 1


def test_a_rank_without_nandiag_is_neither_waited_for_nor_called_dead():
    write(TASK)
    words = [sys.executable, "train.py", FINE]
    with subprocess.Popen(words, env=environment(SLURM_PROCID="1")) as plain:
        (result,) = tasks(FINE, NANDIAG)
    assert (plain.returncode, result.report["verdict"]) == (0, "inconclusive")
    assert result.report["message"].startswith("Rank 1 ran without nandiag")


def test_one_command_for_each_node():
    write(TASK)
    nodes = [*TORCHRUN, "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    started = [
        start("watch", "--exec", "--", *nodes, f"--node-rank={node}", "train.py", FINE)
        for node in (0, 1)
    ]
    results = [finish(process) for process in started]
    assert [(result.code, result.out.count("Clean")) for result in results] == [(0, 1), (0, 0)]


@pytest.mark.parametrize("is_inside", [False, True])
def test_torchrun_restarts_a_job_after_an_error(is_inside):
    # Gloo can't use the agent's store a second time, so each attempt gets a prefix of its own.
    own_store = 'f"file://{os.getcwd()}/store{attempt}"'
    store = 'store=dist.PrefixStore(attempt, dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"])))'
    write(TASK.replace(own_store, store))
    torchrun = [*TORCHRUN, "--nproc-per-node=2", "--max-restarts=1", f"--master-port={free_port()}"]
    if is_inside:
        words = ["-m", "nandiag", "watch", "train.py", "--", "1 / 0"]
        done = subprocess.run(
            [*torchrun, *words], env=environment(), capture_output=True, text=True
        )
        code, out = done.returncode, done.stdout
    else:
        result = nandiag("watch", "--exec", "--", *torchrun, "train.py", "1 / 0")
        code, out = result.code, result.out
        assert result.report["notes"][-1].startswith("Rank 1 failed, and the job was started again")
    assert (code, out.count("finished"), out.count("Clean")) == (0, 2, 1)


@needs_fsdp
def test_memory_that_a_collective_is_about_to_fill_is_no_origin():
    source = SHARDED.replace("import FullyShardedDataParallel", "import fully_shard")
    wrapped = "fully_shard(Net(8, 8), mesh=dist.device_mesh.init_device_mesh('cpu', (2,)))"
    source = source.replace(
        'FullyShardedDataParallel(Net(8, 8), device_id=torch.device("cpu"))', wrapped
    )
    source = source.replace("torch.randn(4, 8)", "torch.randn(4, 8, requires_grad=True)")
    report = nandiag("run", write(source), "--on-fault", "skip").report
    assert (report["fault"]["origin"]["rank"], report["later_faults"]) == (1, [])


def test_a_job_that_makes_its_group_again_and_sets_a_default_timeout():
    write(f"""
        import os, socket, time, torch._dynamo, torch.distributed as dist
        from datetime import timedelta

        def train(rank):
            socket.setdefaulttimeout(0.2)
            for fold in range(3):
                address = "tcp://127.0.0.1:{free_port()}"
                dist.init_process_group("gloo", address, timedelta(seconds=60), 2, rank)
                time.sleep(0.5)
                model = nn.Linear(4, 1)
                optimizer = torch.optim.SGD(model.parameters(), 0.1)
                model(torch.ones(4)).backward()
                dist.all_reduce(model.weight.grad)
                optimizer.step()
                dist.barrier()
                dist.destroy_process_group()
                time.sleep(1 + (rank + fold) % 2)
            os._exit(0)

        torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
    """)
    assert nandiag("watch", "train.py", "--on-fault", "skip").code == 0


KILLED = """
    import os, signal, sys, torch._dynamo, torch.distributed as dist

    def train(rank):
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        def step():
            model(torch.ones(4)).backward()
            optimizer.step()
        step()
        if sys.argv[1] == "ruins a weight":
            model.weight.data.numpy()[0] = float("nan")
        if sys.argv[1] == "leaves in a step":
            model(torch.ones(4))
        dist.barrier()
        try:
            assert sys.argv[1] != "leaves on an error"
        except AssertionError:
            dist.destroy_process_group()
        else:
            dist.destroy_process_group()
        if sys.argv[1] == "trains on":
            model(torch.ones(4))
        os.kill(os.getpid(), signal.SIGKILL)

    fork = torch.multiprocessing.get_context("fork")
    workers = [fork.Process(target=train, args=(rank,)) for rank in range(2)]
    [worker.start() for worker in workers], [worker.join() for worker in workers]
    sys.exit(sys.argv[1] == "fails")
"""


@pytest.mark.parametrize(
    ("script", "verdict"),
    [
        ("ends", "clean"),
        ("ruins a weight", "nonfinite"),
        ("trains on", "inconclusive"),
        ("leaves in a step", "inconclusive"),
        ("leaves on an error", "inconclusive"),
        ("fails", "script_error"),
    ],
)
def test_workers_that_are_killed_once_they_have_left_their_group(script, verdict):
    assert nandiag("watch", write(KILLED), "--", script).report["verdict"] == verdict


def test_a_fault_that_two_ranks_make_in_one_step_counts_once():
    source = SHARDED.replace("(step, rank) != (2, 1)", "step != 2")
    source = source.replace(
        'FullyShardedDataParallel(Net(8, 8), device_id=torch.device("cpu"))',
        "nn.parallel.DistributedDataParallel(Net(8, 8))",
    )
    fault = nandiag("watch", write(source), "--on-fault", "skip").report["fault"]
    assert (fault["step"], fault["count"]) == (2, 1)


def test_a_second_run_may_make_the_first_call_to_another_rank():
    write("""
        import os, rank_exit, torch._dynamo, torch.distributed as dist

        class Net(nn.Linear):
            def forward(self, x):
                loss = super().forward(x.sqrt()).sum()
                dist.all_reduce(loss.detach().clone())  # For the log.
                return loss

        def train(rank):
            dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
            model = nn.parallel.DistributedDataParallel(Net(4, 1))
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for step in range(3):
                model(torch.full((4,), -1.0 if (step, rank) == (1, 1) else 1.0)).backward()
                optimizer.step()
            rank_exit.leave()

        torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
    """)
    origin = nandiag("watch", "train.py").report["fault"]["origin"]
    assert (origin["rank"], origin["step"], origin["line"]) == (1, 1, line_of(".sqrt()"))
