"""torch.compile under Hugging Face's and Lightning's trainers."""

import pytest
import torch
import transformers
from support import huggingface as hf
from support import lightning_parts, zoo
from support.cluster import digest
from support.marks import long_except
from support.scripts import SUPPORT, kill_and_resize, script
from torch._dynamo.utils import counters

import ballast.huggingface
import ballast.lightning

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def local(tmp_path, monkeypatch):
    hf.stay_local(monkeypatch, tmp_path)
    counters.clear()


def test_the_trainers_torch_compile_is_honoured(tmp_path):
    def train(**compiling):
        args = transformers.TrainingArguments(
            tmp_path, max_steps=2, per_device_train_batch_size=2, use_cpu=True, **compiling
        )
        rows = torch.randint(2, 16, (12, 5), generator=torch.Generator().manual_seed(0))
        data = [{"input_ids": row, "labels": row} for row in rows]
        trainer = transformers.Trainer(hf.llama(), args, train_dataset=data)
        ballast.huggingface.train(trainer, replicas=3)
        return trainer.model.state_dict()

    expected = train()
    assert counters["stats"]["unique_graphs"] == 0
    torch.testing.assert_close(train(torch_compile_backend="eager"), expected)
    assert counters["stats"]["unique_graphs"] > 0


@pytest.mark.parametrize("part", long_except(["module", "submodule"], "module"))
def test_a_compiled_lightning_module_trains_and_logs_as_a_plain_one(tmp_path, monkeypatch, part):
    def compiling(trainer, module, *loaders, fit=ballast.lightning.fit, **training):
        if part == "module":
            module = torch.compile(module, backend="eager")
        else:
            module.net[0] = torch.compile(module.net[0], backend="aot_eager")
        fit(trainer, module, *loaders, **training)

    monkeypatch.setattr(ballast.lightning, "fit", compiling)
    ours, theirs = (
        lightning_parts.train(on_ballast, tmp_path, size=17, validation=(6,))
        for on_ballast in (True, False)
    )
    assert counters["stats"]["unique_graphs"] > 0
    zoo.assert_close(ours.model, theirs.model)
    torch.testing.assert_close(ours.rows, theirs.rows, rtol=1e-6, atol=1e-7)


PROGRAMS = {
    "huggingface": """
        import ballast.huggingface, transformers
        from support import huggingface as hf
        args = transformers.TrainingArguments(
            "out", max_steps=8, per_device_train_batch_size=2, use_cpu=True, save_strategy="no",
            torch_compile=True,
        )
        rows = torch.randint(2, 16, (30, 5), generator=torch.Generator().manual_seed(0))
        data = [{"input_ids": row, "labels": row} for row in rows]
        trainer = transformers.Trainer(hf.llama(attention_dropout=0.1), args, train_dataset=data)
        ballast.huggingface.train(trainer)
    """,
    "lightning": """
        import ballast.lightning
        from support.lightning_parts import QUIET, DataLoader, Model, pl, samples
        class Steady(Model):
            def training_step(self, batch, batch_idx):
                logits = self(batch[0])
                loss = nn.functional.cross_entropy(logits, batch[1])
                self.log("accuracy", self.accuracy(logits, batch[1]))
                return loss
            def on_train_epoch_end(self):
                pass
        torch.manual_seed(0)
        trainer = pl.Trainer(max_steps=8, logger=False, enable_checkpointing=False, **QUIET)
        loaders = DataLoader(samples(30), 2), DataLoader(samples(6, 1), 2)
        ballast.lightning.fit(trainer, torch.compile(Steady()), *loaders)
    """,
}
WATCH = f"""
        sys.path.append({str(SUPPORT.parent)!r})
        import torch._dynamo, traceback
        @torch._dynamo.on_compile_start
        def note(what):
            if torch.is_grad_enabled() or what.callback_trigger.name == "LAZY_BACKWARD":
                callers = [each.name for each in traceback.extract_stack()]
                with open(os.path.dirname(__file__) + "/in-warm-up", "a") as file:
                    print("warm_up" in callers, file=file)
"""


@pytest.mark.long
@pytest.mark.parametrize("framework", PROGRAMS)
def test_a_compiled_trainer_warms_up_and_ends_on_one_digest(cluster, tmp_path, framework):
    spec = hf.job(tmp_path, *script(tmp_path, WATCH + PROGRAMS[framework])["command"][1:])
    steady = cluster.train(spec)
    disturbed = kill_and_resize(cluster, spec, tmp_path / "gates")
    assert digest(disturbed) == digest(steady)
    assert cluster.values(disturbed["id"]) == cluster.values(steady["id"])
    assert set((tmp_path / "in-warm-up").read_text().split()) == {"True"}
