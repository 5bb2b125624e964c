"""A checkpoint is somebody else's file: it gets a verdict or a clear refusal, and nothing else."""

import copy
import io
import math
import os
import random
import traceback
from pathlib import Path

import pytest
import torch
from running import diagnose, stored
from tape_building import FIXTURE, Builder, fixture, read

from nandiag import files
from nandiag.engine import replaying
from nandiag.errors import UsageError
from nandiag.render import github, html, junit, terminal
from nandiag.tape.operators import traits_of_kernel

ROUNDS = int(os.environ.get("NANDIAG_MUTATIONS", "200"))
X = torch.ones(4)


def calling(name, *args):
    tape = Builder("cpu")
    views = tape.op("clone", X, like=[X])
    tape.tape.entries[0].traits = traits_of_kernel(name)
    tape.tape.entries[0].args = [tape.leaf(a) if a is X else a for a in args]
    return tape.checkpoint(*views)


@pytest.mark.parametrize(
    "name",
    [
        *("aten.from_file.default", "aten.save.default", "aten._print.default"),
        *("aten.warn.default", "aten.set_.source_Tensor", "aten.set_data.default"),
        *("aten.as_strided.default", "aten.as_strided_copy.default", "aten.resize_.default"),
        *("aten._resize_output_.default", "aten._unsafe_index.Tensor", "aten._backward.default"),
        *("aten.manual_seed.default", "aten.from_file.of_a_later_torch", "aten.add.int"),
        *("prims.add.default", "c10d.barrier.default", "os.getcwd.default", "aten.add"),
        *("aten.__class__.__init__", "aten.add.__call__", "", "aten.a b.c"),
    ],
)
def test_only_aten_ops_that_compute_may_be_called(name, scratch):
    with pytest.raises(UsageError, match="not an ATen op that only computes"):
        calling(name, X, "written.txt")
    assert not list(scratch.iterdir())


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"offset": 1}, "reaches outside"),
        ({"size": (5,)}, "reaches outside"),
        ({"stride": (1 << 40,)}, "reaches outside"),
        ({"dtype": torch.float64}, "reaches outside"),
        ({"offset": -1}, "not a size or an index"),
        ({"stride": (-1,)}, "not a size or an index"),
        ({"stride": ()}, "do not match"),
        ({"storage": 9}, "does not exist"),
        ({"dtype": torch.qint8}, "not a type of plain tensors"),
        ({"size": (1 << 40,), "stride": (0,)}, "absurd"),
    ],
)
def test_a_view_stays_inside_its_tensor(change, reason):
    tape = Builder("cpu")
    with pytest.raises(UsageError, match=reason):
        tape.checkpoint(tape.leaf(X)._replace(**change))


def test_absurd_memory_is_refused():
    tape = Builder("cpu")
    (result,) = tape.op("exp", X, like=[X])
    with pytest.raises(UsageError, match="GiB"):
        tape.checkpoint(result._replace(stride=(1 << 50,)))
    with pytest.raises(UsageError, match="absurd"):
        calling("aten.empty.memory_format", [1 << 15, 1 << 15])
    with pytest.raises(UsageError, match="more memory"):
        replaying.replay(calling("aten.constant_pad_nd.default", X, [0, 1 << 55]), None, None)


def test_a_small_file_cannot_stand_for_a_huge_one():
    content, nested = fixture(), [0]
    for _ in range(40):
        nested = [nested, nested]
    content["tape"]["entries"][0]["args"] = nested
    with pytest.raises(UsageError, match="nested too deeply"):
        read(content)
    content = fixture()
    next(iter(content["tape"]["leaves"].values()))["data"] = torch.ones(1).expand(1 << 50)
    with pytest.raises(UsageError, match="not a plain tensor"):
        read(content)


@pytest.mark.parametrize(
    ("version", "reason"), [(2, "Update nandiag"), (0, "damaged"), ("1", "damaged")]
)
def test_other_formats_are_refused(version, reason):
    with pytest.raises(UsageError, match=reason):
        read(fixture() | {"nandiag_format": version})


def test_a_truncated_file_is_refused(scratch):
    whole = (FIXTURE / "checkpoint.pt").read_bytes()
    for length in [0, 1, len(whole) - 1, *random.Random(0).sample(range(len(whole)), ROUNDS // 10)]:
        Path("cut.pt").write_bytes(whole[:length])
        with pytest.raises(UsageError):
            stored("cut.pt")


ODD = (
    *(None, True, 0, 1, -1, 3, 1 << 40, 1 << 70, 0.5, math.nan, math.inf, 1e308, b"x"),
    *("", "nan", "meta", "cuda:7", "int64", "float16", "complex64", "bool", "\x1b[2J\ud800"),
    *([], [[]], [0], {}, {"dtype": "int8"}, {"layout": "sparse_coo"}, {"device": "meta"}),
    *(torch.ones(0), torch.ones(300, dtype=torch.uint8), torch.full((3, 3), math.nan)),
)


def places(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutate(content, rng):
    tape = content["tape"]
    parts = [tape.get(key) for key in ("entries", "entries", "entries", "leaves", "sites")]
    parts += [tape, content["diagnosis"]]
    rest = {**content, "tape": None, "diagnosis": None}.values()
    everywhere = list(places(rng.choice([*parts, list(rest)])))
    if not everywhere:
        return
    (holder, key), how = rng.choice(everywhere), rng.random()
    if how < 0.1:
        del holder[key]
    elif how < 0.4:
        holder[key] = copy.deepcopy(rng.choice(ODD))
    else:  # A value that is right in another place gets past the checks of types.
        alike = [other[k] for other, k in everywhere if k == key or type(k) is type(key) is int]
        alike = [value for value in alike if type(value) is type(holder[key])]
        holder[key] = copy.deepcopy(rng.choice(alike))


def outcome_of(content, dtype):
    try:
        checkpoint = read(content)
        found = replaying.replay(checkpoint, None, dtype)
        if found.fault and dtype is None:
            replaying.operands_of(checkpoint, None)
    except UsageError:
        return "refused"
    terminal.show(found, io.StringIO(), verbose=True)
    for render in (html.page, junit.document, github.summary, files.as_json):
        render(found)
    github.annotation(found, Path())
    return found.verdict


# Leaves with stories, writes in place, and origins that meet.
TANGLED = """
    model, x = nn.Sequential(nn.BatchNorm1d(2), nn.ReLU(True)), torch.randn(3, 2)
    stale, data = x.log(), torch.tensor([[1.0, float("inf")]])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    y = model(x).mul(2).add_(torch.zeros(3, 2).masked_fill_(x > 0, float("-inf")))
    torch.cat([y.exp() / 0, stale, data])[3:].sum().backward()
"""


@pytest.mark.filterwarnings("ignore")
def test_a_mutated_checkpoint_gets_a_verdict_or_a_refusal(scratch):
    diagnose(TANGLED)
    originals = fixture(), torch.load("checkpoint.pt", weights_only=True)
    outcomes, crashes = set(), {}
    for seed in range(ROUNDS):
        content, rng = copy.deepcopy(originals[seed % 2]), random.Random(seed)
        for _ in range(rng.choice([1, 1, 2])):
            mutate(content, rng)
        try:
            outcomes.add(outcome_of(content, rng.choice([None, None, "float64"])))
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            crashes.setdefault(f"{place.name}:{place.lineno}", (seed, repr(error)[:80]))
    assert not crashes, crashes
    assert outcomes >= {"refused", "nonfinite", "inconclusive"}
