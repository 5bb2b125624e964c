"""Trainer, Accelerate and Lightning, with the features that change how a step runs."""

from pathlib import Path

import pytest
from running import diagnose, replay_script, write

from nandiag.render import wording

pytestmark = pytest.mark.usefixtures("scratch")

# One sample's features are zero, where the root's slope is infinite.
NET = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4, bias=False), nn.Linear(4, 1)
        self.root = type("Root", (nn.Module,), {"forward": lambda s, h: h.square().sqrt()})()
    def forward(self, x):
        return {"loss": self.head(self.root(self.body(x))).float().square().mean()}
rows = torch.randn(64, 4); rows[43] = 0
data = [{"x": row} for row in rows]
loader = torch.utils.data.DataLoader(data, 4)
"""
# Batches of 4, two to a step: sample 43 is in step 5.
FRAMEWORKS = {
    "trainer": """
import transformers as hf
class InOrder(hf.Trainer):
    def _get_train_sampler(self, *a, **k): return torch.utils.data.SequentialSampler(data)
arguments = hf.TrainingArguments("out", per_device_train_batch_size=4, gradient_accumulation_steps=2,
    num_train_epochs=1, use_cpu=True, report_to="none", save_strategy="no", disable_tqdm=True)
InOrder(Net(), arguments, train_dataset=data).train()
""",
    "accelerate": """
from accelerate import Accelerator
accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
net = Net(); net, opt, loader = accelerator.prepare(net, torch.optim.AdamW(net.parameters()), loader)
for batch in loader:
    with accelerator.accumulate(net):
        accelerator.backward(net(**batch)["loss"])
        if accelerator.sync_gradients: accelerator.clip_grad_norm_(net.parameters(), 1.0)
        opt.step(); opt.zero_grad()
""",
    "lightning": """
import lightning as L
class Task(L.LightningModule, Net):
    def training_step(self, batch): return self.head(self.root(self.body(batch["x"]))).float().square().mean()
    def validation_step(self, batch): self.log("v", self.body(batch["x"]).mean(), batch_size=4)
    def configure_optimizers(self): return torch.optim.AdamW(self.parameters())
L.Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False, gradient_clip_val=1.0,
    enable_progress_bar=False, accumulate_grad_batches=2, precision="bf16-mixed", val_check_interval=4,
    ).fit(Task(), loader, torch.utils.data.DataLoader(data[:8], 4))
""",
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_framework(framework, command):
    text = NET + FRAMEWORKS[framework]
    found = diagnose(text, command, steps=5)
    assert (found.verdict, found.steps_run, found.message) == ("clean", 5, None)
    origin = diagnose(text, command).fault.origin
    assert (origin.step, origin.layer, origin.grad_fn, origin.line) == (
        5,
        "root",
        "SqrtBackward0",
        6,
    )
    for skip_ahead in (False, True):
        again = replay_script(skip_ahead=skip_ahead).replay
        assert (again.outcome, again.batch_matched) == ("reproduced", True), skip_ahead


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_skip(framework, command):
    found = diagnose(NET + FRAMEWORKS[framework], command, on_fault="skip")
    assert (found.fault.step, found.fault.count, found.later_faults) == (5, 1, ())
    assert (found.skipped_updates, found.steps_run, found.message) == (1, 8, None)


# Each saves every two steps, and resumes from the step that is written in `resume`.
RESUMING = {
    "trainer": FRAMEWORKS["trainer"]
    .replace('save_strategy="no"', "save_steps=2")
    .replace(".train()", '.train(resume and f"out/checkpoint-{resume}")'),
    "lightning": """
import lightning as L
class Task(L.LightningModule, Net):
    def training_step(self, batch): return Net.forward(self, data[self.global_step * 8 + 3]["x"])["loss"]
    def configure_optimizers(self): return torch.optim.AdamW(self.parameters())
saving = L.pytorch.callbacks.ModelCheckpoint("out", "{step}", every_n_train_steps=2, save_top_k=-1)
L.Trainer(max_steps=8, accelerator="cpu", logger=False, callbacks=[saving], enable_progress_bar=False,
    ).fit(Task(), loader, ckpt_path=resume and f"out/step={resume}.ckpt")
""",
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("framework", RESUMING)
def test_a_job_that_resumes(framework):
    def script(resume, fixed=False):
        return (
            f"resume = {resume}"
            + NET.replace("rows[43] = 0", "" if fixed else "rows[43] = 0")
            + RESUMING[framework]
        )

    first = diagnose(script(None), "watch")
    assert (first.fault.origin.step, first.fault.origin.framework_step) == (5, 5)
    assert wording.headline(first).startswith("NaN at step 5 in")
    write(script(4))
    assert replay_script().replay.outcome == "reproduced"
    resumed = diagnose(script(2), "watch")
    assert wording.headline(resumed).startswith("NaN at global step 5 (step 3 of this run) in")
    for start in (None, 4):
        write(script(start))
        assert replay_script().replay.outcome == "reproduced", start
    write(script(4, fixed=True))
    assert replay_script().replay.outcome == "not_reproduced"
    assert any(Path("out").glob("*6*"))
    write(script(6, fixed=True))
    late = replay_script()
    assert late.verdict == "inconclusive" and "its step 6, past the recorded step 5" in late.message
