"""Training in a process that the script starts is followed, or else the run is not called clean."""

import sys
from pathlib import Path

import pytest
from running import line_of, nandiag, write

pytestmark = pytest.mark.usefixtures("scratch")

WORK = """
import multiprocessing, os, subprocess, sys, time
def work(model, opt, bad):
    for step in range(4):
        opt.zero_grad(); (model(torch.randn(8, 4)) * (step != bad)).square().sum().sqrt().backward(); opt.step()
def act(model):
    while True: model(torch.ones(1, 4)); open("acted", "w").close(); time.sleep(0.01)
if __name__ == "__main__":
    model = nn.Linear(4, 1); opt = torch.optim.SGD(model.parameters(), lr=0.1)
    if sys.argv[1:]: work(model, opt, int(sys.argv[1])); time.sleep(1); sys.exit()
    work(model, opt, None)
    stage = [sys.executable, "train.py", "2"]
"""


@pytest.mark.parametrize(
    ("command", "start", "step"),
    [
        ("run", "multiprocessing.get_context('fork').Process(target=work, args=(model, opt, 0)).start()", 0),
        ("watch", "multiprocessing.get_context('fork').Process(target=work, args=(model, opt, 2)).start()", 2),
        ("watch", "p = multiprocessing.get_context('spawn').Process(target=work, args=(model, opt, 2)); p.start(); p.join()", 2),
        ("run", "subprocess.run(stage, env={'PYTHONPATH': 'src'})", 2),
        ("watch", "os.environ['PYTHONPATH'] = 'src'; os.system(' '.join(stage))", 2),
    ],
)  # fmt: skip
def test_a_worker_or_a_stage_is_followed(command, start, step):
    done = nandiag(command, write(f"{WORK}    {start}\n"))
    origin = done.report["fault"]["origin"]
    assert (done.code, origin["step"], origin["line"]) == (1, step, line_of(".sqrt()"))


def test_an_actor_that_is_terminated_leaves_the_run_clean():
    start = """    actor = multiprocessing.get_context("spawn").Process(target=act, args=(model,)); actor.start()
    while not os.path.exists("acted"): time.sleep(0.1)
    time.sleep(0.3); actor.terminate()"""
    assert nandiag("watch", write(WORK + start)).code == 0


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows a process's memory")
def test_a_stage_that_cannot_be_reached_is_not_clean():
    write(WORK)
    Path("job.sh").write_text(
        f"{sys.executable} train.py\nPYTHONPATH=src {sys.executable} train.py 2\n"
    )
    done = nandiag("watch", "--exec", "--", "sh", "job.sh")
    assert done.code == 4 and "follow it: train.py. " in done.report["message"]


def test_the_fault_that_stops_watch_has_its_own_report():
    script = write("""
    model = nn.Linear(4, 1); opt = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(6):
        opt.zero_grad(); (model(torch.randn(8, 4)) * (step != 4)).square().sum().sqrt().backward(); opt.step()
        with torch.no_grad(): F.l1_loss(model(torch.ones(2, 4))[:step], torch.ones(step, 1)[:2])
    """)
    done = nandiag("watch", script)
    fault, (later,) = done.report["fault"], done.report["later_faults"]
    assert (done.code, fault["step"], later["origin"]["step"]) == (1, 1, 4)
    assert done.out.rindex("SqrtBackward0") > done.out.rindex("evaluation loss")
    for checkpoint, step in ((done.report["checkpoint"], 1), ("nandiag-out/checkpoint.pt", 4)):
        assert nandiag("replay", checkpoint).report["fault"]["origin"]["step"] == step
