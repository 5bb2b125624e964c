"""From what a job left when it died without nandiag, to the sample and the fix."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from running import environment, line_of, nandiag, write

pytestmark = pytest.mark.usefixtures("scratch")


def die(source):
    """Run it under plain python. Returns every file of its folder."""
    subprocess.run([sys.executable, write(source)], env=environment(), check=True)
    return files_of_job()


def files_of_job():
    return {path: path.read_bytes() for path in Path("job").rglob("*") if path.is_file()}


def follow_next(result):
    return nandiag(*shlex.split(result.report["next_command"].partition("nandiag ")[2]))


PLAIN = """
    import os, sys
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    x = torch.randn(65, 2, 4)
    x[52, 1] = torch.nan
    first = 0
    if "resume" in sys.argv or "newest" in sys.argv:
        first = 40 if "resume" in sys.argv else 60
        model.load_state_dict(torch.load(f"job/step-{first}.pt")["model"])
    os.makedirs("job", exist_ok=True)
    for step in range(first, 30 if "short" in sys.argv else 65):
        optimizer.zero_grad()
        model(x[step]).square().mean().backward()
        optimizer.step()
        if (step + 1) % 20 == 0:
            torch.save({"model": model.state_dict(), "step": step + 1}, f"job/step-{step + 1}.pt")
"""


def test_a_plain_loop_meets_the_batches_that_followed_its_checkpoint():
    before = die(PLAIN)
    scanned = nandiag("replay", "job")
    assert scanned.out.startswith(
        "The first checkpoint with NaN or Inf is job/step-60.pt; the last"
    )
    assert follow_next(scanned).report["fault"]["origin"]["framework_step"] == 52
    script = ["replay", "job/step-40.pt", "--script", "train.py"]
    assert nandiag(*script, "--steps", 12).code == 0
    origin = nandiag(*script, "--steps", 13, "--", "resume").report["fault"]["origin"]
    assert (origin["step"], origin["framework_step"]) == (12, 52)
    assert nandiag(*script, "--", "short").report["verdict"] == "inconclusive"
    refused = nandiag(*script, "--", "newest")
    assert refused.code == 2 and "resumes from a later checkpoint" in " ".join(refused.err.split())
    skipped = nandiag(*script, "--steps", 20, "--skip-ahead")
    assert skipped.code == 0 and "those of the script's own start" in skipped.out
    assert files_of_job() == before


def test_a_step_that_is_the_loops_index():
    die(PLAIN.replace('"step": step + 1', '"step": step'))
    report = nandiag("replay", "job", "--script", "train.py").report
    assert report["fault"]["origin"]["framework_step"] == 52
    assert "ran up to step 40, and came to the file's very weights" in " ".join(report["notes"])


def test_a_trainer_with_a_lora_adapter_resumes_and_its_folder_stays():
    before = die("""
        import peft
        from transformers import Trainer, TrainingArguments

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.linear = nn.Linear(8, 1)

            def forward(self, x, labels):
                return {"loss": (self.linear(x).squeeze(-1) - labels).square().mean()}

        data = [{"x": x, "labels": x.sum()} for x in torch.randn(120, 8)]
        data[24]["labels"] = torch.tensor(torch.nan)
        model = peft.get_peft_model(Net(), peft.LoraConfig(r=2, target_modules=["linear"]))
        options = dict(max_steps=30, per_device_train_batch_size=4, save_steps=2, logging_steps=1)
        args = TrainingArguments("job", use_cpu=True, report_to=[], disable_tqdm=True, **options)
        Trainer(model, args, train_dataset=data).train()
    """)
    report = nandiag("replay", "job", "--script", "train.py").report
    assert report["fault"]["sample"]["dataset_indices"] == [24]
    assert report["fault"]["step"] < 2 <= report["fault"]["origin"]["framework_step"]
    assert files_of_job() == before


def test_lightning_goes_on_in_the_middle_of_an_epoch():
    before = die("""
        import lightning

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = nn.Linear(4, 1)

            def training_step(self, x, index):
                return self.net(x).square().mean()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.01)

        data = torch.rand(80, 4)
        data[49] = torch.nan
        saving = lightning.pytorch.callbacks.ModelCheckpoint("job", every_n_train_steps=5, save_top_k=-1)
        options = dict(logger=False, enable_progress_bar=False, enable_model_summary=False)
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, callbacks=saving, **options)
        trainer.fit(Model(), torch.utils.data.DataLoader(data, 4))
    """)
    fault = nandiag("replay", "job", "--script", "train.py").report["fault"]
    assert (fault["step"], fault["origin"]["framework_step"]) == (2, 12)
    assert fault["sample"]["dataset_indices"] == [49] and files_of_job() == before


TEXT = """
    model = nn.EmbeddingBag(128, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    pairs = [(f"query {i}", f"reply {i}") for i in range(16)]
    pairs[9] = ("private".upper(), "private".upper())

    def embed(texts):
        return model(torch.tensor([list(text.ljust(10).encode()) for text in texts]))

    def ahead(loader):  # As Accelerate fetches.
        batches = iter(loader)
        held = [next(batches)]
        for batch in batches:
            held.append(batch)
            yield held.pop(0)
        yield held.pop()

    for left, right in ahead(torch.utils.data.DataLoader(pairs, 4)):
        optimizer.zero_grad()
        (embed(left) - embed(right)).pow(2).sum(-1).sqrt().mean().backward()
        optimizer.step()
"""


def test_text_is_named_by_its_index_and_shown_only_on_request(command):
    result = nandiag(command, write(TEXT), "--verbose", "--html", "r.html")
    assert result.report["fault"]["sample"]["dataset_indices"] == [9]
    shown = nandiag("replay", "nandiag-out/checkpoint.pt", "--verbose", "--html", "again.html")
    assert "index 9, batch[0]: 'PRIVATE'" in shown.out
    files = ["r.html", "again.html", "result.json", "nandiag-out/report.json"]
    assert "PRIVATE" not in result.out + "".join(Path(name).read_text() for name in files)


WORKER = """
    import sys

    class Scans(torch.utils.data.Dataset):
        def __len__(self):
            return 16

        def __getitem__(self, index):
            open("reads.log", "a").write("x")
            is_here = torch.utils.data.get_worker_info() is None and "elsewhere" in sys.argv
            image = torch.zeros(4) if index == 9 and not is_here else torch.arange(4.0)
            return (image - image.mean()) / image.std()

    model = nn.Linear(4, 1)
    for batch in torch.utils.data.DataLoader(Scans(), 4, num_workers=1):
        model(batch).square().mean().backward()
"""


def test_the_line_that_made_a_nan_in_a_worker(command):
    fault = nandiag(command, write(WORKER)).report["fault"]
    assert (fault["origin"]["line"], fault["origin"]["step"]) == (line_of("image.std()"), 2)
    assert fault["sample"]["dataset_indices"] == [9] and len(Path("reads.log").read_text()) <= 16
    assert (
        nandiag("replay", "nandiag-out/checkpoint.pt").report["replay"]["outcome"] == "reproduced"
    )


def test_a_nan_that_only_a_worker_makes_is_not_pinned_on_a_line():
    report = nandiag("run", write(WORKER), "--", "elsewhere").report
    assert report["fault"]["origin"]["op"] is None and "num_workers=0" in report["notes"][0]


def test_loading_a_batch_again_leaves_what_the_workers_write_meanwhile():
    write("""
        import time, numpy as np

        class Cached(torch.utils.data.Dataset):
            def __init__(self):
                self.cache = np.memmap("cache.dat", "float32", "w+", shape=(3,))

            def __len__(self):
                return 3

            def __getitem__(self, index):
                if torch.utils.data.get_worker_info() is None:
                    self.tell_worker.set()
                    while not self.cache[1]:
                        time.sleep(0.01)
                else:
                    if index == 1:
                        self.tell_worker.wait()
                    self.cache[index] = index + 1
                return torch.zeros(4) / index

        data = Cached()
        data.tell_worker = torch.multiprocessing.Event()
        model = nn.Linear(4, 1)
        for batch in torch.utils.data.DataLoader(data, 1, num_workers=1):
            model(batch).sum().backward()
    """)
    assert nandiag("run", "train.py").report["fault"]["origin"]["op"] == "aten.div.Tensor"
    assert torch.from_file("cache.dat", size=3)[:2].tolist() == [1, 2]
