"""huggingface_probe.py KIND FOLDER: a trainer with all the state that one can have.

The first main worker that finds FOLDER/NAME.armed dies at that place. Each worker that reaches the
end writes what it knows to FOLDER/PID.json.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import peft
import torch
import transformers
import trl

import ballast.huggingface

sys.path.append(str(Path(__file__).parents[1]))
from support import huggingface as hf

kind, folder = sys.argv[1], Path(sys.argv[2])


def die_if_armed(name, spoiling=()):
    if (folder / f"{name}.armed").exists() and trainer.is_world_process_zero():
        for file in spoiling:
            file.write_bytes(b"half written")
        (folder / f"{name}.armed").rename(folder / f"{name}.fired")
        os.kill(os.getpid(), signal.SIGKILL)


class Probing:
    def compute_loss(self, model, inputs, **options):
        if model.training and self.state.global_step == 2:
            die_if_armed("pass")
        if not model.training and self.state.global_step == 4:
            die_if_armed("evaluation")
        self.tokens.append(int(inputs["attention_mask"].sum()))
        return super().compute_loss(model, inputs, **options)

    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        die_if_armed("save", spoiling=Path(output_dir).glob("*.safetensors"))


class Stateful(transformers.TrainerCallback):
    def __init__(self):
        self.steps, self.noted_by_main = 0, []

    def on_train_begin(self, args, state, control, model, **_):
        self.weight = next(each for each in model.parameters() if each.requires_grad)
        self.average = self.weight.detach().clone()

    def on_step_end(self, args, state, control, **_):
        self.steps += 1
        self.time = time.time()
        self.average.lerp_(self.weight.detach(), 0.5)
        self.weight.data.lerp_(self.average, 0.1 / self.steps)
        if state.is_world_process_zero:
            self.noted_by_main.append(os.getpid())
        # A decision that only the main worker makes.
        control.should_evaluate |= state.is_world_process_zero and state.global_step == 5


def score(prediction):
    """Best at the first evaluation, so that the stop comes early."""
    return {"badness": trainer.state.global_step, "sum": float(prediction.predictions.sum())}


settings = {
    "output_dir": str(folder / "out"),
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 2,
    "num_train_epochs": 5,
    "learning_rate": 1e-2,
    "neftune_noise_alpha": 5,
    "include_num_input_tokens_seen": True,
    "logging_steps": 3,
    "report_to": "tensorboard",
    "disable_tqdm": False,
    "eval_strategy": "steps",
    "eval_steps": 2,
    "per_device_eval_batch_size": 2,
    "save_steps": 2,
    "save_total_limit": 2,
    "load_best_model_at_end": True,
    "metric_for_best_model": "badness",
    "greater_is_better": False,
    "bf16": True,
    "use_cpu": True,
}
parts = {
    "model": hf.llama(attention_dropout=0.1),
    "processing_class": hf.tokenizer(),
    "compute_metrics": score,
    "callbacks": [Stateful(), transformers.EarlyStoppingCallback(4)],
}
if kind == "sft":
    base, args, data = trl.SFTTrainer, trl.SFTConfig(**settings), hf.completions
else:
    base, args, data = trl.DPOTrainer, trl.DPOConfig(**settings), hf.preferences
    parts["peft_config"] = peft.LoraConfig(task_type="CAUSAL_LM")
trainer = type("Probe", (Probing, base), {})(
    args=args, train_dataset=data(20), eval_dataset=data(7, seed=5), **parts
)
trainer.tokens = []
output = ballast.huggingface.train(trainer)
trainer.save_model()
if kind == "sft":
    saved = transformers.AutoModelForCausalLM.from_pretrained(folder / "out").state_dict()
    torch.testing.assert_close(saved, trainer.model.state_dict(), rtol=0, atol=0)
known = {
    "steps": output.global_step,
    "tokens": list(trainer.tokens),
    "logs": hf.without_timings(trainer.state.log_history),
    "best": Path(trainer.state.best_model_checkpoint).name,
    "afterwards": hf.without_timings([trainer.evaluate()]),
}
(folder / f"{os.getpid()}.json").write_text(json.dumps(known))
