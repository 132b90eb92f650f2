"""Token ids, settings and helpers for the tests of sparse training."""

import tiny
import torch

from circuits.engine import ModelRuntime
from circuits.sparse.student import create_teacher_and_student
from circuits.sparse.training_config import TrainingConfig

TOKEN_IDS = torch.randint(3, tiny.VOCAB_SIZE, (48, 12), generator=torch.Generator().manual_seed(0))
HELD_OUT_IDS = TOKEN_IDS[36:]  # the windows that `sparsify` holds out
SHORT_RUN_SETTINGS = {"steps": 30, "rank": 4, "max_loss_increase": 0.3}
MINIMAL_RUN_SETTINGS = {"steps": 3, "rank": 2, "max_loss_increase": 9}
MINED_PAIR_SETTINGS = MINIMAL_RUN_SETTINGS | {"mined_pairs": 3, "effect_penalty": 0.5}


def create_decoders(model, **settings):
    """Return a teacher and a rank-2 student for `model`, with the `TrainingConfig` fields in `settings`."""
    network = ModelRuntime(model, TOKEN_IDS[:1].tolist()).backend.get_network()
    return create_teacher_and_student(network, TrainingConfig(rank=2, **settings), compiled=False)
