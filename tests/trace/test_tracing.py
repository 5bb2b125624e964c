"""The definitions of step, layer, line and harm, and the traps around them, in both commands."""

import gc
import re
import runpy
import textwrap

import pytest
import torch
from running import diagnose, line_of, replay, write
from small_scripts import LOOP, MODEL, clean, needs_torchscript, script, where

pytestmark = pytest.mark.usefixtures("scratch")

# Steps.


def test_five_critic_updates_are_five_steps(command):
    text = script("""
        other = nn.Linear(4, 4); other_opt = torch.optim.SGD(other.parameters(), lr=0.1)
        for step in range(12):
            opt.zero_grad(); model(x, step == BAD).mean().backward(); opt.step()
            if step % 5 == 4:
                other_opt.zero_grad(); other(x).mean().backward(); other_opt.step()
    """)
    assert where(diagnose(text.replace("BAD", "7"), command)) == (7, "forward", "root")
    assert clean(diagnose(text.replace("BAD", "-1"), command)) == 12
    assert clean(diagnose(text.replace("BAD", "7"), command, steps=7)) == 7


def test_with_several_models_the_report_says_which(command):
    found = diagnose(
        script("""
        critic = Net(); critic_opt = torch.optim.SGD(critic.parameters(), lr=0.1)
        for step in range(6):
            opt.zero_grad(); model(x).mean().backward(); opt.step()
            critic_opt.zero_grad(); critic(x, step == 3).mean().backward(); critic_opt.step()
        """),
        command,
    )
    assert (*where(found), found.fault.origin.model) == (3, "forward", "root", "critic")


def test_a_wrapped_optimizer_counts_once(command):
    found = diagnose(
        script("""
        class Lookahead(torch.optim.Optimizer):
            def __init__(self, inner):
                super().__init__(inner.param_groups, {})
                self.inner, self.param_groups = inner, inner.param_groups
            def step(self):
                self.inner.step()
        opt = Lookahead(opt)
        """)
        + LOOP.format(loss="model(x, step == 4).mean()"),
        command,
    )
    assert where(found) == (4, "forward", "root")


def test_without_training_model_calls_are_counted(command):
    text = "net = nn.Linear(2, 2).eval()\nwith torch.no_grad():\n    for i in range(40):\n"
    found = diagnose(text + "        net(torch.ones(2) / (i - 30) * 0)", command)
    assert (found.fault.step, found.fault.reached, found.step_rule) == (30, "output", "model calls")
    assert clean(diagnose(text + "        net(torch.ones(2))", command, steps=10)) == 10


def test_a_script_without_modules_or_optimizer(command):
    found = diagnose(
        """
        w = torch.tensor([3.0], requires_grad=True)
        for step in range(9):
            loss = w.sqrt().sum()
            loss.backward()
            with torch.no_grad():
                w -= 1 + 0 * w.grad
                w.grad = None
        """,
        command,
    )
    assert (*where(found), found.step_rule) == (3, "backward", None, "backward passes")


def test_a_lone_backward_pass_is_judged_by_its_gradients(command):
    found = diagnose(
        "w = torch.zeros(2, requires_grad=True)\n(w * w).sqrt().sum().backward()", command
    )
    assert (found.fault.reached, found.fault.harmed) == ("gradient", ("gradient of w",))


def test_writes_after_the_update_belong_to_its_step(command):
    found = diagnose(
        script("""
        for step in range(6):
            opt.zero_grad(); model(x).mean().backward(); opt.step()
            with torch.no_grad():
                model.a.weight.mul_(torch.tensor(float(step != 2)))
                model.a.weight.div_(model.a.weight.norm())
        """),
        command,
    )
    assert where(found) == (2, "optimizer", None)
    assert found.fault.origin.line == line_of("div_")


def test_nothing_observed_is_inconclusive(command):
    assert diagnose("torch.ones(3).log()", command).verdict == "inconclusive"


# Harm.


def test_a_nan_weight_in_use_is_harm_even_if_no_loss_shows_it(command):
    found = diagnose(
        """
        table = nn.Embedding(5, 2); opt = torch.optim.SGD(table.parameters(), lr=0.1)
        table.load_state_dict({"weight": torch.tensor([[0.0, 1]] * 4 + [[float("nan"), 1]])})
        table(torch.tensor([0])).sum().backward(); opt.step()
        """,
        command,
    )
    assert (*where(found), found.fault.origin.tensor) == (0, "state", "", "weight")


def test_a_ruined_model_that_is_never_used_is_no_harm(command):
    unused = (
        "spare = nn.BatchNorm1d(2); spare.running_var.fill_(torch.nan); spare.weight.data /= 0\n"
    )
    found = diagnose(MODEL + unused + LOOP.format(loss="model(x).mean()"), command)
    assert clean(found) == 6


def test_weights_loaded_in_the_middle_of_a_run(command):
    found = diagnose(
        script("""
        import numpy as np
        for step in range(6):
            if step == 3:
                model.a.load_state_dict({"bias": torch.from_numpy(np.full(4, np.nan))}, strict=False)
            opt.zero_grad(); model(x).mean().backward(); opt.step()
        """),
        command,
    )
    assert where(found) == (3, "state", "a")


def test_a_buffer_that_is_replaced_by_a_nan(command):
    text = """
        class Tracker(nn.Linear):
            def __init__(self):
                super().__init__(2, 1); self.register_buffer("mean", torch.zeros(2))
            def forward(self, x):
                self.mean = 0.9 * self.mean + 0.1 * x[x[:, 0] > 0].mean(0)
                return super().forward(x)
        net = Tracker(); opt = torch.optim.SGD(net.parameters(), lr=0.1)
        for step in range(5):
            net(torch.full((3, 2), 2.5 - step)).sum().backward(); opt.step()
    """
    found = diagnose(text, command)
    assert (*where(found), found.fault.harmed) == (3, "forward", "", ("mean",))
    assert torch.load("checkpoint.pt")["state"]["models"]["net"]["mean"].isfinite().all()
    assert clean(diagnose(text, command, ignore=("mean",))) == 5


def test_a_buffer_reset_to_nan_on_purpose(command):
    text = script("""
        model.register_buffer("last", torch.zeros(2))
        for step in range(6):
            model.last.fill_(float("nan") if step % 2 else 0)
            opt.zero_grad(); model(x).mean().backward(); opt.step()
    """)
    assert clean(diagnose(text, command)) == 6


def test_ignore_never_hides_a_ruined_loss(command):
    found = diagnose(MODEL + LOOP.format(loss="model(x, True).mean()"), command, ignore=("*",))
    assert where(found) == (0, "forward", "root")


def test_gradients_that_the_script_cleans_or_skips(command):
    text = script("""
        for step in range(6):
            opt.zero_grad(); (model(x) * (step % 2)).square().sum().sqrt().backward()
            if step == 0:
                for p in model.parameters(): p.grad.nan_to_num_(0, 0, 0)
            if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite(): opt.step()
    """)
    assert clean(diagnose(text, command)) == 6


def test_a_mask_that_reaches_the_loss_as_inf(command):
    loss = "F.cross_entropy(model(x).repeat(1, 2).masked_fill(x[:, :2] > -9, -torch.inf).index_fill(1, torch.tensor(1), 0), torch.zeros(8).long())"
    origin = diagnose(MODEL + LOOP.format(loss=loss), command).fault.origin
    assert (origin.op, origin.kind) == ("aten.nll_loss_forward.default", "inf")


def test_a_mask_that_turns_to_nan_only_in_the_update_is_pointed_at(command):
    found = diagnose(
        script("""
        for step in range(6):
            legal = torch.ones(8, 4).bool(); legal[1] = step != 3
            best = x.masked_fill(~legal, -torch.inf).max(1).values
            opt.zero_grad(); F.mse_loss(model.a(x)[:, 0], best).backward(); opt.step()
        """),
        command,
    )
    for origin in (found.fault.origin, replay().fault.origin):
        assert f"aten.max.dim at train.py:{line_of('best =')} took as a number" in origin.why
        assert f"train.py:{line_of('best =')}" in origin.remedy


def test_an_infinite_order_of_a_norm_is_no_written_constant(command):
    far = "torch.pdist(torch.tensor([[3e38], [-3e38]]), p=torch.inf)"
    loss = f"(model(x) * 0 * {far}).mean()"
    origin = diagnose(MODEL + LOOP.format(loss=loss), command).fault.origin
    assert (origin.op, origin.kind) == ("aten._pdist_forward.default", "inf")


def test_uninitialised_memory_that_is_read():
    found = diagnose(
        "torch.use_deterministic_algorithms(True)"
        + MODEL
        + LOOP.format(loss="model(x + torch.empty(8, 4)).mean()")
    )
    assert found.fault.origin.op.startswith("aten.empty")
    assert found.fault.origin.line == line_of("torch.empty")


def test_a_clean_run_mentions_absorbed_nans_and_near_overflow():
    found = diagnose(
        """
        net = nn.Sequential(nn.Linear(1, 1, bias=False)).half(); net[0].weight.data.fill_(200)
        for i in range(3):
            with torch.no_grad(): net(torch.full((2, 1), 200.0).half())
            metric = torch.zeros(1) / 0
        """
    )
    assert [(a.op, a.count, a.line) for a in found.absorbed] == [("aten.div.Tensor", 3, 5)]
    assert found.warnings == ("0 reached 40,000 at step 0: 61% of the largest float16",)


# Crashes.

GUARDS = {
    "assert not loss.isnan()": "nonfinite",
    "if not math.isfinite(loss.item()): sys.exit(1)": "nonfinite",
    "if loss != loss: raise ValueError('diverged')": "nonfinite",
    "if torch.isnan(loss): break": "nonfinite",
    "int(loss.item())": "nonfinite",
    "torch.distributions.Normal(loss, 1.0, validate_args=True)": "nonfinite",
    "torch.multinomial(loss.exp().expand(3), 1)": "nonfinite",
    "assert loss < 100": "nonfinite",
    "value = loss.item()\n            if not value < 100: raise RuntimeError('no')": "nonfinite",
    "if np.isnan(loss.detach().numpy()): raise RuntimeError('no')": "nonfinite",
    "if loss.isnan(): unittest.TestCase().fail('no')": "nonfinite",
    "np.histogram(loss.detach().numpy())": "nonfinite",
    "value = loss.item()\n            bar = '#' * round(value)": "nonfinite",
    "if loss.isnan(): continue": "clean",
    # Neither the words nor the type of an error are enough.
    "print(loss.item())\n            if step == 2: raise ValueError('nan or inf')": "script_error",
    "print(loss.item())\n            int(['0', '1', 'inf'][step])": "script_error",
    "print(loss.item())\n            assert step < 2, 'not finite'": "script_error",
    "if loss.dim() + step == 2: raise ValueError('a shape')": "script_error",
    "F.binary_cross_entropy(loss.sigmoid()[None], torch.ones(1 + step // 2))": "script_error",
    "print(loss.item()); {1: 1, 0: 0}[step]": "script_error",
    "loss.expand(2 + step // 2) @ torch.ones(2)": "script_error",
}


@pytest.mark.parametrize("guard", GUARDS)
def test_a_crash_counts_only_if_the_value_caused_it(command, guard):
    found = diagnose(
        script(f"""
        import math, sys, unittest, numpy as np
        for step in range(3):
            loss = model(x, step == 2).mean()
            {guard}
            opt.zero_grad(); loss.backward(); opt.step()
        """),
        command,
    )
    assert found.verdict == GUARDS[guard]
    if found.fault:
        assert (*where(found), found.fault.reached) == (2, "forward", "root", "crash")


@pytest.mark.parametrize(
    "guard",
    [
        "if torch.isnan(loss): break",
        "if not torch.isfinite(loss).all(): return",
        "if loss != loss: break",
        "value = loss.item()\n        if value > 1e9 or math.isnan(value): break",
    ],
)
def test_giving_up_counts_whatever_the_script_does_afterwards(command, guard):
    found = diagnose(
        MODEL
        + f"""
import math
def train():
    for step in range(5):
        loss = model(x, step == 2).mean()
        {guard}
        opt.zero_grad(); loss.backward(); opt.step()
train(); torch.save(model.state_dict(), "last.pt")
with torch.no_grad(): [model.eval()(x) for _ in range(50)]
""",
        command,
    )
    assert (*where(found), found.fault.reached) == (2, "forward", "root", "crash")
    assert replay().replay.outcome == "reproduced"


@pytest.mark.parametrize(
    "wrapper", ["torch.distributions.Normal(out, 1.0, False)", "types.SimpleNamespace(logits=out)"]
)
def test_outputs_inside_an_object(command, wrapper):
    found = diagnose(
        script(f"""
        import types; model.register_forward_hook(lambda m, i, out: {wrapper})
        with torch.no_grad(): model(x, True)
        """),
        command,
    )
    assert (*where(found), found.fault.reached) == (0, "forward", "root", "output")


def test_the_last_steps_loss_is_checked_when_model_calls_are_counted():
    found = diagnose(script("del opt; model(x, True).mean().backward()"), steps=1)
    assert where(found) == (0, "forward", "root")


def test_an_optimizer_that_tests_for_nan_and_applies_it_anyway(command):
    text = script("opt.register_step_pre_hook(lambda *_: x.isnan().any() and None or None)\n")
    found = diagnose(text + LOOP.format(loss="(model(x) * 0).square().sum().sqrt()"), command)
    assert (found.verdict, found.fault.step) == ("nonfinite", 0)
    origin = found.fault.origin
    assert origin.grad_fn == "SqrtBackward0" if command == "run" else origin is None


# GradScaler.

SCALED = """
opt = torch.optim.AdamW(model.parameters(), fused={fused})
scaler = torch.amp.GradScaler("cpu", init_scale=16.0)
for step in range({steps}):
    out = model(x)
    loss = out.mean() + ((out * 0).square().sum().sqrt() if step >= {start} else 0)
    opt.zero_grad(); scaler.scale(loss).backward(); scaler.step(opt); scaler.update()
"""


@pytest.mark.parametrize("fused", [False, True])
def test_skipped_updates(command, fused):
    def run(steps, start):
        return diagnose(MODEL + SCALED.format(fused=fused, steps=steps, start=start), command)

    ended_skipping = run(4, 2)
    assert clean(ended_skipping) == 4
    assert "skipped 2 of 4 updates. The run ended during such skips" in ended_skipping.notes[0]
    assert run(3, 0).verdict == "inconclusive"
    collapsed = run(20, 2)
    assert (*where(collapsed), collapsed.fault.step) == (2, "backward", None, 2)


# Traps.


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_activation_checkpointing(command, reentrant, phase):
    inner = (
        "self.root(self.a(h), bad)" if phase == "forward" else "self.sqrt(self.a(h) * (not bad))"
    )
    found = diagnose(
        script(f"""
        from torch.utils.checkpoint import checkpoint
        class Sqrt(nn.Module):
            def forward(self, x): return x.square().sqrt()
        class Saver(Net):
            def forward(self, x, bad):
                return self.b(checkpoint(lambda h: {inner}, x, use_reentrant={reentrant}))
        model = Saver(); model.sqrt = Sqrt(); x.requires_grad_()
        opt = torch.optim.SGD(model.parameters(), lr=0.01)
        """)
        + LOOP.format(loss="model(x, step == 3).mean()"),
        command,
    )
    assert where(found) == (3, phase, "root" if phase == "forward" else "sqrt")


@pytest.mark.parametrize("switch", ["False", "True"])
def test_a_script_that_switches_anomaly_mode(command, switch):
    text = MODEL + f"torch.autograd.set_detect_anomaly({switch})"
    try:
        found = diagnose(
            text + LOOP.format(loss="(model(x) * (step != 2)).square().sqrt().sum()"), command
        )
    finally:
        torch.autograd.set_detect_anomaly(False)
    assert (*where(found), found.fault.origin.line) == (2, "backward", None, line_of("loss ="))


@pytest.mark.parametrize("deferred", ["", "1"])
def test_the_bad_output_of_a_node_is_the_one_that_anomaly_mode_names(deferred, monkeypatch):
    monkeypatch.setenv("NANDIAG_DEFER_CHECKS", deferred)
    text = """
        a, b = torch.ones(2, requires_grad=True), torch.full((2,), 1e-30, requires_grad=True)
        opt = torch.optim.SGD([a, b], lr=0.1)
        (a * 0).sum().backward(); opt.step()
        ((a * 1e-20) / b * 0 + 1).sum().backward(); opt.step()
    """.replace("1e-20", "1e-10")
    with pytest.raises(RuntimeError, match=r"'DivBackward0' returned nan values in its 1th"):
        with torch.autograd.set_detect_anomaly(True):
            exec(textwrap.dedent(text), {"torch": torch})
    first_nan = diagnose(text).fault.first_nan
    assert (first_nan.grad_fn, first_nan.grad_fn_output) == ("DivBackward0", 1)


@pytest.mark.parametrize("reduce", ["max", "min", "median", "prod"])
def test_the_mode_changes_no_gradient(reduce, capsys):
    """Under any mode, these nodes take another formula, and three of them make 0 × Inf."""
    text = f"""
        w = torch.tensor([0.3, 1.7, 2.9], requires_grad=True)
        print(torch.autograd.grad(w.{reduce}(), w, torch.tensor(torch.inf))[0].tolist())
        print(torch.autograd.grad(w.{reduce}(), w)[0].tolist())
    """
    exec(textwrap.dedent(text), {"torch": torch})
    expected = capsys.readouterr().out
    diagnose(text)
    assert capsys.readouterr().out == expected


def test_models_pickle_and_keep_their_fast_path(command):
    text = """
        import pickle
        net = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
        with torch.no_grad(), torch.profiler.profile() as profile:
            net(torch.randn(2, 3, 8))
        assert "aten::_transformer_encoder_layer_fwd" in {e.name for e in profile.events()}
        assert b"nandiag" not in pickle.dumps(net)
    """
    assert clean(diagnose(text, command)) == 1


@pytest.mark.parametrize(
    "how",
    [
        "model = torch.compile(model, backend='aot_eager', fullgraph=True); model._orig_mod",
        "model.compile(backend='aot_eager', fullgraph=True)",
        "inner = model; model = torch.compile(lambda *a: inner(*a), backend='aot_eager', fullgraph=True)",
    ],
)
def test_torch_compile(command, how):
    torch.compiler.reset()
    found = diagnose(MODEL + how + LOOP.format(loss="model(x, step == 3).mean()"), command)
    assert where(found) == (3, "forward", "root")
    assert any("torch.compile was switched off" in note for note in found.notes) == (
        command == "run"
    )


def test_higher_order_ops(command):
    text = """
        from torch.nn.attention.flex_attention import flex_attention
        class Net(nn.Linear):
            def forward(self, x):
                x = torch.cond(x.sum() > 0, torch.sin, torch.cos, (super().forward(x),))
                return flex_attention(x, x, x)
        net = Net(16, 16).eval()
        with torch.no_grad():
            net(torch.randn(1, 1, 4, 16))
    """
    torch.compiler.reset()
    assert clean(diagnose(text, command)) == 1


ODD = [
    "torch.func.jacfwd(lambda v: (v * v).sin())(x[0]).sum()",
    "x.to(torch.float8_e4m3fn).float().sum()",
    "(x.to_sparse_csr() @ x.T).sum()",
    "torch.sparse.mm(x.to_sparse().coalesce(), model.a.weight).sum()",
    "torch.nested.nested_tensor([x[:2], x[:3]]).relu().to_padded_tensor(0).sum()",
    "torch.nested.nested_tensor([x[:2], x[:3]], layout=torch.jagged).relu().values().sum()",
    "torch.ones(3, device='meta').log().numel()",
    "torch.quantize_per_tensor(x, 0.1, 0, torch.qint8).dequantize().sum()",
    "x.to_mkldnn().relu().to_dense().sum()",
    "torch.fft.rfft(x).conj().mul(2).imag.sum()",
    "nn.LazyLinear(2)(x).sum()",
    "torch.jit.trace(torch.sin, x)(x).sum()",
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("term", ODD)
def test_odd_tensors(command, term):
    if "jit" in term and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")
    found = diagnose(MODEL + LOOP.format(loss=f"model(x, step == 2).mean() + {term}"), command)
    assert where(found) == (2, "forward", "root")
    assert not [note for note in found.notes if "could not" in note]


def test_sparse_gradients(command):
    found = diagnose(
        """
        table = nn.Embedding(9, 2, sparse=True); opt = torch.optim.SparseAdam(table.parameters())
        for step in range(4):
            loss = (table(torch.tensor([1, 2])) * (step != 2)).square().sum().sqrt()
            opt.zero_grad(); loss.backward(); opt.step()
        """,
        command,
    )
    assert (*where(found), found.fault.reached) == (2, "backward", None, "gradient")


def test_two_regions_of_one_storage(command):
    found = diagnose(
        script("""
        for step in range(3):
            table = torch.zeros(8, 8)
            table[:, :4] = (x - 9).log()
            table[:, 4:] = (x.abs() - int(step == 1)).sqrt()
            opt.zero_grad(); model(table[:, 4:]).mean().backward(); opt.step()
        """),
        command,
    )
    assert (found.fault.origin.op, found.fault.origin.step) == ("aten.sqrt.default", 1)


def test_a_storage_that_was_cleaned(command):
    found = diagnose(
        MODEL + LOOP.format(loss="model((x - 9).log().nan_to_num_(0), step == 3).mean()"), command
    )
    assert where(found) == (3, "forward", "root")


def test_an_op_that_passes_a_harmless_nan_on_and_makes_a_harmful_one(command):
    found = diagnose(
        script("""
        data = x.abs(); data[:, 0] = torch.nan
        for step in range(4):
            out = model(x)
            logs = (data - 9 * (step == 2)).log()
            opt.zero_grad(); (out * logs[:, 1:]).mean().backward(); opt.step()
        """),
        command,
    )
    assert (found.fault.origin.op, found.fault.origin.step) == ("aten.log.default", 2)


def test_an_origin_is_explained_at_an_element_of_its_own(command):
    found = diagnose(
        script("""
        for step in range(6):
            out = model(x)
            top = torch.tensor([-1.0, 0.0 if step == 3 else 1.0]).sqrt()
            ratio = top / torch.tensor([1.0, 0.0 if step == 3 else 1.0])
            opt.zero_grad(); (out * ratio[1]).mean().backward(); opt.step()
        """),
        command,
    )
    origin = found.fault.origin
    assert (origin.op, origin.cause, origin.element) == ("aten.div.Tensor", "zero_over_zero", (1,))


def test_a_write_through_numpy_is_not_blamed_on_the_next_op():
    found = diagnose(
        script("""
        for step in range(4):
            h = x * 2
            if step == 2: h.numpy()[0] = float("nan")
            opt.zero_grad(); model(h).mean().backward(); opt.step()
        """)
    )
    assert (found.fault.origin.op, found.fault.origin.step) == (None, 2)
    assert "NumPy" in found.notes[0]
    assert replay().verdict == "inconclusive"


def test_training_in_a_thread(command):
    found = diagnose(
        script("""
        import threading
        def train():
            for step in range(4):
                opt.zero_grad(); model(x, step == 2).mean().backward(); opt.step()
        def quietly():
            try: train()
            except BaseException: pass
        thread = threading.Thread(target=quietly); thread.start(); thread.join()
        """),
        command,
    )
    assert where(found) == (2, "forward", "root")


def test_a_value_that_outlives_its_tape_keeps_its_origin():
    found = diagnose(
        script("""
        for step in range(30):
            out = model(x)
            if step == 3: kept = (out.detach() * 0) / 0
            opt.zero_grad(); (out.mean() + (kept.sum() if step == 25 else 0)).backward(); opt.step()
        """)
    )
    origin = found.fault.origin
    assert (origin.step, found.fault.step, origin.reexecuted) == (3, 25, False)
    assert origin.cause != "unknown"
    assert "not run again" in replay().notes[0]


def test_data_prepared_before_the_loop_is_dated_by_its_batch(command):
    found = diagnose(
        script("""
        data = torch.rand(6, 8, 4); data[4, 5, 1] = -1
        data = data.log()
        """)
        + LOOP.format(loss="model(data[step]).mean()"),
        command,
    )
    assert (*where(found), found.fault.origin.line) == (4, "input", None, line_of("data.log()"))
    assert found.fault.sample.rows == (5,)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("x[:, 2] = 0; x /= x.std(0)", "zero_over_zero"),
        ("x.sub_(9).log_()", "log_of_negative"),
        ("x[x > 1] = torch.nan", "nonfinite_scalar"),
        ("x[3, 1] = torch.nan", "nonfinite_scalar"),
        ("x[3] = torch.nan", "nonfinite_scalar"),
        ("x.masked_fill_(x > 1, torch.nan)", "nonfinite_scalar"),
        ("x = torch.cat([x, torch.full((1, 4), torch.nan)])", "nonfinite_scalar"),
    ],
)
def test_data_spoilt_in_preparation_is_explained(command, line, cause):
    found = diagnose(MODEL + line + LOOP.format(loss="model(x).mean()"), command)
    for origin in (found.fault.origin, replay().fault.origin):
        assert (origin.phase, origin.line, origin.cause) == ("input", line_of(line), cause)


def test_python_numbers_made_into_a_tensor_in_the_step_are_data(command):
    loss = "(model(x) * torch.tensor([1.0, -torch.inf if step == 3 else 0.0])).mean()"
    assert where(diagnose(MODEL + LOOP.format(loss=loss), command)) == (3, "input", None)


def test_a_loss_left_in_an_attribute(command):
    found = diagnose(
        script("""
        class Aux(Net):
            def forward(self, x, bad):
                self.extra = (self.a(x) * (not bad)).square().sum().sqrt()
                return self.b(x)
        model = Aux(); opt = torch.optim.SGD(model.parameters(), lr=0.01)
        """)
        + LOOP.format(loss="model(x, step == 3).mean() + model.extra"),
        command,
    )
    assert where(found) == (3, "backward", "")


@pytest.mark.parametrize("kind", ["foreach=True", "fused=True", "foreach=False"])
@pytest.mark.parametrize("budget", [1 << 27, 64])
def test_a_fault_inside_the_update(command, kind, budget, monkeypatch):
    for module in ("op_buffer", "recorder", "dispatch", "fast_path"):
        monkeypatch.setattr(f"nandiag.trace.{module}.COPY_BUDGET", budget)
    found = diagnose(
        script(f"""
        opt = torch.optim.Adam(model.parameters(), {kind})
        for step in range(6):
            opt.zero_grad(); model(x).mean().backward()
            if step == 3: model.b.weight.grad.mul_(1e25)
            opt.step()
        """),
        command,
    )
    assert (*where(found), found.fault.reached) == (3, "optimizer", None, "optimizer_state")
    assert found.fault.harmed == ("exp_avg_sq of b.weight",)
    assert replay().replay.outcome == "reproduced"
    state = torch.load("checkpoint.pt")["state"]
    exact = command == "run" and budget > 64
    assert state["complete"] == exact != any("already" in note for note in found.notes)
    if exact:
        assert {float(p["state"]["step"]) for p in state["optimizers"][0]["parameters"]} == {3}


@pytest.mark.parametrize("budget", [1 << 27, 64])
def test_adam_cannot_fail_unless_the_script_has_written_its_state(budget, monkeypatch):
    monkeypatch.setattr("nandiag.trace.fast_path.COPY_BUDGET", budget)
    text = script("""
        opt = torch.optim.Adam(model.parameters())
        for step in range(6):
            opt.zero_grad(); model(x).mean().backward()
            if step == 5: opt.state[model.b.weight]["exp_avg_sq"].sub_(1e9)
            opt.step()
    """)
    ops = [diagnose(text, steps=steps).checked.ops for steps in (1, 3, 4)]
    assert ops[2] - ops[1] < ops[0] / 2  # Only the first update is traced.
    found = diagnose(text)
    assert (*where(found), found.fault.origin.cause) == (5, "optimizer", None, "sqrt_of_negative")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "export",
    [
        "print(torch.jit.trace(net, x).code)",
        "print(torch.jit.trace(lambda v: net(v.clone().mul_(2)), x.detach()).code)",
        "torch.jit.trace(lambda v: 1 - v / 0.5, x).save('traced.pt')",
        "print(torch.export.export(net, (x,), strict=False).graph)",
        "print(torch.export.export(net, (x,), strict=True).graph)",
        "print(torch.fx.experimental.proxy_tensor.make_fx(net)(x).graph)",
        "print(torch.jit.freeze(torch.jit.script(net))(x))",
    ],
)
def test_a_model_is_exported_as_under_python(command, export, capsys):
    needs_torchscript(export)
    text = script(f"""
        net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)); opt = torch.optim.SGD(net.parameters())
        net(x).mean().backward(); opt.step(); net.eval().requires_grad_(False)
        {export}
    """)
    runpy.run_path(write(text))
    expected = capsys.readouterr().out
    assert clean(diagnose(text, command)) == 1
    assert torch._C._len_torch_function_stack() == torch._C._len_torch_dispatch_stack() == 0
    assert re.sub(r"___torch_mangle_\d+\.", "", capsys.readouterr().out) == re.sub(
        r"___torch_mangle_\d+\.", "", expected
    )


@pytest.mark.filterwarnings("ignore")
def test_checking_goes_on_after_an_export(command):
    export = "torch.export.export(nn.Linear(4, 4), (x,), strict=True)"
    loss = f"(step == 1 and {export}, model(x, step == 3).mean())[1]"
    origin = diagnose(MODEL + LOOP.format(loss=loss), command).fault.origin
    assert (origin.step, origin.layer) == (3, "root")


def test_the_scripts_own_garbage_is_still_collected():
    before = gc.get_threshold()
    found = diagnose(
        script("""
        import weakref; alive = weakref.WeakSet()
        class Cycle: pass
        for step in range(20):
            for _ in range(1000):
                cycle = Cycle(); cycle.own = [cycle, {}]; alive.add(cycle)
            assert len(alive) < 5000, len(alive)
            opt.zero_grad(); model(x).mean().backward(); opt.step()
        """)
    )
    assert (found.verdict, found.message, gc.get_threshold()) == ("clean", None, before)


def test_a_loss_that_is_made_inside_forward_belongs_to_that_layer(command):
    found = diagnose(
        """
        class Head(nn.Linear):
            def forward(self, x):
                return nn.CrossEntropyLoss()(super().forward(x), torch.full((8,), -100))
        model = nn.Sequential(Head(4, 3))
        model(torch.ones(8, 4)).backward()
        """,
        command,
    )
    assert (found.fault.origin.model, found.fault.origin.layer) == ("model", "0")


@pytest.mark.parametrize(
    "failing",
    [
        "y = model(x).exp(); loss = y.sum(); y.mul_(2)",
        "y = model(x).exp(); loss = y.sum(); y.grad_fn.register_hook(lambda *_: 1 / 0)",
    ],
)
def test_torch_prints_the_forward_line_of_a_node_that_fails(failing):
    with pytest.warns(UserWarning, match="Traceback of forward call") as caught:
        diagnose(script(f"{failing}\nloss.backward()"))
    line = line_of("y = model(x)")
    assert f'train.py", line {line}, in <module>\n    {failing}\n' in str(caught[0].message)


def test_an_op_that_no_tape_holds_passes_on_what_it_reads_from_its_own_output():
    found = diagnose(
        script("""
        data = (x - 100).log()
        torch.mul(data, 2, out=data)
        model(data).sum().backward()
        """)
    )
    assert found.fault.origin.op == "aten.log.default"
