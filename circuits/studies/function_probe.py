"""The probe of Ma et al. (arXiv 2512.10978), which classifies an example's function from its head outputs.

1. Center the head outputs, divide them by one global scale, and concatenate each with its layer's mean.
2. Project each head's features with one shared linear map, and classify them with a one-hidden-layer MLP.
3. On held-out examples, attribute the true class's logit to each head's projection by gradient × activation.
"""

import threading
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from .. import config

PROJECTION_WIDTH = 64
HIDDEN_WIDTH = 512
DROPOUT = 0.3
MIN_STEPS = 240
BATCH_SIZE = 64
LEARNING_RATE = 5e-4
_GLOBAL_RNG_LOCK = threading.Lock()  # initialization and dropout use torch's global generator, which threads share


@dataclass(frozen=True)
class ProbeOutput:
    """The predicted class of each held-out example, and each head's attribution for the example's true class."""

    predictions: Int[np.ndarray, " held_out"]
    attributions: Float[np.ndarray, "held_out head"]


@torch.inference_mode(False)
@torch.enable_grad()
def train_function_probe(
    head_outputs: Float[Tensor, "example layer head d_head"],
    labels: Int[np.ndarray, " example"],
    train_indices: Int[np.ndarray, " train"],
    held_out_indices: Int[np.ndarray, " held_out"],
    seed: int,
) -> ProbeOutput:
    """Train the probe on the examples at `train_indices`, and evaluate it on those at `held_out_indices`."""
    _, layer_count, head_count, d_head = head_outputs.shape
    mean = head_outputs[train_indices].mean(0)
    # A per-head scale would amplify low-norm heads, which have little effect on the model.
    scale = float((head_outputs[train_indices] - mean).square().mean().sqrt()) or 1.0
    targets = torch.from_numpy(labels)
    class_counts = torch.from_numpy(np.bincount(labels[train_indices], minlength=labels.max() + 1))
    class_weights = 1 / class_counts.clamp_min(1)

    def build_features(indices: np.ndarray) -> Float[Tensor, "example head feature"]:
        normalized = (head_outputs[indices] - mean) / scale
        layer_means = normalized.mean(2, keepdim=True).expand_as(normalized)
        return torch.cat([normalized, layer_means], 3).flatten(1, 2).float()

    with _GLOBAL_RNG_LOCK, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        projection = nn.Linear(2 * d_head, PROJECTION_WIDTH)
        classifier = nn.Sequential(
            nn.Flatten(),
            nn.Linear(layer_count * head_count * PROJECTION_WIDTH, HIDDEN_WIDTH),
            nn.ReLU(),
            nn.Dropout(DROPOUT),
            nn.Linear(HIDDEN_WIDTH, len(class_counts)),
        )
        optimizer = torch.optim.Adam([*projection.parameters(), *classifier.parameters()], LEARNING_RATE, fused=True)
        rng = np.random.default_rng(seed)
        step_count = max(MIN_STEPS, 5 * len(train_indices) // BATCH_SIZE)
        with config.create_progress_bar("Training the probe", step_count) as progress_bar:
            for _ in range(step_count):
                batch_indices = rng.choice(train_indices, min(BATCH_SIZE, len(train_indices)), replace=False)
                optimizer.zero_grad()
                logits = classifier(projection(build_features(batch_indices)))
                nn.functional.cross_entropy(logits, targets[batch_indices], class_weights).backward()
                optimizer.step()
                progress_bar.update()

    classifier.eval()
    predictions, attributions = [], []
    for batch_indices in np.array_split(held_out_indices, -(-len(held_out_indices) // BATCH_SIZE)):
        activations = projection(build_features(batch_indices))
        logits = classifier(activations)
        (gradient,) = torch.autograd.grad(logits.gather(1, targets[batch_indices, None]).sum(), activations)
        predictions.append(logits.argmax(1))
        attributions.append((gradient * activations).mean(2).detach())
    return ProbeOutput(torch.cat(predictions).numpy(), torch.cat(attributions).double().numpy())
