"""The examples, on the CPU, on a simulated second device, and on CUDA where there is one."""

import json
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest
import second_device
import torch
from running import ROOT, environment, inside, line_of, nandiag, replay, write

from nandiag import devices, plain

pytestmark = pytest.mark.usefixtures("scratch")

# The origin's step, phase and layer, and text on its line.
ANSWERS = {
    "distance_at_zero": (12, "backward", "distance", "squared.sqrt()"),
    "half_precision_overflow": (9, "forward", "0", "q @ k.mT"),
    "fully_masked_row": (8, "forward", "pool", "scores.softmax"),
    "learning_rate_too_high": (13, "forward", None, "F.mse_loss"),
    "wild_target": (25, "forward", "2", "F.mse_loss"),
    "missing_value": (13, "input", None, None),
    "cuda_only_overflow": (6, "forward", "1", "x * x.roll"),
    "healthy": None,
}


def use(name):
    shutil.copyfile(ROOT / "examples" / f"{name}.py", "train.py")


def assert_answer(report, name):
    if ANSWERS[name] is None:
        assert report["verdict"] == "clean"
        return
    origin, (*place, text) = report["fault"]["origin"], ANSWERS[name]
    assert [origin[key] for key in ("step", "phase", "layer")] == place
    if text:
        assert origin["line"] == line_of(text)
    else:
        assert report["fault"]["sample"]["dataset_indices"] == [137]
    assert origin["cause"] != "unknown"


def test_every_example_has_an_answer():
    assert {path.stem for path in (ROOT / "examples").glob("*.py")} == set(ANSWERS)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the examples would choose the GPU")
@pytest.mark.parametrize("name", ANSWERS)
def test_on_the_cpu(name, command):
    use(name)
    with ExitStack() as undo:
        devices.place(torch.device("cpu"), undo)
        found = inside(command=command, device="cpu")
    assert_answer(plain.dump(found), name)


@pytest.mark.skipif(not second_device.SUPPORTED, reason="this torch can't simulate a device")
def test_moved_to_a_second_device_and_replayed_on_the_cpu(command, scratch):
    use("distance_at_zero")
    # The simulator stands where a real backend's plug-in would: loaded before the script starts.
    (scratch / "site").mkdir()
    (scratch / "site/sitecustomize.py").write_text(SIMULATOR)
    path = f"{scratch / 'site'}:{ROOT / 'tests'}:{ROOT}"
    result = nandiag(command, "train.py", "--device", second_device.NAME, env={"PYTHONPATH": path})
    assert result.code == 1, result.err
    assert_answer(result.report, "distance_at_zero")
    assert result.report["device"].startswith(second_device.NAME)
    assert result.report["substitutions"]
    again = replay("nandiag-out/checkpoint.pt")
    assert (again.replay.outcome, again.device) == ("reproduced", "cpu")


SIMULATOR = """
import os, sys
if "NANDIAG_JOB" in os.environ or "-c" in sys.orig_argv:
    import second_device
    second_device.install()
"""


@pytest.mark.gpu
@pytest.mark.parametrize("name", ANSWERS)
def test_on_cuda(name, command):
    use(name)
    result = nandiag(command, "train.py", "--device", "cuda")
    assert_answer(result.report, name)
    assert result.report["device"].startswith("cuda")
    for device in ("cuda", "cpu") if ANSWERS[name] else ():
        assert_answer(
            nandiag("replay", "nandiag-out/checkpoint.pt", "--device", device).report, name
        )


CUDA_KERNELS = {
    "cudnn": "nn.Sequential(nn.Unflatten(1, (1, 16)), nn.Conv2d(1, 1, 3, padding=1), nn.BatchNorm2d(1), nn.Flatten(1, 2))",
    "cudnn rnn": "type('Recurrent', (nn.LSTM,), {'forward': lambda s, x: nn.LSTM.forward(s, x)[0]})(64, 64)",
    "flash attention": "nn.TransformerEncoderLayer(64, 2, 64, dropout=0.0, batch_first=True)",
}
ON_A_STREAM = """
net = ({net}).cuda()
opt = torch.optim.AdamW(net.parameters(), fused=True); scaler = torch.amp.GradScaler(init_scale=2.0)
stream = torch.cuda.Stream(); stream.wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(stream):
    for step in range(6):
        with torch.autocast("cuda", dtype=torch.float16):
            out = net(torch.randn(4, 16, 64, device="cuda"))
        loss = (out.float().square().mean() - 1e4 * (step == 3)).log()
        opt.zero_grad(); scaler.scale(loss).backward(); scaler.step(opt); scaler.update()
"""


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", CUDA_KERNELS)
def test_cuda_kernels_on_a_side_stream(kernel, command):
    origin = nandiag(command, write(ON_A_STREAM.format(net=CUDA_KERNELS[kernel]))).report["fault"][
        "origin"
    ]
    assert (origin["step"], origin["op"]) == (3, "aten.log.default")
    for device in ("cuda", "cpu"):
        again = nandiag("replay", "nandiag-out/checkpoint.pt", "--device", device)
        assert again.report["replay"]["outcome"] == "reproduced"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout(source, scratch):
    def run(*words, **options):
        subprocess.run(list(map(str, words)), check=True, capture_output=True, **options)

    copy = scratch / "copy"
    shutil.copytree(
        ROOT / "nandiag", copy / "nandiag", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", "dist", copy)
        (requirement,) = (scratch / "dist").glob("*.whl")
    else:
        for words in ("init", "add .", "-c user.name=t -c user.email=t@example.org commit -m t"):
            run("git", *words.split(), cwd=copy)
        requirement = f"git+{copy.as_uri()}"
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    run(sys.executable, "-m", "pip", "install", *offline, "--target", "site", requirement)
    shutil.rmtree(copy)
    use("distance_at_zero")
    words = ["site/bin/nandiag", "run", "train.py", "--device", "cpu", "--html", "report.html"]
    done = subprocess.run(words, env=environment(PYTHONPATH=str(scratch / "site")), check=False)
    assert done.returncode == 1
    assert_answer(json.loads((scratch / "nandiag-out/report.json").read_text()), "distance_at_zero")
    assert list((scratch / "site/nandiag/__pycache__").glob("frames.*"))
