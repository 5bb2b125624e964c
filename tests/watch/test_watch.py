"""What only `watch` promises."""

import runpy
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from running import diagnose, inside, line_of, replay, replay_script, write
from small_scripts import LOOP, MODEL, script

import nandiag

pytestmark = pytest.mark.usefixtures("scratch")

BUSY = """
import random, numpy as np
random.seed(0); np.random.seed(0)
net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 2))
opt = torch.optim.AdamW(net.parameters()); scaler = torch.amp.GradScaler("cpu")
data = torch.utils.data.TensorDataset(torch.randn(64, 4), torch.randint(2, (64,)))
for step, (x, y) in enumerate(torch.utils.data.DataLoader(data, 8, shuffle=True)):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        loss = F.cross_entropy(net(x * random.random() + np.random.rand()), y) + net(x).max()
    scaler.scale(loss).backward(); scaler.unscale_(opt)
    nn.utils.clip_grad_norm_(net.parameters(), 1.0)
    scaler.step(opt); scaler.update(); opt.zero_grad()
    print(loss.item().hex())
print([p.tolist() for p in net.state_dict().values()], torch.rand(1), random.random())
"""


def test_a_healthy_run_is_bit_identical(command, capsys):
    runpy.run_path(write(BUSY))
    expected = capsys.readouterr().out
    assert inside(command=command).verdict == "clean"
    assert capsys.readouterr().out == expected


def test_compiled_code_stays_compiled_and_a_nan_only_there_is_the_diagnosis():
    torch.compiler.reset()
    found = diagnose(
        script("""
        def careless(graph, inputs):
            return lambda *args: [out / (args[-1].numel() * 0 if SPOIL else 1) * 0 if SPOIL else out for out in graph(*args)]
        model = torch.compile(model, backend=careless, fullgraph=True)
        for step in range(5):
            SPOIL = step == 3
            opt.zero_grad(); model(x).mean().backward(); opt.step()
        """),  # noqa: E501
        "watch",
    )
    origin = found.fault.origin
    assert (origin.cause, origin.step, origin.op) == ("only_when_compiled", 3, None)


def test_a_step_that_does_not_fail_again_gets_no_culprit():
    found = diagnose(
        script("""
        import itertools; calls = itertools.count(1)
        model.b.register_forward_hook(lambda m, i, out: out / (n := next(calls) != 3) * n)
        """)
        + LOOP.format(loss="model(x).mean()"),
        "watch",
    )
    fault = found.fault
    assert (found.verdict, fault.origin, fault.step, fault.harmed) == (
        "nonfinite",
        None,
        2,
        ("loss",),
    )
    assert "stayed finite" in found.notes[0]


@pytest.mark.parametrize(
    "update",
    [
        "opt.step()",
        "[p.data.sub_(p.grad) for p in model.parameters()]",
        "[setattr(p, 'data', p.data - p.grad) for p in model.parameters()]",
    ],
)
def test_ruined_weights_are_never_saved(command, update):
    found = diagnose(
        script(f"""
        if "opt" not in {update!r}: del opt
        for step in range(5):
            model.zero_grad(); (model(x) * (step != 2)).square().sum().sqrt().backward()
            {update}
            torch.save((step, model.state_dict()), "last.pt")
        """),
        command,
    )
    step, weights = torch.load("last.pt")
    assert (found.fault.origin.step, found.fault.origin.grad_fn, step) == (2, "SqrtBackward0", 1)
    assert all(weight.isfinite().all() for weight in weights.values())


def test_the_checkpoint_of_watch_tests_a_fix():
    diagnose(
        MODEL + LOOP.format(loss="F.dropout(model(torch.randn(8, 4), step == 4)).mean()"), "watch"
    )
    assert replay().replay.outcome == "reproduced"
    again = replay_script().replay
    assert (again.outcome, again.batch_matched) == ("reproduced", True)


def waits_per_step(command, layers):
    """How often nandiag's own code asks for a tensor's value, on the path for accelerators."""
    own, waits = str(Path(nandiag.__file__).parent), []

    def count(frame, event, function):
        asks = event == "c_call" and function.__name__ in ("item", "tolist", "cpu")
        if asks and isinstance(function.__self__, torch.Tensor):
            waits.append(frame.f_code.co_filename.startswith(own))

    sys.count_waits = count
    try:
        found = diagnose(
            f"""
            import sys
            blocks = [m for _ in range({layers}) for m in (nn.Linear(4, 4), nn.BatchNorm1d(4))]
            net = nn.Sequential(*blocks); opt = torch.optim.RMSprop(net.parameters())
            for step in range(13):
                if step == 3: sys.setprofile(sys.count_waits)
                for _ in range(2): net(torch.randn(8, 4)).square().mean().backward()
                opt.step(); opt.zero_grad()
            sys.setprofile(None)
            """,
            command,
        )
    finally:
        sys.setprofile(None)
        del sys.count_waits
    assert found.verdict == "clean"
    return sum(waits) / 10


def test_waits_for_the_device_are_counted(monkeypatch):
    assert waits_per_step("run", 2) > 20  # On the CPU every op is read at once.
    monkeypatch.setenv("NANDIAG_DEFER_CHECKS", "1")
    assert waits_per_step("watch", 2) == waits_per_step("watch", 20) == 2
    assert waits_per_step("run", 2) == waits_per_step("run", 20) <= 8


@pytest.mark.parametrize(
    "body",
    [
        "opt.zero_grad(); model(batch).mean().backward(); opt.step(); metric = batch[0] * 0 / 0",
        "with torch.no_grad(): model(batch)",
        "model.train(step == 0)(batch)",
    ],
)
def test_the_record_lets_go_of_old_batches(command, body):
    found = diagnose(
        script(f"""
        import gc, weakref, numpy as np
        alive = weakref.WeakSet()
        for step in range(600):
            batch = torch.from_numpy(np.ones((8, 4), "float32")); alive.add(batch.untyped_storage())
            {body}
        gc.collect()
        assert len(alive) <= 16 or {"train" in body} and len(alive) <= 300, len(alive)
        """),
        command,
    )
    assert (found.verdict, found.message) == ("clean", None)
    assert len(found.history.steps if found.history else ()) <= 400


def test_a_step_that_fails_again_in_another_way_gets_no_culprit():
    found = diagnose(
        script("""
        import itertools; calls = itertools.count(1)
        model.root.register_forward_pre_hook(lambda m, a: (a[0], next(calls) > 3))
        """)
        + LOOP.format(loss="(model(x) * (step != 2)).square().sum().sqrt()"),
        "watch",
    )
    assert (found.fault.origin, found.fault.step, found.fault.reached) == (None, 2, "gradient")
    assert "another" in found.notes[0]


def test_a_value_computed_steps_ago_does_not_pass_for_loaded_state():
    found = diagnose(
        script("""
        shadow = model.a.bias.detach().clone()
        for step in range(6):
            opt.zero_grad(); model(x).mean().backward(); opt.step()
            shadow /= step != 3
        model.a.bias.data.copy_(shadow)
        """),
        "watch",
    )
    assert (found.verdict, found.fault.origin) == ("nonfinite", None)


@pytest.mark.parametrize("loss", ["(old - old.mean()).sum()", "old.square().sum()"])
def test_an_inf_kept_from_an_earlier_step_does_not_pass_for_a_mask(loss):
    text = script(f"""
        kept = [torch.ones(())] * 2
        for step in range(6):
            out = model(x).mean()
            old = torch.stack(kept[:-1])
            kept.append((out.detach().abs() * (step != 2)).log())
            opt.zero_grad(); (out + {loss}).backward(); opt.step()
    """)
    assert diagnose(text).fault.origin.op == "aten.log.default"
    found = diagnose(text, "watch")
    assert (found.fault.step, found.fault.origin) == (4, None)
    assert f"train.py:{line_of('stack')} read it" in found.notes[0]


@pytest.mark.parametrize("mask", ["torch.tensor(-torch.inf)", "torch.full((4,), -torch.inf)"])
def test_a_mask_kept_from_before_is_still_one(mask):
    loss = "(model(x) + (mask * 0 if step == 3 else 0)).mean()"
    found = diagnose(f"{MODEL}mask = {mask}" + LOOP.format(loss=loss), "watch")
    assert (found.fault.origin.op, found.fault.origin.step) == ("aten.mul.Tensor", 3)


@pytest.mark.parametrize("read", ["torch.load('a.pt')", "safetensors.torch.load_file('a.st')"])
def test_weights_from_a_file_are_state(command, read):
    torch.save({"a.bias": torch.full((4,), torch.nan)}, "a.pt")
    safetensors.torch.save_file(torch.load("a.pt"), "a.st")
    load = f"(step == 3 and model.load_state_dict({read}, False), model(x).mean())[1]"
    origin = diagnose("import safetensors" + MODEL + LOOP.format(loss=load), command).fault.origin
    assert (origin.step, origin.phase, origin.tensor) == (3, "state", "a.bias")


def test_the_checkpoint_has_a_large_queue_as_it_was_before_the_step():
    diagnose(
        script("""
        model.register_buffer("queue", torch.zeros(1 << 19))
        model.root.register_forward_hook(lambda m, i, out: model.queue[:4].copy_(out[0].detach()) * 0 + out)
        """)  # noqa: E501
        + LOOP.format(loss="model(x, step == 3).mean()"),
        "watch",
    )
    assert torch.load("checkpoint.pt")["state"]["models"]["model"]["queue"].isfinite().all()


def test_what_each_call_leaves_in_an_attribute_is_not_kept():
    found = diagnose(
        script("""
        import weakref; alive = weakref.WeakSet()
        def stash(module, args, out):
            module.attention = torch.ones(4); alive.add(module.attention.untyped_storage())
        model.a.register_forward_hook(stash)
        for micro in range(50): model(x).mean().backward()
        assert len(alive) <= 2, len(alive)
        opt.step()
        """),
        "watch",
    )
    assert (found.verdict, found.message) == ("clean", None)


def test_a_step_that_cannot_be_undone_is_reported_without_a_culprit():
    spent = """
        turns = iter(range(4))  # A second run of step 3 finds it empty.
        class Count(nn.Module):
            def forward(self, x): return x + 0 * next(turns)
        count = Count()
    """
    loss = "model(count(x), step == 3).mean()"
    found = diagnose(script(spent) + LOOP.format(loss=loss), "watch")
    assert (found.verdict, found.fault.origin) == ("nonfinite", None)
    assert any("Run again, the step failed" in note for note in found.notes)


def test_a_tensor_of_the_step_can_be_swapped(command):
    swap = "torch.utils.swap_tensors(x + 1, x * 2)"
    loss = f"(step < 2 and {swap}, model(x, step == 3).mean())[1]"
    origin = diagnose(MODEL + LOOP.format(loss=loss), command).fault.origin
    assert (origin.step, origin.layer) == (3, "root")


def test_a_deep_copy_is_logged_without_all_that_was_copied_before(scratch):
    """Or copying a model would take a time that grows with the square of its size."""
    source = """
        import copy, gc
        from nandiag.rerun.call_log import CallLog
        model = nn.Sequential(*(nn.BatchNorm1d(2) for _ in range(30)))
        optimizer = torch.optim.SGD(model.parameters())
        model(torch.rand(3, 2)).sum().backward()
        optimizer.step()
        copy.deepcopy(model)
        logs = [own for own in gc.get_objects() if type(own) is CallLog]
        assert max(len(call.given()) for log in logs for call in log.calls) == 1
    """
    found = diagnose(source, "watch")
    assert found.verdict == "clean", found.message
