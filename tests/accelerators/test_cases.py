"""A sample of the cases with known answers, moved by `--device` and replayed on both devices."""

import pytest
from known_answers import ANSWERS, assert_answer, use
from running import nandiag, replay

pytestmark = pytest.mark.usefixtures("scratch")

SAMPLE = [
    "adam_half_weights_eps_underflow",
    "batchnorm_stats_poisoned_under_amp",
    "csv_blank_cell_crashes_bceloss",
    "healthy_causal_and_padding_masks",
    "spiking_surrogate_custom_backward",
    "triplet_duplicate_positive_sqrt",
]


@pytest.mark.parametrize("name", SAMPLE)
def test_case(name, command, device):
    use(name)
    result = nandiag(command, "train.py", "--device", device)
    assert result.report["device"].startswith(device), result.err
    if ANSWERS[name]["verdict"] == "clean":
        assert result.code == 0, result.out
        return
    assert_answer(result.report, name)
    for place in {device, "cpu"}:
        assert_answer(replay("nandiag-out/checkpoint.pt", place), name)
