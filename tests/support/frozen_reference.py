"""A reference frozen model: Hugging Face's forward pass, with recorded nonlinearities replayed and MLP outputs fixed.

It shares no code with the package. Each row of a batch removes one source, which gives that source's edges as a finite
difference.
"""

import re
from collections import defaultdict

import torch
from torch.overrides import TorchFunctionMode

_MODULE_NAME = re.compile(r".*\.(?:h|layers)\.(\d+)\.(.+)")
_ROLES = {
    "mlp": "mlp",
    "mlp.gate_proj": "gate",
    **dict.fromkeys(("mlp.c_fc", "mlp.dense_h_to_4h", "mlp.up_proj"), "up"),
    **dict.fromkeys(("mlp.c_proj", "mlp.dense_4h_to_h", "mlp.down_proj"), "down"),
    "per_layer_input_gate": "embedding_gate",
}


class _Replay(TorchFunctionMode):
    """Records attention patterns, norm scales, gates and clamps in its first pass, and replays them in later ones."""

    def __init__(self, gate_bias):
        super().__init__()
        self.gate_bias = gate_bias
        self.recorded = []
        self.start_pass(None)

    def start_pass(self, open_heads):
        self.call_index = self.layer = 0
        self.has_pattern = False
        self.open_heads = open_heads

    def freeze(self, value):
        if self.call_index == len(self.recorded):
            self.recorded.append(value)
        self.call_index += 1
        return self.recorded[self.call_index - 1].expand_as(value).clone()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "layer_norm":
            x = args[0] - args[0].mean(-1, keepdim=True)
            x = x * self.freeze((x.square().mean(-1, keepdim=True) + kwargs["eps"]).rsqrt())
            return x if kwargs["weight"] is None else x * kwargs["weight"] + kwargs["bias"]
        if name == "clamp_":
            clamped = args[0].clamp(**kwargs)
            return args[0].copy_(torch.where(self.freeze(clamped == args[0]), args[0], self.freeze(clamped)))
        output = function(*args, **kwargs)
        if name == "softmax":
            self.has_pattern = True
            return self.freeze(output if self.gate_bias is None else output * (output.log() + self.gate_bias > 0))
        if name in ("rsqrt", "sigmoid") or (name == "pow" and args[1] == -0.5):
            return self.freeze(output)
        if name == "matmul" and self.has_pattern:
            self.has_pattern = False
            self.layer += 1
            return output - self._compute_blocked_output(*args, self.layer - 1)
        return output

    def _compute_blocked_output(self, pattern, values, layer):
        """Return the change that closed heads would move from the source's position to later ones."""
        changes = values - self.freeze(values)
        if self.open_heads is None:
            return 0
        position, is_open = self.open_heads
        is_blocked = ~is_open[:, layer, :, None, None] & (torch.arange(values.shape[2]) == position)[:, None]
        return pattern.tril(-1) @ (changes * is_blocked)


class FrozenReference:
    """The Hugging Face `model`, frozen on `token_ids`.

    Args:
        gate_bias: The bias of a sparse model's `"weight"` gate.
        skip_weights: A matrix by layer, through which a change in the MLP's input reaches its output.

    Attributes:
        base: The activations of the intact run, by `(role, layer)`.
    """

    def __init__(self, model, token_ids, gate_bias=None, skip_weights=None):
        self.model, self.token_ids, self.skip_weights = model, token_ids, skip_weights or {}
        self.replay = _Replay(gate_bias)
        self.modules = {
            (_ROLES[match[2]], int(match[1])): module
            for name, module in model.named_modules()
            if (match := _MODULE_NAME.fullmatch(name)) and match[2] in _ROLES
        }
        self.base = {}
        self.base = self.run([{}])

    def get_neuron_output(self, layer, position, neuron):
        """Return what one neuron adds to its MLP's output."""
        down = self.modules["down", layer]
        vector = down.weight[:, neuron] if isinstance(down, torch.nn.Linear) else down.weight[neuron]
        return vector.detach() * self.base["down_input", layer][0, position, neuron]

    @torch.no_grad()
    def run(self, removals, open_heads=None):
        """Return the activations by `(role, layer)`, with one row for each item of `removals`.

        An item maps `(layer, position)` to a vector to subtract from that MLP's output. With the layer -1, the token
        embedding is zeroed. `open_heads` is a position, and a `[row, layer, head]` mask of the heads that may read it.
        """
        activations, by_layer = {}, defaultdict(list)
        for row, removal in enumerate(removals):
            for (layer, position), vector in removal.items():
                by_layer[layer].append((row, position, vector))

        def edit_embeddings(module, inputs, output):
            for row, position, _ in by_layer[-1]:
                output[row, position] = 0

        def build_hook(role, layer):
            def hook(module, inputs, output):
                activations[role, layer], activations[f"{role}_input", layer] = output, inputs[0]
                if not self.base or role not in ("mlp", "embedding_gate"):
                    return output
                output = self.base[role, layer].expand_as(output).clone()
                for row, position, vector in by_layer[layer] if role == "mlp" else ():
                    output[row, position] -= vector
                if layer in self.skip_weights:
                    output += (inputs[0] - self.base["mlp_input", layer]) @ self.skip_weights[layer]
                return output

            return hook

        handles = [module.register_forward_hook(build_hook(*key)) for key, module in self.modules.items()]
        handles.append(self.model.get_input_embeddings().register_forward_hook(edit_embeddings))
        handles.append(self.model.get_output_embeddings().register_forward_hook(build_hook("logits", None)))
        self.replay.start_pass(open_heads)
        with self.replay:
            self.model(torch.tensor([self.token_ids] * len(removals)), use_cache=False)
        for handle in handles:
            handle.remove()
        return activations

    def compute_logit_changes(self, activations, token_id):
        """Return the decrease in the centred logit of `token_id`, before any soft cap, in each row."""
        changes = (self.base["logits", None] - activations["logits", None])[:, -1]
        return (changes[:, token_id] - changes.mean(1)) / getattr(self.model.config, "logits_scaling", 1)

    def compute_neuron_changes(self, activations, layer):
        """Return the decrease in the input of each neuron of `layer`, as `[row, pos, neuron]`."""
        up_changes = self.base["up", layer] - activations["up", layer]
        if ("gate", layer) not in self.base:
            return up_changes
        gate_changes = self.base["gate", layer] - activations["gate", layer]
        relative_changes = up_changes / self.base["up", layer] + gate_changes / self.base["gate", layer]
        return self.base["down_input", layer] * relative_changes / 2
