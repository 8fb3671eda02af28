"""Random calls of each operator, with every tensor and option."""

import math
import random
from dataclasses import dataclass, replace
from functools import cache

import torch

from seqfuse import _native
from seqfuse._arguments import slot_of
from seqfuse.torch.dispatch.decompositions import decompose

ACTIVATIONS = ["none", "relu", "gelu", "gelu_tanh", "silu", "quick_gelu", "sigmoid", "tanh"]
NORMS = ["none", "layer", "rms"]
PROBLEMS = 100
CONSTANTS = {"given_mean", "given_variance", "mean", "variance", "resets", "key_score_bias"}
CONSTANTS |= {"rotary_cos", "rotary_sin"}


@dataclass
class Problem:
    name: str
    tensors: dict
    options: dict
    wanted: tuple

    def is_constant(self, entry):
        return slot_of(entry) in CONSTANTS or (self.name, entry) == ("attention", "key_bias")

    def learned(self):
        return {
            entry: tensor
            for entry, tensor in self.tensors.items()
            if tensor.is_floating_point() and not self.is_constant(entry)
        }

    def decomposed(self, elementary=False, **tensors):
        tensors = self.tensors | tensors
        return decompose(self.name, tensors, self.options, self.wanted, elementary=elementary)

    def as_function(self, elementary=True):
        """From the learned tensors to the outputs that have gradients."""

        def function(*values):
            outputs = self.decomposed(elementary, **dict(zip(self.learned(), values, strict=True)))
            return tuple(self.with_gradients(outputs).values())

        return function

    def with_gradients(self, outputs):
        pairs = zip(self.wanted, outputs, strict=True)
        return {name: t for name, t in pairs if t.is_floating_point() and name not in CONSTANTS}

    def mapped(self, function):
        return replace(self, tensors={entry: function(t) for entry, t in self.tensors.items()})

    def without(self, *names):
        tensors = {entry: t for entry, t in self.tensors.items() if entry not in names}
        options = {option: v for option, v in self.options.items() if option not in names}
        return replace(self, tensors=tensors, options=options)


class Draw(random.Random):
    """Makes a random problem. Its ``extras`` is the chance that it uses any one optional thing."""

    def __init__(self, seed, dtype):
        super().__init__(seed)
        torch.manual_seed(seed)
        self.dtype, self.accumulator = dtype, torch.promote_types(dtype, torch.float32)
        self.extras = self.choice([0.1, 0.3, 0.6])
        self.tensors, self.options, self.wanted, self.present = {}, {}, ["y"], {}

    def extra(self):
        return self.random() < self.extras

    def coin(self):
        return self.random() < 0.5

    def option(self, name, *values):
        """Left out, it takes its default, which ties the decomposition's to the kernels'."""
        if self.extra():
            self.options[name] = self.choice(values)
        return self.options.get(name)

    def rates(self, *names):
        if self.random() < 0.4:
            self.options["training"] = True
            self.tensors["seed"] = torch.tensor(self.randrange(-(2**63), 2**63))
        for name in names:
            if self.coin():
                self.options[name] = self.choice([0.0, 0.125, 0.25, 0.25, 0.5, 0.5, 1.0])

    def want(self, *names):
        self.wanted += [name for name in names if self.extra()]

    def data(self, name, *shape):
        self.tensors[name] = torch.randn(shape).to(self.dtype)

    def weight(self, name, rows, columns):
        self.tensors[name] = (torch.randn(rows, columns) / math.sqrt(columns)).to(self.dtype)

    def parameter(self, name, *shape):
        """Optional. A list has all its entries or none."""
        if self.present.setdefault(slot_of(name), self.coin()):
            self.wide(name, 0.5 * torch.randn(shape) + ("scale" in name))

    def wide(self, name, values):
        """Perhaps wider than the data."""
        self.tensors[name] = values.to(self.choice([self.dtype, self.accumulator]))

    def integers(self, name, values):
        self.tensors[name] = torch.as_tensor(values).to(self.choice([torch.int32, torch.int64]))

    def leading(self):
        return [self.randint(1, 3) for _ in range(self.randint(0, 3))]

    def offsets(self, name, samples, count):
        self.integers(name, [0, *sorted(self.randint(0, count) for _ in range(samples - 1)), count])

    def side(self, prefix, samples, count):
        """Dense, padded or packed. Returns its batch."""
        if self.extra() and self.coin():
            self.offsets(prefix + "offsets", samples, count)
            return 1
        if self.extra():
            self.integers(prefix + "lengths", torch.randint(count + 1, (samples,)))
        return samples

    def mask(self, name, *shape):
        if not (self.extra() and self.coin()):
            return
        shape = [extent if self.random() < 0.7 else 1 for extent in shape]
        hidden = torch.rand(shape) < 0.25
        if "bias" in name:
            bias = torch.randn(shape).masked_fill(hidden, -math.inf)
            self.tensors[name] = bias.to(self.choice([self.dtype, self.accumulator]))
        else:
            self.tensors[name] = ~hidden if "keep" in name else hidden

    def window(self):
        self.option("causal", True)
        self.option("window_left", 0, 2, None)
        self.option("window_right", 0, 1, None)

    def core(self, key_bias, bias, batch, key_batch, heads, queries, keys):
        for name in ("hide_keys", key_bias):
            self.mask(name, key_batch, keys)
        for name in ("hide_pairs", "keep_pairs", bias):
            self.mask(name, batch, heads, queries, keys)
        self.window()
        self.option("scale", 0.3, -0.5, 0.0)
        self.option("alignment", "start", "end", "end")
        self.option("quiet_softmax", True, False)
        self.option("dropout_layer", 2, 4095)
        self.want("weights", "mean_weights")

    def rotary(self, suffix, batch, tokens, head_dim):
        angles = 3 * torch.randn(self.choice([1, batch]), tokens, head_dim)
        dtype = self.choice([self.dtype, self.accumulator])
        self.tensors["rotary_cos" + suffix] = angles.cos().to(dtype)
        self.tensors["rotary_sin" + suffix] = angles.sin().to(dtype)

    def position_bias(self, heads, tokens, is_packed):
        """Unless the problem has something that excludes it."""
        rivals = ("hide_", "keep_", "key_score") * is_packed + ("score_bias", "key_cache")
        if not any(name.startswith(rivals) for name in self.tensors) and not (
            is_packed and self.wanted[1:]
        ):
            self.parameter("position_bias", heads, *[tokens + is_packed] * 2)

    def relative(self, *shape):
        """``shape`` is a table's, which has 4 buckets."""
        if not (self.extra() and self.coin()):
            return
        self.integers("relative_buckets", torch.randint(4, (self.choice([1, 5, 99]),)))
        both = ["relative_keys", "relative_queries"]
        for name in self.choice([both, both, both[:1], both[1:]]):
            self.tensors[name] = torch.randn(shape).to(self.choice([self.dtype, self.accumulator]))

    def output_norm(self, width, has_norm):
        """Unless the problem has something that excludes it."""
        self.option("zero_centered", True)
        post_norm = has_norm and not self.options.get("normalize_before")
        if not post_norm and "output_scale" not in self.tensors and self.extra():
            self.parameter("output_norm_scale", width)

    def block_norm(self, default):
        """Returns whether there is one."""
        self.option("epsilon", 0.1)
        self.option("normalize_before", True)
        return (self.option("norm", *NORMS) or default) != "none"

    def adapters(self, *slots):
        """Of those weights that the problem has."""
        for slot in slots if self.extra() else ():
            if slot in self.tensors and self.random() < 0.7:
                (rows, columns), rank = self.tensors[slot].shape, self.randint(1, 3)
                self.weight(slot.replace("weight", "lora_a"), rank, columns)
                self.weight(slot.replace("weight", "lora_b"), rows, rank)
        self.option("lora_scale", 0.5, -2.0)
        self.option("lora_dropout", 0.25, 0.5)

    def attention(self):
        samples, queries, keys = self.randint(1, 3), self.randint(1, 6), self.choice([1, 4, 6, 37])
        key_heads, width = self.randint(1, 2), self.randint(2, 4)
        heads = key_heads * self.randint(1, 2)
        batch, key_batch = self.side("query_", samples, queries), self.side("key_", samples, keys)
        self.data("query", batch, heads, queries, width)
        self.data("key", key_batch, key_heads, keys, width)
        self.data("value", key_batch, key_heads, keys, 3 if self.extra() else width)
        self.core("key_bias", "bias", batch, key_batch, heads, queries, keys)
        self.rates("dropout")
        self.relative(heads, 4, width)

    def embedding(self):
        self.integers("indices", torch.randint(6, self.leading()))
        self.data("weight", 6, 5)
        self.option("padding_idx", 0, 2, -1)
        self.option("max_norm", 0.5, 2.0)
        self.option("norm_type", 0.0, 1.0, 2.5, math.inf, -math.inf)
        self.option("keep_table", True)
        self.option("scale_grad_by_freq", True)
        self.option("num_embeddings", 6)

    def encoder(self):
        layers, samples, tokens, d, hidden = self.randint(1, 2), self.randint(1, 3), 5, 8, 6
        self.options |= {"num_layers": layers, "d_model": d, "n_heads": 2}
        shape = [samples, tokens]
        if self.extra():
            self.offsets("token_offsets", samples, tokens)
            shape = [tokens]
        for i in range(self.randint(1, 2)):
            self.integers(f"ids[{i}]", torch.randint(4 + i, shape))
            self.data(f"tables[{i}]", 4 + i, d)
        if self.extra():
            self.tensors["hide_keys"] = torch.rand(shape) < 0.3
        key_width = 4 * (self.option("n_key_heads", 1) or 2)
        products = {"query_": (d, d), "key_": (key_width, d), "value_": (key_width, d)}
        products |= {"output_": (d, d)} | ({"gate_": (hidden, d)} if self.extra() else {})
        names = {(prefix + "weight", prefix + "bias"): shape for prefix, shape in products.items()}
        names |= {("weight1", "bias1"): (hidden, d), ("weight2", "bias2"): (d, hidden)}
        has_norm = self.block_norm("layer")
        for layer in range(layers):
            for (weight, bias), (rows, columns) in names.items():
                self.weight(f"{weight}[{layer}]", rows, columns)
                self.parameter(f"{bias}[{layer}]", rows)
            for block in ("attention", "feed_forward") if has_norm else ():
                self.parameter(f"{block}_norm_scale[{layer}]", d)
                self.parameter(f"{block}_norm_shift[{layer}]", d)
        if has_norm and not self.extra():
            self.parameter("stack_norm_scale", d)
            self.parameter("stack_norm_shift", d)
        else:
            self.options["stack_norm"] = False
        self.window()
        self.option("activation", *ACTIVATIONS)
        self.rates("dropout", "attention_dropout", "act_dropout")
        if self.coin():
            self.stack(layers, "qkv_weight", "query_weight", "key_weight", "value_weight")
            self.stack(layers, "qkv_bias", "query_bias", "key_bias", "value_bias")
        biases_match = len({"gate_bias[0]", "bias1[0]"} & self.tensors.keys()) != 1
        if "gate_weight[0]" in self.tensors and biases_match and self.coin():
            self.options["stacked_gate"] = True
            self.stack(layers, "weight1", "gate_weight", "weight1")
            self.stack(layers, "bias1", "gate_bias", "bias1")
        if has_norm and self.options.get("normalize_before"):
            self.option("embedding_norm", True)
        for layer in range(layers * self.extra()):
            self.rotary(f"[{layer}]", shape[0] if len(shape) == 2 else 1, tokens, 4)
        if self.extra():
            self.position_bias(2, tokens, len(shape) == 1)
        self.option("global_every", 1, 2)

    def stack(self, layers, whole, *parts):
        """The same problem with one list in the place of several, unless one is left out."""
        for layer in range(layers * all(f"{part}[0]" in self.tensors for part in parts)):
            found = [self.tensors.pop(f"{part}[{layer}]") for part in parts]
            self.tensors[f"{whole}[{layer}]"] = torch.cat(found)

    def feed_forward(self):
        width, hidden = 6, self.choice([4, 38])
        self.data("x", *self.leading(), width)
        stacks = 2 if self.option("stacked_gate", True) else 1
        self.weight("weight1", stacks * hidden, width)
        self.weight("weight2", width, hidden)
        self.parameter("bias1", stacks * hidden)
        self.parameter("bias2", width)
        if self.extra():
            self.parameter("output_scale", width)
        if stacks == 1 and self.extra():
            self.weight("gate_weight", hidden, width)
            self.parameter("gate_bias", hidden)
        if has_norm := self.block_norm("layer"):
            self.parameter("norm_scale", width)
            self.parameter("norm_shift", width)
        self.option("activation", *ACTIVATIONS)
        self.option("mode", "downscale_in_infer")
        self.option("add_residual", False)
        self.option("dropout_layer", 3)
        self.rates("dropout_rate", "act_dropout_rate")
        self.output_norm(width, has_norm)
        self.adapters("weight1", "gate_weight", "weight2")

    def experts(self):
        leading, count, width, hidden = self.leading(), self.randint(1, 3), 6, self.choice([4, 18])
        self.options["num_experts"] = count
        self.data("x", *leading, width)
        self.integers("chosen", torch.randint(count + 1, (*leading, self.randint(1, 2))))
        self.wide("scores", torch.rand(self.tensors["chosen"].shape))
        rows = count * hidden * (1 if self.option("gated", False) is False else 2)
        self.weight("weight1", rows, width)
        self.weight("weight2", count * width, hidden)
        self.parameter("bias1", rows)
        self.parameter("bias2", count * width)
        self.option("activation", *ACTIVATIONS)

    def conv1d(self):
        batch, kernel_size, groups = (
            self.randint(1, 2),
            self.randint(1, 3),
            self.option("groups", 2, 4) or 1,
        )
        inputs, outputs = self.choice([(4, 4), (4, 8), (8, 4)])
        self.options["kernel_size"] = kernel_size
        reach = (kernel_size - 1) * (self.option("dilation", 2) or 1)
        order = -1 if self.option("channels_first", True) else 1
        self.data("x", batch, *[reach + self.randint(1, 4), inputs][::order])
        self.weight("weight", outputs, inputs // groups * kernel_size)
        self.parameter("bias", outputs)
        self.option("activation", *ACTIVATIONS)
        if not self.option("causal", True):
            self.option("padding", 1, 3)
            self.option("padding_end", 0, 2)
        elif self.coin():
            self.data("history", batch, *[reach + 1, inputs][::order])
            return self.wanted.append("next_history")
        self.option("stride", 2, 3)

    def scan(self, *state):
        """What the linear recurrences share. Returns the batch and the steps."""
        samples = batch = self.randint(1, 3)
        steps = self.randint(1, 4)
        if self.extra() and self.coin():
            cuts = sorted(self.randint(0, steps) for _ in range(samples - 1))
            self.integers("packed_lengths", torch.tensor([0, *cuts, steps]).diff())
            batch = 1
        elif self.extra():
            self.integers("lengths", torch.randint(steps + 1, (batch,)))
        if self.extra():
            self.tensors["resets"] = torch.rand(batch, steps) < 0.4
        self.parameter("state", samples, *state)
        self.want("next_state")
        return batch, steps

    def selective_scan(self):
        groups, heads, state_size = self.randint(1, 2), 4, 3
        channels = heads * self.choice([1, 3])
        tokens = self.scan(state_size, channels)
        self.tensors = {"x": torch.randn(*tokens, channels).to(self.dtype)} | self.tensors
        self.wide("dt", torch.rand(*tokens, heads))
        self.wide("a", -torch.rand(heads, self.choice([1, state_size])))
        for name in "bc":
            self.data(name, *tokens, groups, state_size)
        self.parameter("d", heads)
        self.parameter("dt_bias", heads)
        if self.coin():
            self.data("z", *tokens, channels)
        self.option("softplus", False)
        self.option("dt_min", 0.3)
        self.option("dt_max", 0.9)

    def gated_delta_rule(self):
        key_heads, heads, state_size, width = self.randint(1, 2), 2, 4, 3
        tokens = self.scan(heads, state_size, width)
        query, key = (0.5 * torch.randn(2, *tokens, key_heads, state_size)).to(self.dtype)
        self.tensors = {"query": query.clone(), "key": key.clone()} | self.tensors
        self.data("value", *tokens, heads, width)
        self.wide("g", -torch.rand(*tokens, heads))
        self.wide("beta", torch.rand(*tokens, heads))
        self.option("scale", 0.3, -1.0)
        self.option("normalize", True)
        self.option("epsilon", 0.1)

    def layer_norm(self):
        leading, width = self.leading(), 7
        self.data("x", *leading, width)
        if self.extra():
            self.data("residual", *leading, width)
        self.parameter("scale", width)
        self.parameter("shift", width)
        self.option("epsilon", 0.0, 0.1)
        rms = self.option("rms", True)
        self.option("zero_centered", True)
        self.want("sum")
        if not self.extra():
            return self.want("mean", "variance")
        self.tensors["given_variance"] = 0.5 + torch.rand(leading, dtype=self.accumulator)
        if not rms or self.coin():
            self.tensors["given_mean"] = torch.randn(leading, dtype=self.accumulator)

    def dropout(self):
        self.data("x", *self.leading(), self.choice([3, 70]))
        self.option("dropout_layer", 2)
        self.rates("dropout")

    def linear(self):
        leading, width = self.leading(), self.choice([3, 70])
        self.data("x", *leading, 4)
        self.weight("weight", width, 4)
        self.parameter("bias", width)
        if self.extra():
            self.data("residual", *leading, width)
        self.option("activation", *ACTIVATIONS)
        self.option("dropout_layer", 2)
        self.rates("dropout")
        self.parameter("output_scale", width)
        self.adapters("weight")
        self.option("lora_index", 3)

    def linear_cross_entropy(self):
        leading, classes = self.leading(), self.choice([3, 70])
        self.data("x", *leading, 4)
        self.weight("weight", classes, 4)
        self.parameter("bias", classes)
        ignored = self.option("ignore_index", 1, 70) or -100
        labels = torch.randint(classes, leading).masked_fill(torch.rand(leading) < 0.3, ignored)
        labels.view(-1)[0] = 2  # A mean of no rows is NaN.
        self.integers("labels", labels)
        self.option("label_smoothing", 0.1, 1.0)
        if self.option("reduction", "mean", "sum") != "sum" and self.extra():
            self.tensors["count"] = torch.tensor(self.randint(1, 9))
        self.want("losses", "logits")

    def recurrent(self, multiple, norms, may_project=False):
        """What every cell has. Returns the units with a norm, and a state's leading axes."""
        steps, batch, hidden = self.choice([1, 1, 3, 4]), self.randint(1, 3), 5
        self.options["state_size"] = hidden
        directions = 2 if self.option("bidirectional", True) else 1
        if directions == 1:
            self.option("reverse", True)
        units = (self.option("num_layers", 2, 3) or 1) * directions
        projection = may_project and self.option("projection_size", 2, 3, hidden)
        output, norm, gates = projection or hidden, self.option("norm", *norms), multiple * hidden
        leading = steps, batch
        if self.extra() and self.coin():
            lengths = torch.randint(steps + 1, (batch,))
            lengths[0] = steps
            if self.option("packing", "by_step"):
                lengths = lengths.sort(descending=True).values
            self.integers("packed_lengths", lengths)
            leading = 1, int(lengths.sum())
        elif self.extra():
            self.integers("lengths", torch.randint(steps + 1, (batch,)))
        x = torch.randn(*leading[leading[0] == 1 and self.coin() :], 3).to(self.dtype)
        self.tensors = {"x": x} | self.tensors
        of_state = *[units] * (x.dim() == 3 or units > 1), batch
        self.parameter("hx", *of_state, output)
        for unit in range(units):
            self.weight(
                f"weight_ih[{unit}]", gates, 3 if unit < directions else directions * output
            )
            self.weight(f"weight_hh[{unit}]", gates, output)
            if projection:
                self.weight(f"weight_hr[{unit}]", output, hidden)
            self.parameter(f"bias_ih[{unit}]", gates)
            self.parameter(f"bias_hh[{unit}]", gates)
            for kind in ["gate"] * bool(norm) + ["recurrent"] * (norm == "each_product"):
                self.parameter(f"{kind}_norm_scale[{unit}]", gates)
                self.parameter(f"{kind}_norm_shift[{unit}]", gates)
        if self.extra():
            flags = torch.rand(leading) < 0.4
            self.tensors["resets"] = flags.to(self.choice([torch.bool, self.dtype]))
        self.option("epsilon", 0.1)
        self.option("low_memory", True)
        self.rates("p", "recurrent_dropout")
        self.wanted.append("hy")
        return units if norm else 0, of_state

    def lstm(self):
        normed_units, of_state = self.recurrent(4, ["each_product", "summed_gates"], True)
        self.parameter("cx", *of_state, 5)
        for unit in range(normed_units):
            self.parameter(f"cell_norm_scale[{unit}]", 5)
            self.parameter(f"cell_norm_shift[{unit}]", 5)
        if self.option("lstm_state_clip_min", -0.3):
            self.options["lstm_state_clip_max"] = 0.4
        self.option("lstm_state_clip_nan", True)
        self.wanted.append("cy")
        self.want("cells")

    def gru(self):
        self.recurrent(3, ["each_product"])
        self.option("reset_before", True)

    def rnn(self):
        self.recurrent(1, ["each_product", "summed_gates"])
        self.option("nonlinearity", "relu")

    def multi_head_attention(self):
        samples, queries, d, heads = self.randint(1, 3), self.randint(1, 5), 8, 4
        self.options |= {"d_model": d, "n_heads": heads}
        key_heads, head_dim = (
            self.option("n_key_heads", 2) or heads,
            self.option("head_dim", 3) or 2,
        )
        value_dim = self.option("value_dim", 1) or head_dim
        batch = key_batch = self.side("query_", samples, queries)
        self.data("query", *[batch] * (batch > 1 or self.coin()), queries, d)
        keys, stacked, inputs = queries, self.extra(), [d, d, d]
        if self.coin():
            keys, inputs[1:] = self.randint(1, 5), [d, d] if stacked else [5, 5]
            key_batch = self.side("key_", samples, keys)
            leading = [key_batch] * (key_batch > 1 or self.tensors["query"].dim() == 3)
            self.data("key", *leading, keys, inputs[1])
            if self.coin():
                inputs[2] = d if stacked else 3
                self.data("value", *leading, keys, inputs[2])
        widths = [heads * head_dim, key_heads * head_dim, key_heads * value_dim]
        parts = list(zip(("query", "key", "value"), widths, inputs, strict=True))
        whole = [("qkv", sum(widths), d)]
        for part, width, columns in whole if stacked else parts:
            self.weight(part + "_weight", width, columns)
        for part, width, _ in whole if self.extra() else parts:
            self.parameter(part + "_bias", width)
        self.weight("output_weight", d, heads * value_dim)
        self.parameter("output_bias", d)
        if has_norm := self.block_norm("none"):
            self.parameter("norm_scale", d)
            self.parameter("norm_shift", d)
        if self.extra():
            key_batch, keys = samples, keys + 3
            self.data("key_cache", samples, key_heads, keys, head_dim)
            self.data("value_cache", samples, key_heads, keys, value_dim)
            self.integers("cache_lengths", torch.randint(4, (samples,)))
            self.wanted += ["next_key_cache", "next_value_cache", "next_cache_lengths"]
        self.core("key_score_bias", "score_bias", batch, key_batch, heads, queries, keys)
        self.option("add_residual", True)
        self.rates("dropout", "output_dropout")
        if self.extra():
            self.parameter("output_scale", d)
        self.output_norm(d, has_norm)
        if "key_cache" not in self.tensors:
            self.relative(4, heads * head_dim)
        if "key" not in self.tensors:
            self.of_self_attention(batch, heads, queries, head_dim)
        self.adapters(*(part + "_weight" for part in ("query", "key", "value", "qkv", "output")))

    def of_self_attention(self, batch, heads, queries, head_dim):
        if self.extra():
            self.parameter("query_norm_scale", head_dim)
            self.parameter("key_norm_scale", head_dim)
        rotated = self.option("rotary_dim", 2) or head_dim
        if rotated % 2 == 0 and self.extra():
            self.rotary("", batch, queries, rotated)
        self.position_bias(heads, queries, "query_offsets" in self.tensors)


def draw(name, seed, dtype=torch.float64):
    drawn = Draw(seed, dtype)
    getattr(drawn, name)()
    # float64 has nothing to round, so the decomposition and the kernels must still agree.
    has_option = any(option.name == "allow_bfloat16" for option in _native.operators[name].options)
    if has_option and dtype == torch.float64 and seed % 7 == 3:
        drawn.options["allow_bfloat16"] = True
    return Problem(name, drawn.tensors, drawn.options, tuple(drawn.wanted))


def uses(problem):
    chosen = {option for option, value in problem.options.items() if value is not None}
    return chosen | {slot_of(entry) for entry in problem.tensors} | set(problem.wanted)


def drops_everything(problem):
    return any(v == 1 for name, v in problem.options.items() if name == "p" or "dropout" in name)


@cache
def covering(name, dtype=torch.float64):
    """The problem that uses least, and then a few that together use the rest, richest first."""
    problems = sorted((draw(name, seed, dtype) for seed in range(60)), key=lambda p: len(uses(p)))
    problems = [p for p in problems if not drops_everything(p)]
    chosen, missing = problems[:1], set().union(*map(uses, problems))
    while missing := missing - uses(chosen[-1]):
        chosen.append(max(problems, key=lambda problem: len(uses(problem) & missing)))
    # Repeated calls must see the same table, and differences the true derivative.
    return [problem.without("max_norm") for problem in chosen]
