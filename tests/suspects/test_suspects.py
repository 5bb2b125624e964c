"""The finite cause of a fault, the advice that goes with it, and the warnings around both."""

import pytest
from known_answers import ANSWERS, use
from running import diagnose, inside, line_of, nandiag, replay, replay_script, write
from suspect_examples import ADAM, BATCH, EXAMPLES, MSE, TWO_GROUPS, Example, mlp

from nandiag.render import html, terminal

pytestmark = pytest.mark.usefixtures("scratch")


@pytest.mark.parametrize("name", [name for name in ANSWERS if "suspect" in ANSWERS[name]])
def test_known_root_cause(name, command):
    use(name)
    suspects, expected = inside(command=command).fault.suspects, ANSWERS[name]["suspect"]
    if expected is None:
        assert not suspects
        return
    first = suspects[0]
    assert first.kind in expected["kinds"]
    assert first.step == expected.get("step", first.step)
    assert expected.get("tensor", "") in (first.tensor or "")
    assert "line" not in expected or first.line == line_of(expected["line"])
    assert "dataset_index" not in expected or first.dataset_indices == (expected["dataset_index"],)


@pytest.mark.parametrize("deferred", ["", "1"])
@pytest.mark.parametrize("name", EXAMPLES)
def test_example(name, command, deferred, monkeypatch):
    monkeypatch.setenv("NANDIAG_DEFER_CHECKS", deferred)
    example = EXAMPLES[name]
    suspects = diagnose(example.script, command).fault.suspects
    if example.kind is None:
        assert not suspects
        return
    first = suspects[0]
    assert (first.kind, first.tensor) == (example.kind, example.tensor)
    assert example.step in (None, first.step)
    assert example.line is None or first.line == line_of(example.line)
    assert example.says in f"{first.why} {first.remedy}"


def test_the_report_leads_with_the_suspect_and_a_replay_keeps_it():
    found = diagnose(EXAMPLES["rate_jumps"].script)
    first, text = found.fault.suspects[0], terminal.text(found)
    assert f"Suspect   {first.why}\n" in text
    assert f"Try       {first.remedy} (Untested.)\n" in text
    assert first.why in html.page(found)
    assert replay().fault.suspects == found.fault.suspects


def test_the_trend_quotes_the_highest_rate():
    trend = diagnose(Example(mlp(TWO_GROUPS), MSE, None).script).fault.trend
    assert "4 in group 1 of SGD" in trend.remedy


@pytest.mark.parametrize("clip", ["nn.utils.clip_grad_norm_", "imported"])
def test_the_gradient_norm_is_that_before_clipping(command, clip):
    script = f"""
        from torch.nn.utils.clip_grad import clip_grad_norm_ as imported
        model = nn.Linear(1, 1, bias=False); opt = torch.optim.SGD(model.parameters(), 0.1)
        for size in (0.5, 30.0):
            opt.zero_grad(); model(torch.tensor([size])).sum().backward()
            {clip}(model.parameters(), 1.0); opt.step()
    """
    assert diagnose(script, command).history.gradient_norm == pytest.approx((0.5, 30), rel=1e-4)


def test_a_parameter_that_was_never_initialised_has_its_own_cause(command):
    script = Example(
        "torch.use_deterministic_algorithms(True)\n"  # New memory is then filled with NaN.
        + mlp()
        + "model[0].bias = nn.Parameter(torch.empty(32))",
        MSE,
        None,
    ).script
    fault = diagnose(script, command).fault
    assert (fault.origin.cause, fault.origin.tensor) == ("uninitialised_parameter", "0.bias")
    assert [(suspect.kind, suspect.tensor) for suspect in fault.suspects] == [("state", "0.bias")]
    assert replay().fault.origin.cause == "uninitialised_parameter"


@pytest.mark.parametrize(
    ("loss", "said", "unsaid"),
    [
        ("(model(x) / 0.0).mean()", "Python number", "count"),
        ("F.normalize(0 * model(x), eps=0).mean()", "inside normalize", "clamp"),
        ("(model(x) - 9).sqrt().mean()", "only hides", "barely"),
        ("(model(x) * torch.where(y < 0, torch.nan, y)).mean()", "marked values", "slogdet"),
        ("(model(x).mean() * 0 - torch.eye(3)).logdet()", "slogdet", "marked"),
    ],
)
def test_the_remedy_fits_the_line(loss, said, unsaid):
    remedy = diagnose(Example(mlp(), f"{BATCH}loss = {loss}", None).script).fault.origin.remedy
    assert said in remedy
    assert unsaid not in remedy


def test_the_only_sample_of_a_batch_is_named(command):
    script = """
        labels = torch.tensor([0, 1, 0, -100, 1])
        data = torch.utils.data.TensorDataset(torch.randn(5, 4), labels)
        model = nn.Linear(4, 2); opt = torch.optim.SGD(model.parameters(), 0.1)
        for x, y in torch.utils.data.DataLoader(data):
            opt.zero_grad(); F.cross_entropy(model(x), y).backward(); opt.step()
    """
    assert diagnose(script, command).fault.sample.dataset_indices == (3,)


def test_a_warning_of_torch_is_shown_once(command):
    write(Example(mlp(), f"{BATCH}loss = model(x)[:1].std()", None).script)
    result = nandiag(command, "train.py", "--on-fault", "skip", "--steps", 1)
    assert result.code == 1
    assert result.err.count("degrees of freedom") == 1


EXPLODES = """
    model = nn.Sequential(nn.Embedding(16, 16), nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16))
    opt = torch.optim.AdamW(model.parameters(), 0.01)
    for step in range(80):
        opt.param_groups[0]["lr"] = 0.01 if step < 30 else 30.0
        ids = torch.randint(16, (32,))
        with torch.autocast("cpu", torch.bfloat16):
            loss = F.cross_entropy(model(ids).float(), ids)
        opt.zero_grad(); loss.backward(); opt.step()
        print("step", step, file=__import__("sys").stderr)
"""


def test_a_divergence_that_stays_finite_is_announced_while_the_job_runs(command):
    result = nandiag(command, write(EXPLODES), "--steps", 1000)
    (warning,) = result.report["warnings"]
    assert (result.code, "jumped at step 30" in warning) == (0, True)
    assert result.err.count(warning) == 1
    assert result.err.index(warning) < result.err.index("step 60")


NOISY = {
    "returns_grow_with_the_episodes": """
        length = 5 + 3 * step + int(torch.randint(1 + 3 * step, ()))
        returns = torch.arange(length, 0.0, -1)[:, None]
        loss = -(F.logsigmoid(model(X[:length])) * returns * torch.randn(length, 1)).sum()
    """,
    "a_sparse_reward_is_found": """
        x, reward = X[step : step + 32], torch.rand(32, 1) * (500 if step > 60 else 0.01)
        loss = F.mse_loss(model(x), reward)
    """,
    "rare_large_rewards": """
        x, reward = X[step : step + 32], torch.randn(32, 1).mul(3).exp()
        loss = F.mse_loss(model(x), reward)
    """,
    "restarts_of_the_rate": """
        opt.param_groups[0]["lr"] = 0.03 * 0.8 ** (step % 30)
        loss = F.mse_loss(model(X[step : step + 32]), Y[step : step + 32])
    """,
}


@pytest.mark.parametrize("name", NOISY)
def test_a_noisy_run_gets_no_warning(name):
    found = diagnose(Example(mlp(ADAM), NOISY[name], None, 300).script, "watch", steps=1000)
    assert (found.verdict, found.steps_run, found.warnings) == ("clean", 300, ())


@pytest.mark.parametrize(
    ("fixed", "warning"),
    [
        ("(model(x) * total.clamp(min=1e-8).rsqrt()).square().mean()", "the loss was"),
        ("(model(x) * total.abs().rsqrt()).square().mean()", None),
        ("(model(x) * total.rsqrt().nan_to_num()).square().mean()", None),
        ("(model(x) * total.abs().rsqrt()).clamp(min=0).square().mean()", "clamp at train.py"),
        ("(model(x) * total.abs().rsqrt()).square().mean() * (step != 5)", "was 0"),
    ],
)
def test_a_fix_that_hides_the_fault_is_warned_of(fixed, warning):
    def script(loss):
        total = "total = 1 + torch.rand(32, 1); total[2] -= 3 * (step == 5)\n"
        return Example(mlp(ADAM), f"{BATCH}{total}loss = {loss}", None).script

    assert diagnose(script("(model(x) * total.rsqrt()).square().mean()")).fault.step == 5
    found = replay_script(write(script(fixed)))
    assert found.replay.outcome == "not_reproduced"
    assert [warning in text for text in found.warnings] == ([True] if warning else [])


def test_a_second_model_has_curves_of_its_own(command):
    script = """
        for scale in (1.0, 1e4):
            model = nn.Linear(8, 1); opt = torch.optim.SGD(model.parameters(), 0.01)
            for x in torch.randn(20, 32, 8):
                opt.zero_grad(); F.mse_loss(model(x), scale * x[:, :1]).backward(); opt.step()
    """
    assert diagnose(script, command).warnings == ()


@pytest.mark.parametrize("clip", [1e30, 5])
def test_a_hidden_state_that_diverged_is_no_bad_data(command, clip):
    script = f"""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.embed, self.head = nn.Embedding(50, 32), nn.Linear(32, 50)
                self.rnn = nn.RNN(32, 32, 2, nonlinearity="relu")
            def forward(self, words, hidden):
                output, hidden = self.rnn(self.embed(words), hidden)
                return self.head(output), hidden
        model, hidden = Net(), torch.zeros(2, 20, 32)
        for words in torch.randint(50, (40, 36, 20)) ** 2 // 50:
            model.zero_grad()
            output, hidden = model(words[:-1], hidden.detach())
            F.cross_entropy(output.flatten(0, 1), words[1:].flatten()).backward()
            nn.utils.clip_grad_norm_(model.parameters(), {clip})
            for weight in model.parameters():
                weight.data.add_(weight.grad, alpha=-20)
    """
    assert [suspect.kind for suspect in diagnose(script, command).fault.suspects] == [
        "learning_rate"
    ]
