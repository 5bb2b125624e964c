"""Which step each event belongs to."""

import pytest

from nandiag.job.counter import StepCounter

# "m" is a model call, "B" a backward pass, "g" a call of `autograd.grad`, and a digit an update by
# that optimizer. Each row has the number of optimizers, the events, and the step of each.
RUNS = {
    "one optimizer": (1, "mB1 mB1 m", "000 111 2"),
    "micro-batches": (1, "mBmB1 mBmB1", "00000 11111"),
    "two optimizers in turn": (2, "mB1mB2 mB1mB2", "000000 111111"),
    "one of two updates twice": (2, "mB1 mB1mB2 m", "000 111111 2"),
    "two optimizers from one pass": (2, "mB12 mB12", "0000 1111"),
    "no optimizer": (0, "mB mB m", "00 11 2"),
    "only autograd.grad": (0, "mg mg", "00 11"),
    "only model calls": (0, "m m m", "0 1 2"),
}


def moments(counter, events, optimizers):
    """That of each event, as it begins."""
    found = []
    for event in events.replace(" ", ""):
        if event == "m":
            counter.model_begins()
            found.append(counter.now)
            counter.model_ended()
        elif event in "Bg":
            counter.backward_begins()
            found.append(counter.now)
            counter.backward_ended(accumulates=event == "B")
        else:
            counter.update_begins(event, is_new=False, has_closure=False)
            found.append(counter.now)
            counter.update_ended(event, optimizers)
    return found


def steps(counter, found):
    return "".join(str(counter.step(moment)) for moment in found)


@pytest.mark.parametrize(("optimizers", "events", "expected"), RUNS.values(), ids=RUNS)
def test_steps(optimizers, events, expected):
    counter = StepCounter()
    assert steps(counter, moments(counter, events, optimizers)) == expected.replace(" ", "")


def test_an_idle_optimizer_counts_nothing_until_it_steps():
    counter = StepCounter()
    counter.found_optimizer()
    found = moments(counter, "mB mB m", 1)
    assert steps(counter, found) == "00000"
    counter.optimizer_is_idle()
    counter.found_optimizer()
    assert steps(counter, found) == "00112" and counter.reached(2)
    moments(counter, "1", 1)
    assert steps(counter, found) == "00000"


def test_model_calls_before_training_are_no_steps_unless_it_never_comes():
    counter = StepCounter()
    counter.calls_before_training = 100
    found = moments(counter, "mmm", 0)
    assert steps(counter, found) == "000" and not counter.reached(1)
    counter.training_never_came()
    assert steps(counter, found) == "012"


def test_a_copy_goes_on_without_changing_the_original():
    counter = StepCounter()
    moments(counter, "mB1 mB", 2)
    moments(counter.copy(), "1 mB1 mB1", 2)
    assert counter.step(counter.now) == 0
