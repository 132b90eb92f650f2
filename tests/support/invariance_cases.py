"""The table of public calls and their main options, on which test_invariance.py checks every invariance.

To add a public call, add a `Case`, or a row in `NOT_BATCHED` if the call runs no batch through a model.
As a script under torchrun, `invariance_cases.py DIRECTORY` saves every case's result in each process.
"""

import json
import os
import random
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, reduce
from pathlib import Path

import numpy as np
import planted
import tiny
import torch
from result_equality import flatten_result

import circuits
from circuits import Circuit, PromptPair, Task

BACKENDS = ("fast", "hooks")
VECTOR = torch.randn(24, generator=torch.Generator().manual_seed(0))
WINDOWS = torch.randint(3, tiny.VOCAB_SIZE, (12, 8), generator=torch.Generator().manual_seed(0))
PAIR_COUNT = 10


class Autoencoder:
    """A dictionary whose features each fire on few tokens."""

    def __init__(self, threshold=0.0, feature_count=6):
        self.threshold = threshold
        self.weight = torch.randn(24, feature_count, generator=torch.Generator().manual_seed(1)) / 24**0.5

    def encode(self, activations):
        return (activations @ self.weight.to(activations) - self.threshold).relu()

    def decode(self, features):
        return features @ self.weight.T.to(features)


class TokenDetector:
    """A dictionary for r0 of the `llama` model, whose feature i fires on `token_ids[i]` alone."""

    def __init__(self, token_ids):
        self.embeddings = tiny.build_hugging_face_model("llama").get_input_embeddings().weight[token_ids].detach()

    def encode(self, activations):
        return (torch.cdist(activations, self.embeddings.to(activations)) < 0.1).to(activations)

    def decode(self, features):
        return features @ self.embeddings.to(features)


RARE_TOKEN = tiny.VOCAB_SIZE - 1  # in the `mixed` task, only as the first token of a wrong answer of two tokens
DICTIONARIES = {"r1": Autoencoder()}


@cache
def get_model(name):
    match name:
        case "llama":
            return tiny.build_model("llama").to(torch.float64)
        case "words":
            return tiny.attach_word_tokenizer(tiny.build_model("llama"))
        case "hooked":
            model = tiny.build_model()
            model.add_hook("blocks.1.hook_resid_pre", lambda x, hook: x + 0.1 * x.norm(dim=-1, keepdim=True) * VECTOR)
            return model
        case "planted" | "doubled":
            return planted.build_model(doubled=name == "doubled").to(torch.float64)
    return tiny.build_model(name)


@cache
def get_task(name, model_name):
    """Return a task with two templates of different lengths, a repeated clean prompt and varying answer counts."""
    if name == "planted":
        return planted.build_task(24).replace(
            pairs=[pair.replace(template=len(pair.clean), positions={"first": 0}) for pair in planted.build_task(24)]
        )
    rng = random.Random(0)
    pairs = []
    for index in range(PAIR_COUNT):
        length = (5, 7)[index % 2]
        clean = rng.sample(range(3, RARE_TOKEN), length)
        answer, wrong, other = rng.sample(range(3, RARE_TOKEN), 3)
        corrupt = [*clean[:1], *rng.sample(range(3, RARE_TOKEN), 2 + (name == "unaligned") * (index % 2)), *clean[3:]]
        wrong_answers = [wrong, other] if index % 3 == 1 else wrong
        if name == "mixed" and index in (0, 6):
            answer, wrong_answers = [[answer, other]], [[RARE_TOKEN, wrong]]
        positions = {"word": 1, "span": (3, 5)}
        labels = {"number": index}
        pairs.append(
            PromptPair(clean, corrupt, answer, wrong_answers, positions=positions, template=length, labels=labels)
        )
    task = Task(pairs, align_end=name == "unaligned")
    with circuits.settings(hooks=False, distributed=False):
        summary = circuits.summarize(get_model(model_name), task)
    # Swapping the prompts of pairs with a negative gap makes the mean gap large.
    pairs = [
        pair if gap > 0 else pair.replace(clean=pair.corrupt, corrupt=pair.clean)
        for pair, gap in zip(task, summary.clean - summary.corrupt, strict=True)
    ]
    return task.replace(pairs=[*pairs, pairs[2].replace(corrupt=pairs[4].corrupt, labels={"number": PAIR_COUNT})])


def find_pair(task, number):
    """Return the index of the pair whose `number` label matches, for any order of `task`."""
    return [pair.labels["number"] for pair in task].index(str(number))


@dataclass(frozen=True)
class Case:
    """`run(function, model, task)` calls the public function `call`. `exempt` says why an invariance is not tested."""

    call: str
    variant: str
    run: Callable
    model: str = "llama"
    task: str | None = "mixed"
    backends: tuple[str, ...] = BACKENDS
    exempt: dict[str, str] = field(default_factory=dict)
    returns_result: bool = True  # whether the case gives a `Result`, which can be saved
    may_reject_selection: bool = False  # whether `select` may raise, because it cannot equal the call
    ignored: tuple[str, ...] = ()  # patterns of fields that only rounding decides

    def __str__(self):
        return f"{self.call}-{self.variant}"

    def get_task(self):
        return self.task and get_task(self.task, self.model)

    def compute(self, backend, task=None, **settings):
        function = reduce(getattr, self.call.split("."), circuits)
        task = task or self.get_task()
        with circuits.settings(hooks=backend == "hooks", progress=False, **settings):
            return self.run(function, get_model(self.model), task)


def pass_arguments(*args, metric=None, **kwargs):
    def run_call(function, model, task):
        return function(model, task if metric is None else task.replace(metric=metric), *args, **kwargs)

    return run_call


@cache
def get_corpus_means():
    """Return the `llama` model's means over `WINDOWS`, computed once so that every run gets identical values."""
    with circuits.settings(hooks=False, distributed=False, batch_size=64, memory=2**28):
        return circuits.compute_means(get_model("llama"), WINDOWS)


def pass_texts(*args, metric="text_logprob", ablation=None, **kwargs):
    """Run the call on the clean prompts alone. The ablation `"corpus"` stands for the means over `WINDOWS`."""

    def run_call(function, model, task):
        pairs = [pair.replace(corrupt=None, answer=None, wrong=None) for pair in task]
        value = get_corpus_means() if ablation == "corpus" else ablation
        return function(model, task.replace(pairs=pairs, metric=metric), *args, ablation=value, **kwargs)

    return run_call


def score_first_answer(logits, pairs):
    return logits.log_softmax(-1)[torch.arange(len(pairs)), 0, [pair.answers[0][0] for pair in pairs]]


def pass_edits(edits, **kwargs):
    return lambda function, model, task: function(model, task, edits, shown=find_pair(task, 2), **kwargs)


def steer_by_pair(intervene, model, task):
    scales = torch.tensor([float(pair.labels["number"]) for pair in task]) / 10
    return pass_edits({"r1": lambda x, _, pair: x + scales[pair, None] * VECTOR})(intervene, model, task)


def add_seeded_noise(intervene, model, task):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return pass_edits({"r2": lambda x, _: x + torch.randn_like(x)})(intervene, model, task)


def compute_edit_gradient(intervene, model, task):
    vector = VECTOR.clone().requires_grad_()
    effect = intervene(model, task, {"r1@word": lambda x, _: x + vector}).effect
    return {"effect": effect, "gradient": torch.autograd.grad(effect, vector)[0]}


def compute_one_pair_gradient(intervene, model, task):
    """Compute the edit's gradient on a single pair, so that one of two processes has an empty shard."""
    return compute_edit_gradient(intervene, model, task.select([find_pair(task, 1)]))


@cache
def get_ranking(model_name, level):
    """Return attributions at `level`, computed on pairs that no case evaluates."""
    task = planted.build_task(8, seed=9) if model_name == "planted" else tiny.build_task(4, seed=9)
    with circuits.settings(hooks=False, distributed=False, batch_size=64, memory=2**28):
        return circuits.attribute(get_model(model_name), task, level)


def pass_ranking(level, model_name="llama", **kwargs):
    return lambda function, model, task: function(model, task, get_ranking(model_name, level), **kwargs)


def train_sparse_model(sparsify, model, _):
    sparse = sparsify(
        model, WINDOWS, steps=2, rank=2, batch_size=4, max_loss_increase=9, mined_pairs=2, effect_penalty=0.5
    )
    with torch.no_grad():
        return {"logits": sparse(WINDOWS[:2])}


def read_explorer(explore, model, task):
    explorer = explore(model, task, ["a0.h1"])
    return [result.to_frame() for results in (explorer.faithfulness, explorer.effects) for result in results.values()]


EXAMPLES = [([3 + kind, *ids[:4]], ids[4], "ab"[kind]) for kind in (0, 1) for ids in WINDOWS.roll(kind, 1).tolist()]
FILLED = [("w3 w4", "w5 w6"), ("w7", "w8 w9 w3"), ("w5 w3", "w4 w4")]
HEADS = ["a0.h1", "a1.h2", "a2.h0"]
EDGES = ["input->a0.h1<v>", "a0.h1->m1", "m1->logits", "input->logits", "input->a1.h0<k>", "a1.h0->logits"]
CONNECTION_EDITS = {"m0->a1.h0<k>": "corrupt", "a1.h2@end<-word": "zero", "m1@end": circuits.CopyFrom("word")}

CHOOSES_ON_PAIRS = {"select": "Its members or sizes are selected on all of its pairs."}
NO_PER_PAIR_VALUES = {"select": "It returns no values for each pair."}
NOT_A_RESULT = {"returns_result": False, "exempt": NO_PER_PAIR_VALUES}
SEARCH = {"model": "planted", "task": "planted", "exempt": CHOOSES_ON_PAIRS}
FAST_SEARCH = SEARCH | {"backends": ("fast",)}
NOISE_RANKS = (r"curve\.order\.\d\d",)  # from rank 10 on, members of the planted model have no effect
MEAN = {"may_reject_selection": True}
READS_ALL_TEXTS = {"select": "Its ablation reads all of the task's texts, so it rejects a selection."}

CASES = [
    Case("summarize", "default", pass_arguments()),
    Case("summarize", "function metric", pass_arguments(metric=score_first_answer)),
    Case("name_positions", "default", lambda f, m, t: f(m, t.replace(pairs=[p.replace(positions={}) for p in t])).pairs,
         backends=("fast",), returns_result=False,
         exempt=NO_PER_PAIR_VALUES | {"order": "It returns the pairs in the task's order."}),
    Case("activations", "head", pass_arguments(layers=1)),
    Case("activations", "pattern", pass_arguments("pattern", layers=1)),
    Case("activations", "positions", pass_arguments("feature", positions=["span", "end"], dictionaries=DICTIONARIES)),
    Case("attention_patterns", "default", lambda f, m, t: f(m, t, HEADS, pair=find_pair(t, 1)),
         exempt=NO_PER_PAIR_VALUES),
    Case("patch", "default", pass_arguments(layers=1)),
    Case("patch", "kl", pass_arguments("mlp", direction="noise", metric="kl")),
    Case("patch", "function metric", pass_arguments("attn", metric=score_first_answer)),
    Case("patch", "mean", pass_arguments("v", ablation="mean", layers=1), **MEAN),
    Case("patch", "zero without", pass_arguments("mlp", ablation="zero", without="a1.h1", metric="prob_diff")),
    Case("patch", "by position", pass_arguments("resid", by_position=True, layers=1, metric="logit_margin")),
    Case("patch", "pattern", pass_arguments("pattern", layers=2)),
    Case("patch", "unaligned", pass_arguments("resid", direction="noise"), task="unaligned"),
    Case("patch", "source", lambda f, m, t: f(m, t, "mlp", source=get_source_model())),
    Case("patch", "top", pass_arguments("neuron", top=1, layers=1), exempt=CHOOSES_ON_PAIRS),
    Case("patch", "expert", pass_arguments("expert", layers=1), model="mixtral", backends=("fast",)),
    Case("patch", "feature", pass_arguments("feature", dictionaries=DICTIONARIES), backends=("fast",)),
    Case("patch", "rare feature",
         pass_arguments("feature", ablation="zero", dictionaries={"r0": TokenDetector([RARE_TOKEN])})),
    Case("patch", "texts", pass_texts("mlp"), exempt=READS_ALL_TEXTS),
    Case("patch", "resampled neuron", pass_texts("attn", metric=circuits.ActivationMetric("m1.n3@span"),
         ablation="resample"), exempt=READS_ALL_TEXTS, backends=("fast",)),
    Case("patch", "attention metric", pass_arguments("attn", metric=circuits.AttentionMetric("2.1", "end", "word"))),
    Case("evaluate", "texts", pass_texts(HEADS, ablation="corpus"), backends=("fast",)),
    Case("compute_means", "default", lambda f, m, _: f(m, WINDOWS), task=None),
    Case("patch", "user hook", pass_arguments("mlp"), model="hooked", backends=("hooks",)),
    Case("patch_paths", "logits", pass_arguments("logits", senders=[HEADS[:2], "m0"], through_mlps=False)),
    Case("patch_paths", "key", pass_arguments("a2.h1<k>", senders=HEADS[:2], ablation="mean"), **MEAN),
    Case("attribute", "edge", pass_arguments(steps=2)),
    Case("attribute", "node", pass_arguments("node", steps=1, by_position=True)),
    Case("attribute", "link", pass_arguments("link", steps=1, by_position=True, layers=1)),
    Case("attribute", "feature", pass_arguments("feature", steps=1, dictionaries=DICTIONARIES)),
    Case("attribute", "check", pass_arguments("neuron", steps=1, layers=1, check=2), exempt=CHOOSES_ON_PAIRS),
    Case("intervene", "ablations", pass_edits({"a1.h1@end": "corrupt", "m0.n3": "zero"})),
    Case("intervene", "mean", pass_edits({"a1.h1": "mean", "m0": "zero"}), **MEAN),
    Case("intervene", "variants",
         pass_edits([{"r1@span": lambda x, y: 2 * x - y}, {"m1": "corrupt"}], direction="denoise")),
    Case("intervene", "pair index", steer_by_pair),
    Case("intervene", "pattern", pass_edits({"a1.h1<pattern>": lambda x, _: x * x.mean(-1, keepdim=True) * 4})),
    Case("intervene", "noise", add_seeded_noise),
    Case("intervene", "features", pass_edits(
        [{"r1.f0": "zero", "r1.f1": lambda x, _: x + 1}, {"r1": lambda x, _: x / 2, "r1.f2": "zero"}],
        dictionaries=DICTIONARIES)),
    Case("intervene", "gradient", compute_edit_gradient, **NOT_A_RESULT),
    Case("intervene", "gradient on one pair", compute_one_pair_gradient, **NOT_A_RESULT),
    Case("intervene", "connections", pass_edits(CONNECTION_EDITS)),
    Case("generate_text", "sampling",
         lambda f, m, _: f(m, get_task("mixed", "llama")[:3], [CONNECTION_EDITS, {"m0": "corpus_mean"}],
                           max_new_tokens=3, temperature=1.0), task=None),
    Case("logit_lens", "default", pass_arguments()),
    Case("logit_lens", "edits", pass_arguments(edits=CONNECTION_EDITS), backends=("fast",)),
    Case("logit_attribution", "several tokens", pass_arguments(edits={"m0": "corrupt"}), backends=("fast",)),
    Case("logit_attribution", "default", pass_arguments(), task="single token"),
    Case("attention_between", "default", pass_arguments("end", "span")),
    Case("explain_attention", "terms", pass_arguments("a2.h1", "end", "span", versus="word", check=0)),
    Case("explain_attention", "ablations", pass_arguments("a2.h1", "end", "word", check=1, dictionaries=DICTIONARIES),
         exempt=CHOOSES_ON_PAIRS),
    Case("compute_head_tables", "default", lambda f, m, _: f(m, "a2.h1", range(3, 9), key_through="a0.h1"), task=None),
    Case("compute_composition", "default", lambda f, m, _: f(m, "a2.h1"), task=None),
    Case("compare_heads", "default", lambda f, m, t: f({"single": m, "doubled": get_model("doubled")}, t),
         **FAST_SEARCH),
    Case("top_tokens", "default", pass_arguments("a1.h1", k=3), may_reject_selection=True),
    Case("evaluate", "head", pass_arguments(HEADS)),
    Case("evaluate", "mean", pass_arguments(Circuit([*HEADS, "m1@end"], "node"), ablation="mean"), **MEAN),
    Case("evaluate", "edge", pass_arguments(EDGES)),
    Case("evaluate", "link", pass_arguments(["a1.h2@end<-word", "a0.h1@span<-word"], ablation="zero")),
    Case("evaluate", "feature", pass_arguments(["r1.f0", "r1.error"], dictionaries=DICTIONARIES)),
    Case("explained_effect", "held out", pass_ranking("head", sizes=[2, 6])),
    Case("explained_effect", "split", lambda f, m, t: f(m, t, circuits.patch(m, t), sizes=[1, 3]), **FAST_SEARCH),
    Case("explained_effect", "per prompt",
         lambda f, m, t: f(m, t, circuits.patch(m, t), ranking="prompt", sizes=[3]), backends=("fast",)),
    Case("mib_scores", "default", pass_ranking("edge", "planted"), model="planted", task="planted", backends=("fast",)),
    Case("trace_paths", "default", pass_arguments(threshold=0.2), **FAST_SEARCH),
    Case("completeness", "default", pass_arguments(sorted(planted.HEADS), subsets=2), **SEARCH),
    Case("find_circuit", "mask", pass_arguments(), **FAST_SEARCH),
    Case("find_circuit", "gradient", pass_arguments(method="gradient", held_out=False), **FAST_SEARCH),
    Case("find_circuit", "edge", pass_arguments("edge", method="gradient", max_error=0.1), **FAST_SEARCH,
         ignored=NOISE_RANKS),
    Case("find_circuit", "acdc", pass_arguments("node", method="acdc", by_position=True), **FAST_SEARCH,
         ignored=NOISE_RANKS),
    Case("learn_ranking", "default", pass_arguments(), **FAST_SEARCH),
    Case("shuffled_search", "default", pass_arguments(method="gradient"), **FAST_SEARCH),
    Case("compare", "patching",
         lambda f, m, t: f({"single": m, "doubled": get_model("doubled")}, t, method="patching"), **FAST_SEARCH),
    Case("compare", "mask",
         lambda f, m, t: f({"single": m, "doubled": get_model("doubled")}, t, splits=2),
         **FAST_SEARCH | {"exempt": CHOOSES_ON_PAIRS | {"batch_size": "It is slow, and learn_ranking covers it."}}),
    Case("explore", "default", read_explorer, model="planted", task="planted", backends=("fast",), **NOT_A_RESULT),
    Case("explain_prediction", "default", lambda f, m, _: f(m, WINDOWS[0], max_nodes=40), task=None,
         ignored=(r"adjacency\.(sources|targets|weights|head_weights)",)),  # the edges' order follows the batches
    Case("explain_prediction", "verify", lambda f, m, _: f(m, WINDOWS[0], max_nodes=40).verify(k=6), task=None),
    Case("scan_text", "head", lambda f, m, _: f(m, [ids[: 4 + i % 3] for i, ids in enumerate(WINDOWS)], "a1.h2", k=5),
         task=None),
    Case("scan_text", "feature", lambda f, m, _: f(m, WINDOWS, "r1.f2", k=5, dictionaries=DICTIONARIES), task=None,
         backends=("fast",)),
    Case("head_roles", "default", lambda f, m, _: f(m, HEADS), task=None),
    Case("sparsity", "default", lambda f, m, _: f(circuits.add_gates(m, bias=1.0), WINDOWS, reference=m), task=None),
    Case("sparsify", "default", train_sparse_model, task=None, backends=("fast",), returns_result=False),
    Case("studies.importance", "ablation", lambda f, m, _: f(m, EXAMPLES), task=None, backends=("fast",)),
    Case("studies.vocabulary_maps", "default", lambda f, m, _: f(m, {"same": [(i, i) for i in range(3, 20)]}),
         task=None),
    Case("studies.attention_profile", "default", lambda f, m, _: f(m, FILLED, filler="w9", count=3),
         model="words", task=None),
    Case("studies.saliency", "default", lambda f, m, _: f(m, get_questions(), target="logprob", max_tokens=2),
         model="words", task=None),
]  # fmt: skip

NOT_BATCHED = {
    "load_model": "It builds the model that every case runs.",
    "add_gates": "It copies a model. The sparsity case runs the copy.",
    "save_model": "It writes weights.",
    "settings": "It is what the tests vary.",
    "clear_cache": "It returns nothing.",
    "load": "Every case's result is saved and loaded.",
    "read_graph": "It reads a file.",
    "write_graph": "It writes a file.",
    "write_submission": "It writes files.",
    "write_report": "It writes a file.",
    "studies.by_depth": "It counts the categories that it is given.",
    "studies.fact_questions": "It returns fixed data.",
    "studies.function_examples": "It returns seeded data.",
}
"""Public calls that have no case, and why."""


@cache
def get_source_model():
    return tiny.build_model("llama", seed=1).to(torch.float64)


@cache
def get_questions():
    return tiny.build_questions(get_model("words"), 12)


def list_distributed_runs():
    """List each case on its first backend, and each call's first case on both backends."""
    first_cases = {case.call: case for case in reversed(CASES)}
    return [
        (case, backend) for case in CASES for backend in case.backends[: None if case is first_cases[case.call] else 1]
    ]


def encode_array(leaf):
    """Convert a NumPy value for JSON. An array keeps its shape, which a nested list loses if it is empty."""
    return {"shape": leaf.shape, "values": leaf.tolist()} if isinstance(leaf, np.ndarray) else np.asarray(leaf).tolist()


def decode_array(leaf):
    return np.reshape(leaf["values"], leaf["shape"]) if isinstance(leaf, dict) else leaf


def save_every_result(path):
    """Write each run's flattened result, or its error, as JSON."""
    results = {}
    for case, backend in list_distributed_runs():
        try:
            results[f"{case}-{backend}"] = flatten_result(case.compute(backend))
        except ValueError as error:  # it is raised in every process, so the others do not wait
            results[f"{case}-{backend}"] = {"error": str(error)}
    path.write_text(json.dumps(results, default=encode_array))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    save_every_result(Path(sys.argv[1], f"{os.environ['RANK']}.json"))
