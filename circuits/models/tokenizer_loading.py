"""Load a tokenizer, and attach it to a bridge without changing how it tokenizes."""

import copy
from pathlib import Path
from typing import Any

lazy from transformer_lens.model_bridge.sources._bridge_builder import detect_tokenizer_bos_eos
lazy from transformer_lens.utilities.hf_utils import autotokenizer_with_special_token_compat
lazy from transformers import PreTrainedTokenizerBase


def load_tokenizer(name: str, revision: str | None = None) -> Any:
    """Load the tokenizer of the Hub model or directory `name`.

    Return None for a directory without tokenizer files, for which transformers would build an empty tokenizer.
    """
    directory = Path(name).expanduser()
    if not directory.is_dir():
        return autotokenizer_with_special_token_compat(name, revision=revision, trust_remote_code=False)
    if not any(directory.glob("*token*")) and not any(directory.glob("vocab*")):
        return None
    return autotokenizer_with_special_token_compat(str(directory), trust_remote_code=False)


def find_tokenizer(*names: Any) -> Any:
    """Return the tokenizer of the first Hub model or directory in `names` that has one, or None."""
    for name in filter(None, names):
        try:
            if (tokenizer := load_tokenizer(str(name))) is not None:
                return tokenizer
        except OSError, ValueError:
            continue
    return None


def resolve_tokenizer(tokenizer: Any) -> Any:
    """Resolve the `tokenizer` argument of `load_model`: a tokenizer, its name or directory, or None."""
    if tokenizer is None or isinstance(tokenizer, PreTrainedTokenizerBase):
        return tokenizer
    if (loaded_tokenizer := find_tokenizer(tokenizer)) is None:
        raise ValueError(f"tokenizer is {str(tokenizer)[:60]!r}, but it must be a Hugging Face tokenizer or its name.")
    return loaded_tokenizer


def attach_tokenizer(model: Any, tokenizer: Any) -> None:
    """Assign a copy of `tokenizer` to the bridge `model`, whose `tokenizer` attribute must be None.

    TransformerLens's tokenizer setup reloads the tokenizer from disk, which discards added tokens and a modified chat
    template. It also assigns EOS to a missing BOS. The bridge's setter skips that setup on the first assignment.
    """
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.padding_side = getattr(model.cfg, "default_padding_side", None) or tokenizer.padding_side
    if tokenizer.pad_token is None:  # the bridge's `to_tokens` always pads
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token or tokenizer.bos_token
    model.cfg.tokenizer_prepends_bos, model.cfg.tokenizer_appends_eos = detect_tokenizer_bos_eos(tokenizer)
    model.tokenizer = tokenizer
