"""The examples that use ballast.fit, at a small size."""

import numpy as np
import pytest
import tokenizers
import transformers
from PIL import Image

from support.cluster import digest
from support.scripts import EXAMPLES, kill_and_resize, python_job


def resnet(folder):
    random = np.random.default_rng(0)
    for part, count in [("train", 8), ("val", 2)]:
        for label in "ab":
            (folder / part / label).mkdir(parents=True)
            for i in range(count):
                pixels = random.integers(0, 255, (40, 48, 3), np.uint8)
                Image.fromarray(pixels).save(folder / part / label / f"{i}.png")
    return [folder, "--model=resnet18", "--size=32"], "eval_accuracy"


def causal_lm(folder):
    words = ["<eos>", *"abcdefgh"]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>").save_pretrained(
        folder
    )
    config = transformers.GPT2Config(
        vocab_size=9, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    random = np.random.default_rng(0)
    lines = [" ".join(random.choice(words[1:], random.integers(1, 30))) for _ in range(60)]
    (folder / "text").write_text("\n".join(lines))
    return [folder / "text", f"--model={folder}"], "eval_loss"


INPUTS = {
    "resnet": resnet,
    "causal_lm": causal_lm,
    "diffusion": lambda _: ([], "eval_ema_loss"),
    "segmentation": lambda _: ([], "eval_iou"),
}


def check(cluster, name, folder):
    """It ends on one digest, however it is disturbed."""
    words, metric = INPUTS[name](folder)
    size = {"steps": 45} if name == "segmentation" else {"steps": 8, "global_batch": 8}
    spec = python_job(EXAMPLES / f"{name}.py", *words, replicas=3, **size)
    steady = cluster.train(spec)
    disturbed = kill_and_resize(cluster, spec, folder / "gates")
    assert digest(disturbed) == digest(steady)
    assert disturbed["metrics"][metric] == steady["metrics"][metric]
    if name == "segmentation":
        assert steady["metrics"]["lr"] == pytest.approx(0.03)
        assert steady["metrics"]["eval_iou"] > 0.6
