"""ballast.huggingface.train with no cluster, against the libraries' own train() on one process."""

import dataclasses
import functools
import inspect
import math
import re
from pathlib import Path

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
import trl
from support import huggingface as hf
from support.marks import long_except
from support.scripts import EXAMPLES
from torch import nn
from transformers import Trainer, TrainingArguments

import ballast.huggingface
from ballast.huggingface import _arguments

REPLICAS = 3
# Rounding in float32 gives about 2e-7. A mean over samples in place of tokens gives over 1e-3.
WEIGHTS = {"rtol": 0, "atol": 2e-6}
LOGS = {"rel": 1e-4, "abs": 1e-6}


@pytest.fixture(autouse=True)
def _local(tmp_path, monkeypatch):
    hf.stay_local(monkeypatch, tmp_path)


def arguments(config=TrainingArguments, **given):
    usual = {
        "output_dir": "out",
        "per_device_train_batch_size": 2,
        "num_train_epochs": 2,
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-5,
        "warmup_steps": 2,
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
        "logging_steps": 1,
        "save_strategy": "no",
        "train_sampling_strategy": "sequential",
        "per_device_eval_batch_size": 4,
        "use_cpu": True,
        "bf16": False,
        "disable_tqdm": True,
    }
    return config(**usual | given)


def causal(kind=Trainer, model=None, samples=20, parts=None, **given):
    """20 samples end an epoch with a step of 2, which leaves a replica with none."""
    usual = {
        "data_collator": transformers.DataCollatorForLanguageModeling(hf.tokenizer(), mlm=False),
        "train_dataset": hf.tokenized(samples),
        "eval_dataset": hf.tokenized(10, seed=1),
        "processing_class": hf.tokenizer(),
    }
    return kind(model or hf.llama(), arguments(**given), **usual | (parts or {}))


def both(make, replicas=REPLICAS, **given):
    """Trains with Ballast, and with the library on the whole batch."""
    ours = make(output_dir="ours", **given)
    output = ballast.huggingface.train(ours, replicas=replicas)
    theirs = make(output_dir="theirs", **given | {"per_device_train_batch_size": 2 * replicas})
    expected = theirs.train()
    assert output.global_step == expected.global_step > 0
    return ours, theirs


def assert_equal(ours, theirs, apart=()):
    # A micro-batch is padded less than the whole batch, so it counts fewer operations.
    apart = {"total_flos", *apart}
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict(), **WEIGHTS)
    logs = [hf.without_timings(each.state.log_history) for each in (ours, theirs)]
    for one, other in zip(*logs, strict=True):
        assert one.keys() == other.keys()
        assert one.get("learning_rate") == other.get("learning_rate")
        assert {k: v for k, v in one.items() if k not in apart} == pytest.approx(
            {k: v for k, v in other.items() if k not in apart}, **LOGS
        )


def checkpointing(reentrant):
    options = {"use_reentrant": reentrant}
    return {"activation_checkpointing": True, "activation_checkpointing_kwargs": options}


SETTINGS = {
    "usual": {"include_num_input_tokens_seen": "non_padding", "eval_strategy": "epoch"},
    "accumulation": {"gradient_accumulation_steps": 3, "samples": 43, "logging_steps": 2},
    "steps": {"max_steps": 7, "eval_strategy": "steps", "eval_steps": 3, "eval_on_start": True},
    "part_of_an_epoch": {"num_train_epochs": 1.4, "logging_strategy": "epoch"},
    "drop_last": {"dataloader_drop_last": True, "gradient_accumulation_steps": 2}
    | {"eval_strategy": "epoch"},
    "label_smoothing": {"label_smoothing_factor": 0.1},
    "sgd_unclipped": {"optim": "sgd", "max_grad_norm": 0, "lr_scheduler_type": "cosine"},
    "plateau": {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_strategy": "steps"}
    | {"lr_scheduler_kwargs": {"patience": 0, "threshold": 0.5}},
    "checkpointing": checkpointing(reentrant=False),
    "reentrant_checkpointing": checkpointing(reentrant=True),
    "loader_processes": {"dataloader_num_workers": 1, "torch_empty_cache_steps": 2},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_it_equals_the_trainer_on_the_whole_batch(name):
    assert_equal(*both(causal, **SETTINGS[name]))


def lora(model=None):
    return peft.get_peft_model(model or hf.llama(), peft.LoraConfig(task_type="CAUSAL_LM"))


@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_with_checkpointing_equals_the_trainer(reentrant):
    assert_equal(*both(lambda **given: causal(model=lora(), **given), **checkpointing(reentrant)))


@pytest.mark.parametrize("takes_count", [True, False])
def test_a_micro_batch_with_no_labels_counts_for_nothing(takes_count):
    def mask(row, i):
        return {
            "labels": [-100] * len(row["input_ids"]) if i % 6 < 2 and i < 18 else row["input_ids"]
        }

    def make(**given):
        model = hf.llama()
        model.accepts_loss_kwargs = takes_count
        parts = {
            "train_dataset": hf.tokenized(20).map(mask, with_indices=True),
            "data_collator": transformers.DataCollatorForSeq2Seq(hf.tokenizer()),
        }
        return causal(model=model, parts=parts, **given)

    assert_equal(*both(make))


def test_a_classifier_has_the_trainers_metrics_and_predictions():
    def labelled(count, seed):
        return hf.tokenized(count, seed).map(lambda row: {"label": row["input_ids"][-1] % 2})

    def score(prediction):
        return {
            "accuracy": (prediction.predictions == prediction.label_ids).mean(),
            "tokens": (prediction.inputs > 1).sum(),
            "rows": len(prediction.losses),
        }

    def make(**given):
        parts = {
            "data_collator": None,
            "train_dataset": labelled(20, 0),
            "eval_dataset": {"one": labelled(10, 1), "two": labelled(5, 2)},
            "compute_metrics": score,
            "preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1),
        }
        model = hf.llama(transformers.LlamaForSequenceClassification)
        return causal(model=model, parts=parts, **given)

    ours, theirs = both(make, eval_strategy="epoch", include_for_metrics=["inputs", "loss"])
    assert_equal(ours, theirs)
    assert ours.state.log_history[-2]["eval_two_rows"] == 5
    predictions = [each.predict(labelled(7, 3)).predictions.tolist() for each in (ours, theirs)]
    assert predictions[0] == predictions[1]


def test_metrics_by_the_batch_are_told_of_the_last_one():
    def make(**given):
        rows = []

        def score(prediction, compute_result):
            rows.append(len(prediction.label_ids))
            return {"rows": sum(rows), "batches": len(rows)} if compute_result else {}

        return causal(parts={"compute_metrics": score}, **given)

    ours, theirs = both(make, eval_strategy="epoch", batch_eval_metrics=True)
    assert_equal(ours, theirs)
    assert ours.state.log_history[-2]["eval_rows"] == 20


def test_a_seq2seq_trainer_generates_in_its_evaluation():
    def make(**given):
        torch.manual_seed(0)
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
        tokens = {"pad_token_id": 1, "eos_token_id": 0, "decoder_start_token_id": 1}
        config = transformers.T5Config(vocab_size=len(hf.WORDS), dropout_rate=0, **sizes, **tokens)
        data = hf.tokenized(20).map(lambda row: {"labels": row["input_ids"][::2]})
        return transformers.Seq2SeqTrainer(
            transformers.T5ForConditionalGeneration(config),
            arguments(transformers.Seq2SeqTrainingArguments, **given),
            transformers.DataCollatorForSeq2Seq(hf.tokenizer()),
            data,
            data.take(6),
            hf.tokenizer(),
            compute_metrics=lambda each: {"sum": each.predictions.sum()},
        )

    generating = {"predict_with_generate": True, "generation_max_length": 12}
    assert_equal(*both(make, eval_strategy="epoch", **generating))


class Distilling(Trainer):
    """Has a teacher, its own optimizer and scheduler, and a loss that takes notes."""

    def __init__(self, *given, **options):
        super().__init__(*given, **options)
        self.teacher, self.lengths = hf.llama(seed=1).eval(), []

    def create_optimizer(self, model=None):
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1, momentum=0.9)

    def create_scheduler(self, num_training_steps, optimizer=None):
        self.lr_scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, num_training_steps // 2)

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        self.lengths += inputs["attention_mask"].sum(1).tolist()
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        with torch.no_grad():
            target = self.teacher(**inputs).logits
        errors = (outputs.logits - target)[:, :-1][inputs["labels"][:, 1:] != -100]
        distance = errors.square().sum() / num_items_in_batch
        self.log({"distance": distance.item()})
        loss = loss + distance + 1e-2 * model.lm_head.weight.square().sum()
        return (loss, outputs) if return_outputs else loss


def test_a_subclass_is_honoured_with_what_its_loss_notes_and_logs():
    ours, theirs = both(functools.partial(causal, Distilling), eval_strategy="epoch")
    assert_equal(ours, theirs)
    assert ours.lengths == theirs.lengths
    assert len(ours.lengths) == 2 * (20 + 10)


def test_replicas_that_take_turns_in_a_pass_keep_their_own_notes():
    class Normed(nn.Sequential):
        def forward(self, x, labels):
            return {"loss": F.mse_loss(super().forward(x), labels)}

    class Noting(Trainer):
        def compute_loss(self, model, inputs, **options):
            self.rows = len(inputs["x"])
            self.seen += inputs["x"][:, 0].tolist()
            loss = super().compute_loss(model, inputs, **options)
            self.seen += [None] * self.rows
            self.notes["losses"].append(loss)
            self.notes["losses"].append(self.rows)
            self.not_plain = object()
            return loss

    def make(**given):
        torch.manual_seed(0)
        data = [{"x": torch.randn(3), "labels": torch.randn(3)} for _ in range(16)]
        model = Normed(nn.Linear(3, 3, bias=False), nn.BatchNorm1d(3))
        trainer = Noting(model, arguments(**given), train_dataset=data)
        trainer.seen, trainer.notes, trainer.not_plain = [], {"losses": []}, None
        return trainer

    ours, theirs = both(make)
    assert_equal(ours, theirs)
    assert list(filter(None, ours.seen)) == list(filter(None, theirs.seen))
    assert ours.seen.count(None) == sum(ours.notes["losses"][1::2]) == 32
    assert sum(ours.notes["losses"][:6:2]) / 3 == pytest.approx(ours.state.log_history[0]["loss"])
    assert [each is None for each in ours.seen[:8]] == [False, False, True, True] * 2


def test_a_loss_function_and_a_model_init_are_honoured():
    def loss(outputs, labels, num_items_in_batch):
        logits, targets = outputs.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        return 2 * F.cross_entropy(logits, targets, reduction="sum") / num_items_in_batch

    def make(**given):
        return Trainer(
            args=arguments(**given),
            data_collator=causal().data_collator,
            train_dataset=hf.tokenized(20),
            model_init=lambda: hf.llama(),
            compute_loss_func=loss,
        )

    assert_equal(*both(make))


class Events(transformers.TrainerCallback):
    def __init__(self):
        self.seen = []
        for name in vars(transformers.TrainerCallback):
            if name.startswith("on_"):
                setattr(self, name, functools.partial(self._note, name))

    def _note(self, name, args, state, control, **_):
        self.seen.append((name, state.global_step, state.epoch, state.max_steps))


def test_callbacks_get_the_same_events_and_the_best_model_is_loaded_after_an_early_stop():
    events = []

    def make(**given):
        events.append(Events())
        callbacks = [events[-1], transformers.EarlyStoppingCallback(3)]
        return causal(parts={"callbacks": callbacks}, **given)

    ours, theirs = both(
        make,
        num_train_epochs=30,
        gradient_accumulation_steps=2,
        eval_strategy="steps",
        save_strategy="steps",
        save_steps=1,
        save_total_limit=2,
        load_best_model_at_end=True,
    )
    assert ours.state.best_global_step < ours.state.global_step < ours.state.max_steps
    assert_equal(ours, theirs)
    assert events[0].seen == events[1].seen
    files = [sorted(f.relative_to(d) for f in Path(d).rglob("*")) for d in ("ours", "theirs")]
    assert files[0] == files[1]
    assert ours.evaluate()["eval_loss"] == ours.state.best_metric
    ours.save_model("saved")
    loaded = transformers.AutoModelForCausalLM.from_pretrained("saved")
    torch.testing.assert_close(loaded.state_dict(), ours.model.state_dict(), rtol=0, atol=0)


def sft(data=None, parts=None, **given):
    return trl.SFTTrainer(
        hf.llama(),
        arguments(trl.SFTConfig, eval_strategy="epoch", **given),
        train_dataset=data or hf.completions(20),
        eval_dataset=hf.completions(6, seed=5),
        processing_class=hf.tokenizer(),
        **parts or {},
    )


SFT = {
    "usual": {"logging_steps": 2},
    "lora": {"parts": {"peft_config": peft.LoraConfig(task_type="CAUSAL_LM")}},
    "packing": {"packing": True, "max_length": 40},
    "padding_free": {"padding_free": True, "max_length": None},
    "dft": {"loss_type": "dft"},
}


@pytest.mark.parametrize("name", long_except(SFT, "usual", "packing"))
def test_sft_equals_trl_on_the_whole_batch(name):
    # In a packed batch TRL counts the padding too, and a micro-batch has less.
    apart = ["num_tokens", "eval_num_tokens"] if name == "packing" else []
    assert_equal(*both(sft, **SFT[name]), apart)


def test_sft_with_accumulation_equals_trl_on_the_whole_batch():
    # TRL averages these over its passes, whatever their tokens.
    apart = ["entropy", "mean_token_accuracy"]
    assert_equal(*both(sft, gradient_accumulation_steps=2), apart)


def test_sft_on_a_stream_equals_trl():
    def make(**given):
        return sft(hf.completions(18).to_iterable_dataset(), **given)

    assert_equal(*both(make, max_steps=5))


def dpo(model=hf.llama, reference=None, lora=None, **given):
    return trl.DPOTrainer(
        model(),
        reference and reference(),
        arguments(trl.DPOConfig, eval_strategy="epoch", **given),
        train_dataset=hf.preferences(20),
        eval_dataset=hf.preferences(6, seed=5),
        processing_class=hf.tokenizer(),
        peft_config=lora,
    )


OTHER = functools.partial(hf.llama, seed=1)
DPO = {
    "reference": {"reference": OTHER},
    "synchronised": {"reference": OTHER, "sync_ref_model": True, "ref_model_sync_steps": 2},
    "precomputed": {"reference": OTHER, "precompute_ref_log_probs": True},
    "disabled_adapter": {"lora": peft.LoraConfig(task_type="CAUSAL_LM")},
    "reference_adapter": {"model": lora},
}


@pytest.mark.parametrize("name", long_except(DPO, "reference", "disabled_adapter"))
def test_dpo_equals_trl_on_the_whole_batch(name):
    # These are means over tokens, and the micro-batches are weighted by their pairs.
    apart = ["entropy", "mean_token_accuracy", "logits/chosen", "logits/rejected"]
    assert_equal(*both(dpo, **DPO[name]), apart)


def test_neftune_adds_its_noise_in_training_only():
    plain, noisy = causal(), causal(neftune_noise_alpha=5)
    losses = [ballast.huggingface.train(each, replicas=2).training_loss for each in (plain, noisy)]
    assert abs(losses[0] - losses[1]) > 1e-3
    assert not noisy.model.get_input_embeddings()._forward_hooks


@pytest.mark.parametrize(("flag", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_mixed_precision_is_the_engines(flag, dtype):
    trainer = causal(eval_strategy="epoch", **{flag: True})
    # This has Accelerate wrap the model.
    before = trainer.evaluate()["eval_loss"]
    inner, outer = set(), set()
    trainer.model.lm_head.register_forward_hook(lambda _, __, out: inner.add(out.dtype))
    trainer.compute_metrics = lambda each: outer.add(each.predictions.dtype.name) or {}
    ballast.huggingface.train(trainer, replicas=2)
    assert (inner, outer) == ({dtype}, {"float32"})
    assert type(trainer.optimizer) is torch.optim.AdamW
    assert trainer.evaluate()["eval_loss"] != before


def test_a_keyword_wins_over_the_trainers_precision_even_in_a_reference_model():
    trainer, seen = dpo(reference=OTHER, bf16=True), set()
    for model in (trainer.model, trainer.ref_model):
        model.model.layers[0].mlp.register_forward_hook(lambda _, __, out: seen.add(out.dtype))
    ballast.huggingface.train(trainer, precision="float32", steps=1)
    assert seen == {torch.float32}
    assert trainer.state.global_step == trainer.state.max_steps == 1


def test_a_step_that_is_not_finite_is_skipped_and_filtered_from_the_log():
    class Failing(Trainer):
        def compute_loss(self, *given, **options):
            factor = math.inf if self.state.global_step == 2 else 1
            return super().compute_loss(*given, **options) * factor

    trainer = causal(Failing, logging_steps=4)
    ballast.huggingface.train(trainer, replicas=REPLICAS)
    assert all(each.isfinite().all() for each in trainer.model.parameters())
    assert 0 < trainer.state.log_history[0]["loss"] < 5
    assert trainer.lr_scheduler.last_epoch == trainer.state.global_step - 1


def test_a_step_with_no_labels_at_all_leaves_the_weights_finite():
    data = hf.tokenized(4).map(lambda row: {"labels": [-100] * len(row["input_ids"])})
    collator = transformers.DataCollatorForSeq2Seq(hf.tokenizer())
    trainer = causal(parts={"train_dataset": data, "data_collator": collator})
    assert ballast.huggingface.train(trainer, replicas=2).training_loss == 0
    assert all(each.isfinite().all() for each in trainer.model.parameters())


def test_several_visible_gpus_do_not_multiply_the_batch(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "device_count", lambda: 4)
        trainer = causal(use_cpu=False, dataloader_pin_memory=False, num_train_epochs=1)
    assert trainer.args.n_gpu == 4
    assert ballast.huggingface.train(trainer).global_step == 10


def refusal(trainer, **given):
    with pytest.raises(ballast.PermanentError) as raised:
        ballast.huggingface.train(trainer, **given)
    return str(raised.value)


KINDS = [TrainingArguments, transformers.Seq2SeqTrainingArguments, trl.SFTConfig, trl.DPOConfig]
TABLES = {
    "honoured": [*_arguments.HONOURED],
    "refused": [*_arguments.REFUSED, *_arguments.PARTLY_REFUSED],
    "without effect": [*_arguments.WITHOUT_EFFECT],
}


def test_each_of_the_libraries_arguments_is_in_one_table():
    fields = {field.name for kind in KINDS for field in dataclasses.fields(kind)}
    assert sorted(name for names in TABLES.values() for name in names) == sorted(fields)
    in_call = {*inspect.signature(Trainer.train).parameters} - {"self"}
    assert in_call == {*_arguments.HONOURED_IN_CALL, *_arguments.REFUSED_IN_CALL}
    assert in_call < {*inspect.signature(ballast.huggingface.train).parameters}


def test_the_manual_names_each_argument_that_is_not_honoured():
    named = set(re.findall(r"`(\w+)", (EXAMPLES.parent / "docs/huggingface.md").read_text()))
    assert {*TABLES["refused"], *TABLES["without effect"], *_arguments.REFUSED_IN_CALL} <= named


def test_a_refused_argument_is_named_unless_it_has_its_default():
    values = {
        "optim": "galore_adamw_layerwise",
        "train_sampling_strategy": "group_by_length",
        "data_seed": 7,
        "accelerator_config": transformers.trainer_pt_utils.AcceleratorConfig(split_batches=True),
        "average_tokens_across_devices": False,
        "ddp_broadcast_buffers": False,
    }
    trainer = sft()
    for name in TABLES["refused"]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(trainer.args, name, values.get(name, True))
            assert re.fullmatch(rf"{name}=.* is refused: .*", refusal(trainer))
    for name in _arguments.REFUSED_IN_CALL:
        assert refusal(trainer, **{name: True}).startswith(f"{name} is refused")


def test_a_newer_argument_is_refused_if_it_is_set_and_a_subclasss_own_is_not():
    newer = dataclasses.make_dataclass("Newer", [("novel", int, 0)], bases=(TrainingArguments,))
    newer.__module__ = "transformers.training_args"
    own = dataclasses.make_dataclass("Own", [("mine", int, 0)], bases=(newer,))
    trainer = causal(config=own, novel=1)
    assert refusal(trainer).startswith("novel=1 is refused: it is newer")
    trainer = causal(config=own, mine=1, max_steps=1)
    assert ballast.huggingface.train(trainer).global_step == 1


def subclass(**methods):
    return causal(type("Mine", (Trainer,), methods))


def test_what_the_loop_cannot_honour_is_refused_by_name(monkeypatch):
    message = refusal(subclass(training_step=lambda *_: None))
    assert "Mine overrides training_step" in message
    assert "ballast.init" in message
    weighted = torch.utils.data.WeightedRandomSampler([1.0] * 20, 20)
    assert "WeightedRandomSampler" in refusal(subclass(_get_train_sampler=lambda *_: weighted))
    assert "DataParallel" in refusal(subclass(_wrap_model=lambda _, model: nn.DataParallel(model)))
    assert re.search("GRPOTrainer.*generation", refusal(object.__new__(trl.GRPOTrainer)))
    assert "not LlamaForCausalLM" in refusal(hf.llama())
    assert "leaves none" in refusal(causal(dataloader_drop_last=True), replicas=11)

    class Skipping(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop = True

    assert "should_epoch_stop" in refusal(causal(parts={"callbacks": [Skipping]}))
    monkeypatch.delattr(Trainer, "_get_grad_norm")
    assert "Trainer has no _get_grad_norm" in refusal(causal())


def test_a_stream_needs_a_number_of_steps_and_may_be_evaluated():
    def make(**given):
        parts = {
            "train_dataset": hf.tokenized(18).to_iterable_dataset(),
            "eval_dataset": hf.tokenized(10, seed=1).to_iterable_dataset(),
        }
        return causal(parts=parts, **given)

    assert "set max_steps" in refusal(make(max_steps=5), epochs=1)
    assert_equal(*both(make, max_steps=5, eval_strategy="steps", eval_steps=2))
