"""The long parts of `make test-gpu`, one test function for each. `make test` leaves this file out."""

import math
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
from accelerators import test_cases as sampled
from known_answers import ANSWERS
from running import ROOT, environment, line_of, nandiag

JOB_SCRIPT = ROOT / "benchmarks/jobs.py"
KERNEL_SCRIPT = ROOT / "tests/accelerators/kernel_faults.py"
CHECKPOINT = "nandiag-out/checkpoint.pt"

# Each job, and the packages that it needs.
JOBS = {
    "gpt_compiled": [],
    "gpt_compiled_graphs": [],
    "gpt_flex": [],
    "trainer": ["transformers", "accelerate"],
    "llama_lora": ["transformers", "peft"],
    "llama_moe": ["transformers"],
    "gpt_fsdp": [],
    "gpt": [],
    "gpt_fp16": [],
    "gpt_ddp": [],
    "gpt_muon": [],
    "resnet": ["torchvision"],
    "speech": [],
    "lightning": ["lightning"],
}
LARGE = {"llama": ["transformers"], "gpt": []}
TIMED = ["gpt", "llama_lora", "gpt_compiled", "gpt_fsdp", "resnet"]
SCALED = ["gpt_fp16", "resnet"]  # GradScaler drops a NaN gradient, which is no harm.
TRIALS = ["healthy", "watch", "run"]  # The last two have a fault.
KERNELS = [
    "only_compiled",
    "cudnn_attention",
    "flash_huge_scores",
    "fp8_cast",
    "fp16_product",
    "unwritten_rows",
    "triton_norm",
]
CASES = [n for n in ANSWERS if ANSWERS[n].get("nproc", 1) == 1 and n not in sampled.SAMPLE]


@pytest.fixture(autouse=True)
def emptied(scratch):
    """Delete each test's files as it ends: a large job's checkpoint takes many GB."""
    yield
    shutil.rmtree(scratch)


def need(packages):
    if missing := [package for package in packages if not find_spec(package)]:
        pytest.skip(f"needs {', '.join(missing)}")


def python(*words):
    command = [sys.executable, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, env=environment(), timeout=240)


def summary(result):
    """Say in one line what a command found."""
    assert result.report, result.err[-3000:]
    fault = result.report["fault"] or {}
    origin = fault.get("origin") or {}
    facts = [f"{key} {origin[key]}" for key in ("step", "layer", "op", "line", "cause") if origin]
    return ", ".join(
        [result.report["verdict"], *facts, *["confirmed"] * bool(fault.get("confirmed"))]
    )


def origin_of(result):
    """Return the origin from a command that must have found one."""
    assert result.code == 1 and result.report["fault"]["origin"], (result.out + result.err)[-3000:]
    return result.report["fault"]["origin"]


def check_healthy(words, record):
    """Demand a clean report from each command, and nearly the loss that `python` gives."""

    def loss(tool, output):
        record(tool, ", ".join(re.findall(r"(?:RESULT|PEAK) .*", output)))
        return float(re.search(r"RESULT (\S+)", output)[1])

    plain = python(JOB_SCRIPT, *words)
    assert plain.returncode == 0, f"It fails without nandiag:\n{plain.stderr[-3000:]}"
    expected = loss("python", plain.stdout)
    for command in ("watch", "run"):
        result = nandiag(command, JOB_SCRIPT, "--", *words)
        assert result.code == 0 and not result.report["warnings"], (result.out + result.err)[-3000:]
        # Some kernels are not deterministic, and `run` switches the compiler off.
        assert loss(command, result.out) == pytest.approx(expected, rel=0.02)


def check_job(name, trial, device, record, *flags):
    """Run a job healthy, or demand that its fault is named, confirmed and replayed."""
    if "flex" in name and device == "cpu":
        pytest.skip("FlexAttention has no backward pass on the CPU")
    if "muon" in name and not hasattr(torch.optim, "Muon"):
        pytest.skip("this torch has no Muon")
    if trial == "healthy":
        check_healthy([name, device, *flags], record)
        return
    phase = "backward" if trial == "watch" and name not in SCALED else "forward"
    job = [trial, JOB_SCRIPT, "--", name, device, *flags, "--fault", phase]
    for words in (job, ["replay", CHECKPOINT]):
        result = nandiag(*words)
        record(words[0], summary(result))
        origin = origin_of(result)
        assert (origin["step"], origin["phase"]) == (5, phase)
        assert origin["layer"].endswith("trip") and result.report["fault"]["confirmed"]


@pytest.mark.parametrize("trial", TRIALS)
@pytest.mark.parametrize("name", JOBS)
def test_jobs(name, trial, device, record_property):
    need(JOBS[name])
    check_job(name, trial, device, record_property)


@pytest.mark.parametrize("trial", TRIALS)
@pytest.mark.parametrize("name", LARGE)
def test_large(name, trial, device, record_property):
    need(LARGE[name])
    check_job(name, trial, device, record_property, *["--large"] * (device == "cuda"))


@pytest.mark.parametrize("name", KERNELS)
def test_kernels(name, command, device, record_property):
    """Demand the step and line of a fault that plain `python` shows, and note how it replays."""
    need(["triton"] if "triton" in name else [])
    plain = python(KERNEL_SCRIPT, name, device)
    if plain.returncode:
        record_property("python", plain.stderr[-1500:])
        pytest.skip("the script fails without nandiag")
    steps = re.findall(r"STEP (\d) (\S+) (\S+)", plain.stdout)
    bad = [int(step) for step, *values in steps if not math.isfinite(sum(map(float, values)))]
    if bad[:1] != [3]:
        record_property("python", f"non-finite steps: {bad}")
        pytest.skip("no fault starts at step 3 without nandiag")
    result = nandiag(command, KERNEL_SCRIPT, "--", name, device)
    record_property(command, summary(result))
    if name == "only_compiled":  # No op is at fault, and `run` switches the compiler off.
        if command == "run":
            assert result.code == 0, result.out
        else:
            origin = origin_of(result)
            assert (origin["step"], origin["cause"]) == (3, "only_when_compiled")
        return
    origin = origin_of(result)
    for flags in ([], ["--device", "cpu"], ["--dtype", "float32"]):
        again = nandiag("replay", CHECKPOINT, *flags)
        record_property(" ".join(["replay", *flags]), summary(again))
    assert (origin["step"], origin["line"]) == (3, line_of(f"  # {name}", KERNEL_SCRIPT))


@pytest.mark.parametrize("name", CASES)
def test_cases(name, command, device):
    need(ANSWERS[name]["needs"])
    sampled.test_case(name, command, device)


@pytest.mark.parametrize("name", TIMED)
def test_speed(name, device, record_property):
    """Time a job under each tool. It fails only if a command fails, or does not find it clean."""
    need(JOBS[name])
    words = ["--device", device, "--workloads", name, "--launches", 1, "--turns", 10]
    words += ["--tools", "run", "watch"]
    if "compiled" not in name:  # The recipe's hooks would break the compiled graph up.
        words += ["recipe", "--counts"]
    done = python(ROOT / "benchmarks/overhead.py", *words)
    record_property("times", f"\n{done.stdout.strip()}")
    assert done.returncode == 0, done.stderr[-3000:]
