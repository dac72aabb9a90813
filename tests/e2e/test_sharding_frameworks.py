"""Hugging Face and Lightning jobs that clip, and whose optimizer is sharded."""

import functools
import json

import pytest
import torch
from support import huggingface as hf
from support.cluster import digest
from support.marks import long_except
from support.scripts import SUPPORT, kill_and_resize

HUGGING_FACE = """
import transformers, ballast.huggingface
from support import huggingface as hf
args = transformers.TrainingArguments(
    folder, 2, max_steps=6, learning_rate=0.01, max_grad_norm=0.1, logging_steps=1, save_steps=3,
    use_cpu=True, disable_tqdm=True,
)
collator = transformers.DataCollatorForLanguageModeling(hf.tokenizer(), mlm=False)
trainer = transformers.Trainer(hf.llama(), args, collator, hf.tokenized(36))
ballast.huggingface.train(trainer)
norms = [each["grad_norm"] for each in trainer.state.log_history if "grad_norm" in each]
"""
LIGHTNING = """
import torch, ballast
from support.lightning_parts import QUIET, Model, pl, samples
norms = []
class Noting(Model):
    def on_before_optimizer_step(self, optimizer):
        norms.append(torch.nn.utils.get_total_norm(p.grad for p in self.parameters()).item())
    def on_save_checkpoint(self, checkpoint):
        checkpoint["norms"] = list(norms)
    def on_load_checkpoint(self, checkpoint):
        norms[:] = checkpoint["norms"]
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.1)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]
torch.manual_seed(0)
trainer = pl.Trainer(
    max_epochs=2, gradient_clip_val=0.1, accumulate_grad_batches=2, logger=False,
    default_root_dir=folder, **QUIET,
)
ballast.lightning.fit(trainer, Noting(), torch.utils.data.DataLoader(samples(36), 2))
trainer.save_checkpoint(f"{folder}/afterwards.ckpt")
"""
PROGRAMS = {"huggingface": HUGGING_FACE, "lightning": LIGHTNING}


def spec(kind, folder, **training):
    (folder / "train.py").write_text(
        f"import json, os, sys\nsys.path.append({str(SUPPORT.parent)!r})\nfolder = sys.argv[1]\n"
        f"{PROGRAMS[kind]}"
        "with open(f'{folder}/norms-{os.getpid()}', 'w') as file: json.dump(norms, file)\n"
    )
    return hf.job(folder, folder / "train.py", folder, **training)


def norms_in(folder):
    (norms,) = {file.read_text() for file in folder.glob("norms-*")}
    return json.loads(norms)


def have_optimizer(kind, folder):
    """For each of the framework's own checkpoints."""
    if kind == "huggingface":
        assert len(list(folder.glob("checkpoint-*/model.safetensors"))) == 2
        return [(each / "optimizer.pt").exists() for each in folder.glob("checkpoint-*")]
    return ["optimizer_states" in torch.load(each) for each in folder.rglob("*.ckpt")]


@pytest.fixture(scope="module")
def unsharded(cluster, tmp_path_factory):
    @functools.cache
    def run(kind):
        folder = tmp_path_factory.mktemp(kind)
        job = cluster.train(spec(kind, folder))
        assert have_optimizer(kind, folder) == [True, True]
        assert len(norms_in(folder)) == 6
        assert min(norms_in(folder)) > 0.1, "nothing was clipped"
        return job, norms_in(folder)

    return run


def assert_same(cluster, job, kind, folder, unsharded):
    whole, norms = unsharded(kind)
    assert job["same_bits"]
    assert digest(job) == digest(whole)
    assert cluster.values(job["id"]) == cluster.values(whole["id"])
    assert norms_in(folder) == norms
    assert have_optimizer(kind, folder) == [False, False]


@pytest.mark.parametrize("kind", long_except(list(PROGRAMS), "lightning"))
def test_a_sharded_job_ends_on_the_unsharded_digest(cluster, unsharded, tmp_path, kind):
    job = cluster.train(spec(kind, tmp_path, sharding="optimizer") | {"workers": 3})
    assert_same(cluster, job, kind, tmp_path, unsharded)
    assert sum("have no optimizer state" in each for each in cluster.events(job["id"])) == 1


@pytest.mark.long
@pytest.mark.parametrize("kind", PROGRAMS)
def test_a_sharded_job_may_lose_workers(cluster, unsharded, tmp_path, kind):
    job = kill_and_resize(cluster, spec(kind, tmp_path, sharding="optimizer"), tmp_path / "gates")
    assert_same(cluster, job, kind, tmp_path, unsharded)
