"""Builds results of realistic size for the tests of figures: long prompts, chats, and comparisons of many panels."""

from dataclasses import replace

import numpy as np
import tiny

import circuits
from circuits import PromptPair, Task, studies
from circuits.model_dimensions import ModelDimensions

SENTENCE = "When Mary and John went to the international supermarket , gave a drink of $5 <b> _x_ Wednesday"
WORDS = SENTENCE.split()
CHAT_TEMPLATE = (
    "<s> {% for _ in range(20) %}system {% endfor %}"
    "{% for message in messages %}user {{ message.content }} {% endfor %}"
    "{% if add_generation_prompt %}assistant{% endif %}"
)
SIZES_BY_TASK = {"greater_than": (5, 4.7, 2), "ioi": (26, 34, 7), "docstring": (62, 83, 23), "ioi_long": (23, 29, 6)}
MODEL_LABELS = ("gpt2", "gpt2-sparse", "gpt2-sparse-tasks")


def build_word_model():
    """Return a tiny Llama model whose tokens have the lengths of real words, with a chat template."""
    hugging_face_model = tiny.build_hugging_face_model("llama")
    hugging_face_model.config.max_position_embeddings = 128
    model = circuits.load_model(hugging_face_model, device="cpu")
    words = ["<unk>", "<s>", "system", "user", "assistant", *WORDS]
    tiny.attach_word_tokenizer(model, words + [f"w{index}" for index in range(len(words), model.cfg.d_vocab)])
    model.tokenizer.chat_template = CHAT_TEMPLATE
    return model


def build_word_task(token_count, **settings):
    """Return four pairs of `token_count` tokens, including BOS, that differ in the second word."""
    words = [WORDS[index % len(WORDS)] for index in range(token_count - 1)]
    pairs = [
        PromptPair(*(" ".join([words[0], f"w{index + offset}", *words[2:]]) for offset in (0, 4)), "Mary", "John")
        for index in range(24, 28)
    ]
    return Task(pairs, **settings)


def build_token_results(token_count):
    """Return one result for each kind of figure that has an axis of tokens, on prompts of `token_count` tokens."""
    model = build_word_model()
    task = build_word_task(token_count)
    links = circuits.attribute(model, task[:1], "link", steps=1)
    heads = circuits.attribute(model, task, "head", by_position="tokens", steps=1)
    context = " ".join(task[0].clean.split()[:-3])
    return {
        "patterns": circuits.attention_patterns(model, task, ["a0.h1", "a1.h2"]),
        "chat_patterns": circuits.attention_patterns(model, task.replace(chat=True), "a1.h0"),
        "layer_sweep": circuits.patch(model, task, "resid", by_position="tokens"),
        "head_sweep": heads,
        "links": links,
        "link_circuit": circuits.Circuit(links.top(25).index),
        "token_circuit": circuits.Circuit(heads.top(25).index),
        "attribution_graph": circuits.explain_prediction(model, task[0].clean, max_nodes=48),
        "generated": circuits.generate_text(model, [task[0].clean], {"m0": "zero"}, max_new_tokens=token_count),
        "scan": circuits.scan_text(model, [pair.clean for pair in task], "a1.h2", k=4),
        "attention_profile": studies.attention_profile(model, (context, "the drink ,"), filler="w30", count=2),
    }


def build_large_circuits():
    """Return circuits of GPT-2's dimensions that are wider than a paper's column on the screen."""
    edges = ModelDimensions(12, 12, 768, 64, 3072, False).edges
    edge_indices = np.random.default_rng(0).choice(len(edges), 60, replace=False)
    heads = [f"a{layer}.h{index}" for layer in (9, 10) for index in range(12)]
    return {
        "edges": circuits.Circuit([edges[index] for index in edge_indices]),
        "heads": circuits.Circuit(heads).labelled(dict.fromkeys(heads[::3], "backup name mover with a long label")),
    }


def build_large_comparison(comparison):
    """Return `comparison` with synthetic curves of three models on four tasks, whose sizes are near `SIZES_BY_TASK`."""
    template = comparison.panels[0]
    splits = template.splits[template.baseline]
    sizes = np.unique(np.r_[0, np.geomspace(1, 144, 22).round()]).astype(int)
    rng = np.random.default_rng(0)

    def replace_scores(curve, size):
        errors = 1 / (1 + 4 * (sizes[:, None] / size / rng.lognormal(0, 0.2, len(curve.full))) ** 2.5)
        errors[-1] = 0
        return replace(curve, sizes=sizes, scores=curve.full - errors * (curve.full - curve.empty))

    panels = []
    for task, model_sizes in SIZES_BY_TASK.items():
        splits_by_model = {
            model: replace(splits, curves=tuple(replace_scores(curve, size) for curve in splits.curves))
            for model, size in zip(MODEL_LABELS, model_sizes, strict=True)
        }
        fields = {
            "summaries": dict.fromkeys(MODEL_LABELS, template.summaries[template.baseline]),
            "curves": {model: model_splits.curves[0] for model, model_splits in splits_by_model.items()},
            "notes": (f"{MODEL_LABELS[2]} rehearsed {task} in training, so only the 63 unseen pairs are used.",),
        }
        panels.append(replace(template, task=task, splits=splits_by_model, patterns=None, effects={}, **fields))
    return replace(comparison, panels=tuple(panels), rehearsed=MODEL_LABELS[2:])
