"""Trainer, Accelerate and Lightning, with the features that change how a step runs."""

import pytest
from running import diagnose, replay_script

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
