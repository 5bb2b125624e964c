"""The definition of harm, asked directly."""

import math

import pytest
import torch
from torch import nn

from nandiag import harm

INF, NAN = math.inf, math.nan
CAUSAL = torch.full((3, 3), -INF).triu(1)


@pytest.mark.parametrize(
    ("reached", "scalar", "only"),
    [
        ("output", False, "nan"),
        ("output", True, "nan"),
        ("loss", False, "nan"),
        ("loss", True, None),
        ("gradient", False, None),
        ("parameter", False, None),
    ],
)
def test_an_inf_is_harm_except_where_masked_logits_hold_one(reached, scalar, only):
    assert harm.only_kind(reached, scalar=scalar) == only


def test_state_that_was_bad_is_harmed_again_only_when_its_inf_becomes_nan():
    pairs = [(before, now) for before in (None, "inf", "nan") for now in ("inf", "nan")]
    worse = [pair for pair in pairs if harm.is_worse(*pair)]
    assert worse == [(None, "inf"), (None, "nan"), ("inf", "nan")]


@pytest.mark.parametrize(
    ("kind", "from_constant", "fills", "in_optimizer", "nature"),
    [
        ("inf", True, True, False, "written"),  # masked_fill(mask, -inf)
        ("inf", True, False, False, "written"),  # scores + -inf
        ("nan", True, True, False, "written"),  # full(size, nan)
        ("nan", True, False, False, "made"),  # 0 * inf
        ("inf", True, False, True, "made"),  # lr=inf
        ("inf", False, True, False, "made"),
    ],
)
def test_a_constant_stays_the_users_own(kind, from_constant, fills, in_optimizer, nature):
    flags = {"from_constant": from_constant, "fills": fills, "in_optimizer": in_optimizer}
    assert harm.nature_of(kind, **flags) == nature


@pytest.mark.parametrize(
    ("nature", "role", "name", "became_nan", "intended"),
    [
        ("written", "parameter", "bias", False, True),
        ("written", "parameter", "bias", True, False),
        ("written", "buffer", "best", True, True),
        ("written", "buffer", "norm.running_var", True, False),
        ("blank", "buffer", "queue", True, True),
        ("blank", "parameter", "weight", True, False),
        ("made", "buffer", "best", False, False),
        ("arrived", "optimizer_state", "exp_avg", False, False),
    ],
)
def test_state_of_known_origin(nature, role, name, became_nan, intended):
    assert harm.is_intended_in_state(nature, role, name, became_nan=became_nan) is intended


@pytest.mark.parametrize(
    ("tensor", "role", "origin_known", "intended"),
    [
        (CAUSAL, "buffer", True, True),
        (CAUSAL, "parameter", False, False),
        (CAUSAL + 1, "buffer", False, False),
        (torch.tensor([INF]), "buffer", False, True),
        (torch.tensor([INF]), "buffer", True, False),
    ],
)
def test_state_by_its_values(tensor, role, origin_known, intended):
    found = harm.looks_intended_in_state(tensor, "inf", role, "table", origin_known=origin_known)
    assert found is intended


@pytest.mark.parametrize(
    ("key", "tensor", "intended"),
    [
        ("attn.mask", CAUSAL, True),
        ("attn.bias", CAUSAL, True),
        ("head.bias", CAUSAL[0], False),
        ("attn.mask", nn.Parameter(CAUSAL), False),
        ("observer.min_val", torch.tensor([INF]), True),
        ("observer.min_val", torch.tensor([NAN]), False),
        ("norm.running_var", torch.tensor([INF]), False),
        ("table", torch.tensor([1, INF]), False),
    ],
)
def test_a_saved_tensor(key, tensor, intended):
    flags = {"has_nan": bool(tensor.isnan().any()), "is_mask": harm.is_saved_mask(tensor)}
    assert harm.is_intended_in_file(key, tensor, **flags) is intended


def test_ignore_covers_what_is_inside_a_layer_and_never_excuses_training():
    ignore = harm.Ignore(["head", "blocks.*.gate", "unused"])
    names = ["head", "head.bias", "header", "blocks.3.gate.weight", "blocks.3", None]
    assert [ignore.matches(name) for name in names] == [True, True, False, True, False, False]
    assert ignore.used == {"head", "blocks.*.gate"}
    places = ["output", "buffer", "loss", "gradient", "parameter"]
    excused = [place for place in places if harm.can_be_ignored_by_origin(place, "backward")]
    assert excused == ["output", "buffer"] and harm.can_be_ignored_by_origin("loss", "forward")


@pytest.mark.parametrize(
    ("in_a_row", "scales", "is_harm"),
    [
        (9, [], False),
        (10, [], True),
        (10, [128] * 9, True),
        (12, [2.0**power for power in range(30, 19, -1)], False),
        (4, [4, 2, 1], True),
        (3, [1, 0.5], False),
        (25, [4096, 2048, *[1024] * 10], True),
    ],
)
def test_skips_are_harm_after_ten_unless_a_loss_scale_is_still_falling(in_a_row, scales, is_harm):
    assert harm.skips_are_harm(in_a_row, scales) == is_harm


def test_a_scale_collapses_when_a_skip_takes_it_below_one():
    assert [harm.scale_collapses(scale, 0.5) for scale in (4, 2, 1)] == [False, False, True]


@pytest.mark.parametrize(
    ("peak", "dtype", "stored", "near"),
    [
        (20_000, torch.float16, False, True),
        (10_000, torch.float16, False, False),
        (300, torch.float16, True, False),
        (1e20, torch.float32, False, False),
        (1e20, torch.float32, True, True),
        (448, torch.float8_e4m3fn, False, False),
    ],
)
def test_near_overflow(peak, dtype, stored, near):
    assert harm.is_near_overflow(peak, dtype, stored=stored) is near
