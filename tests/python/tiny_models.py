"""A tiny random model of any transformers architecture, and inputs that it accepts."""

import copy
import inspect
import math
import re

import torch
import transformers
from support import randomized
from transformers.models.auto import modeling_auto

WIDTH, HEADS, LAYERS, VOCABULARY, IMAGE, PATCH = 64, 4, 2, 160, 64, 16
HEAD = WIDTH // HEADS
WORDS = range(20, 90)  # The ids of text. Special tokens lie on either side.
MOST_ELEMENTS = 10_000_000


def _model_classes():
    """For each architecture, a head that generates if it has one, or else the barest model."""
    preferred = [
        "MODEL_FOR_IMAGE_TEXT_TO_TEXT",
        "MODEL_FOR_SPEECH_SEQ_2_SEQ",
        "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM",
        "MODEL_FOR_MASKED_LM",
        "MODEL_FOR_CAUSAL_LM",
        "MODEL",
    ]
    every = [name for name in vars(modeling_auto) if re.fullmatch("MODEL.*_MAPPING_NAMES", name)]
    classes = {}
    for mapping in [f"{name}_MAPPING_NAMES" for name in preferred] + every:
        for architecture, names in getattr(modeling_auto, mapping).items():
            classes.setdefault(architecture, names if isinstance(names, str) else names[0])
    return dict(sorted(classes.items()))


MODEL_CLASSES = _model_classes()

# The most that a config's field may be. The first pattern that matches the whole name decides.
LIMITS = {
    # Sizes of the signal, and numbers that only look like sizes.
    r".*(kernel|stride|mel_bins|indices|indexes|_offset).*|(input_)?feature_size": None,
    r"num_channels|type_vocab_sizes?|max_2d_position_embeddings": None,
    r".*vocab_size.*|.*_vocab": VOCABULARY,
    r"(.*_)?(image|img)_size|resolution|crop_size": IMAGE,
    r"max_.*_(embeddings|positions)|n_positions|n_ctx|max_seq_len": 256,
    r"sliding_window(_size)?|window_size|local_attention|attention_(window|chunk_size)": 4,
    r"(mamba_)?chunk_size|.*state_size|mamba_d_state": 8,
    r"(swa_)?qk_(rope|nope)_head_dim|rotary_dim": HEAD // 2,
    r"mamba_d_head": 2 * HEAD,
    r"(.*_)?(head_dim|head_size|d_head|dim_head|d_kv|kv_channels|headdim)": HEAD,
    r"linear_num_key_heads": HEADS // 2,
    r".*heads(_per_.*)?|n_head|.*_groups": HEADS,
    r".*experts_per_tok.*|moe_topk|moe_k|top_k_experts|n_group": 2,
    r".*_experts|zero_expert_num": 8,
    r"topk_group": 1,
    r"num_(queries|denoising|query_tokens)|.*_proposals|.*latents": 8,
    r"num_(quantizers|codebooks|filters)|n_codebooks": 4,
    r"(moe|.*expert).*_size": WIDTH // 2,
    r".*(intermediate|ffn|feed_?forward|mlp|inner).*(size|dim)|.*(d_ff|dff|d_inner)": 96,
    r"dim_(ff|feedforward)|intermediate_size_mlp": 96,
    r"depths|stage_numb_of_layers|stage_num_blocks|block_sizes|num_block_repeats": LAYERS,
    r".*(size|dim|channel|width|unit|rank|feature|filter)s?(_per_.*|_global)?": WIDTH,
    r"d_model|n_embd|d_embed|d_latents|dim_.*|num_embeddings": WIDTH,
}
DEPTH = r"(.*_)?(layers|n_layer|depth|num_blocks)"
LAYER_NUMBERS = r".*(_index|_indexe|_indice|_idx|_layer|layer_id|hook_id)s|vision_feature_layer"
TOKEN_IDS = r".*(token_(ids?|index)|(pad|bos|eos)_(id|index)|suppress_tokens)"

# For fields that some default configs leave empty, though their models need them.
UNSET = {
    "vocab_size": VOCABULARY,
    "head_dim": HEAD,
    "num_key_value_heads": HEADS,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "num_experts": 8,
    "top_k_experts": 2,
    "moe_intermediate_size": WIDTH // 2,
    "prediction_length": 4,
    "context_length": 8,
}

RESNET = {
    "model_type": "resnet",
    "embedding_size": HEAD,
    "hidden_sizes": [WIDTH] * 4,
    "depths": [1] * 4,
}
SHARED_CACHE = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
}
# Where the rules do not give a config that holds together, by a pattern of its model type.
OVERRIDES = {
    "bamba": {"attn_layer_indices": [1]},
    "blip-2|instructblip": {"image_token_index": VOCABULARY - 1},
    "chameleon": {"vocabulary_map": {"<image>": VOCABULARY - 1}},
    "dac|dac_.*": {"encoder_hidden_size": 4},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "detr|conditional_detr|dab-detr|deformable_detr|table-transformer": {
        "backbone_config": RESNET
    },  # Not timm's.
    "esm": {"pad_token_id": 1},
    "esmc": {"vocab_size": VOCABULARY},
    "falcon_h1": {"mamba_d_ssm": 2 * WIDTH, "mamba_d_head": 2 * HEAD},
    "fastspeech2_conformer|speecht5|vits": {"vocab_size": VOCABULARY},
    "gemma3n_text": SHARED_CACHE
    | {"intermediate_size": [96] * 4, "activation_sparsity_pattern": [0.95, 0.0] * 2},
    "gemma3|shieldgemma2|t5gemma2_encoder": {"mm_tokens_per_image": 4},
    "gemma4_text": SHARED_CACHE | {"per_layer_config": {i: {"head_dim": 2 * HEAD} for i in (1, 3)}},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "groupvit_vision_model": {
        "num_hidden_layers": 6,
        "num_group_tokens": [8, 4, 0],
        "num_output_groups": [8, 4, 4],
    },
    "hunyuan_vl_text": {"rope_parameters": {"rope_theta": 1e4, "mrope_section": [2, 2, 2, 2]}},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "layoutlmv3": {"coordinate_size": 8, "shape_size": 16, "input_size": IMAGE},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "lilt": {"hidden_size": 96},
    "llama4_vision_model": {"intermediate_size": 4 * WIDTH},
    "llava_next|llava_next_video|llava_onevision": {"image_grid_pinpoints": [[IMAGE, IMAGE]]},
    "mamba2": {"head_dim": 2 * HEAD},
    "qwen(2_5_omni|3_omni_moe)_thinker": {"vision_start_token_id": VOCABULARY - 1},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds_dim": [HEAD, WIDTH - HEAD]},
    "superpoint": {"keypoint_decoder_dim": 65},
    "swin|donut-swin": {"window_size": 2},
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
}
OPTIONAL_PARTS = {"gemma4": {"vision_config": {}}, "embedding_gemma2": {"vision_config": {}}}
# These split a rotary embedding among time, height and width, in sections that no config lists.
SPLIT_ROTARY = r"(qwen2(_5)?_(vl|omni)|glm4v(_moe)?|glm_image|glm_ocr|ernie4_5_vl_moe)_text"


def _is_list(value):
    return isinstance(value, list | tuple)


def _limited(name, value):
    if _is_list(value):
        return type(value)(_limited(name, item) for item in value)
    if type(value) is not int:
        return value
    # Patches must divide the image, and heads the width.
    if name == "patch_size" and value > PATCH // 2:
        return PATCH
    if name.endswith("heads") and value == 3:
        return HEADS
    limit = next((most for rule, most in LIMITS.items() if re.fullmatch(rule, name)), None)
    return value if limit is None else min(value, limit)


def _drop_layers(fields, name):
    """Keeps the first layer of each kind, with its entry in every list that has one per layer."""
    layers = range(fields[name])
    lists = {key: v for key, v in fields.items() if _is_list(v) and len(v) == len(layers) > 4}
    kinds = [[entries[i] for key, entries in lists.items() if "type" in key] for i in layers]
    kept = [i for i in layers if kinds[i] not in kinds[:i]]
    kept = kept if len(kept) >= LAYERS else range(LAYERS)
    fields[name] = len(kept)
    fields |= {key: [entries[i] for i in kept] for key, entries in lists.items()}
    if name == "num_hidden_layers" and (exceptions := fields.get("per_layer_config")):
        fields["per_layer_config"] = {
            kept.index(int(i)): {key: _limited(key, value) for key, value in exception.items()}
            for i, exception in exceptions.items()
            if int(i) in kept
        }


def _renumber_layers(fields):
    """Points what names a dropped layer at the layers that are left."""
    depth = fields.get("num_hidden_layers", fields.get("depth", LAYERS))
    if type(depth) is not int or "depths" in fields:
        return
    for name, value in fields.items():
        if re.fullmatch(LAYER_NUMBERS, name) and _is_list(value):
            if any(type(i) is int and i >= depth for i in value):
                fields[name] = list(range(depth))[-len(value) :]
        elif name in ("first_k_dense_replace", "num_dense_layers", "max_window_layers") and value:
            fields[name] = 1


def _reconcile(small, fields):
    """Restores the relations between fields that limiting each alone has broken."""
    if type(heads := fields.get("num_attention_heads")) is int:
        small["num_attention_heads"] = HEADS
        if type(shared := fields.get("num_key_value_heads")) is int:
            small["num_key_value_heads"] = HEADS if shared == heads else min(shared, HEADS // 2)
    if "qk_rope_head_dim" in fields:
        small.pop("qk_head_dim", None)
        if fields.get("head_dim") == fields["qk_rope_head_dim"]:
            small["head_dim"] = small["qk_rope_head_dim"]
    if "depths" in fields and type(fields.get("embed_dim")) is int:
        small["embed_dim"] = HEAD  # Each stage doubles it.
    if "spatial_merge_size" in fields and "window_size" in fields:
        small["window_size"] = 2 * PATCH  # In pixels.
    if "stage_names" in fields and "num_hidden_layers" in fields and "depths" not in fields:
        stages = len(fields.get("out_indices") or [0])  # A backbone gives its neck one from each.
        small["num_hidden_layers"] = depth = max(stages, LAYERS)
        small |= {"out_features": None, "out_indices": list(range(depth + 1))[-stages:]}
    rope = fields.get("rope_parameters") or {}
    if "mrope_section" in rope or re.fullmatch(SPLIT_ROTARY, fields.get("model_type", "")):
        pairs = int(small.get("qk_rope_head_dim", HEAD) * rope.get("partial_rotary_factor", 1)) // 2
        small["rope_parameters"] = rope | {
            "mrope_section": [pairs // 3] * 2 + [pairs - pairs // 3 * 2]
        }


def _shrunk(fields, new_ids):
    """A config's fields, made small. `new_ids` moves a token alike in all sub-configs."""

    def moved(token):
        if _is_list(token):
            return [moved(item) for item in token]
        if type(token) is not int or token < WORDS.start:
            return token
        return new_ids.setdefault(token, WORDS.stop + len(new_ids))

    small = {}
    for name, value in fields.items():
        if isinstance(value, dict) and (name.endswith("config") or "model_type" in value):
            small[name] = value if name == "per_layer_config" else _shrunk(value, new_ids)
        elif re.fullmatch(TOKEN_IDS, name):
            small[name] = moved(value)
        else:
            small[name] = UNSET.get(name) if value is None else _limited(name, value)
    for name, value in fields.items():
        if type(value) is int and value > LAYERS and re.fullmatch(DEPTH, name):
            _drop_layers(small, name)
    _renumber_layers(small)
    _reconcile(small, fields)
    for pattern, overrides in OVERRIDES.items():
        if re.fullmatch(pattern, fields.get("model_type", "")):
            small |= overrides
    return small


def tiny_model(architecture, implementation):
    """The same one every time, in eval mode."""
    default = transformers.AutoConfig.for_model(
        architecture, **OPTIONAL_PARTS.get(architecture, {})
    )
    fields = _shrunk(default.to_dict(), {})
    model_class = getattr(transformers, MODEL_CLASSES[architecture])

    def build():
        config = type(default).from_dict(copy.deepcopy(fields))
        # By default each part takes sdpa if it can. Asking for it by name insists on all.
        asked = None if implementation == "sdpa" else implementation
        return model_class._from_config(config, attn_implementation=asked, dtype=torch.float32)

    with torch.device("meta"):
        outline = build()
    elements = sum(t.numel() for t in (*outline.parameters(), *outline.buffers()))
    if elements > MOST_ELEMENTS:
        raise ValueError(f"it still has {elements:,} elements")
    torch.manual_seed(0)
    return randomized(build()).eval()


def _setting(config, names, default=None):
    values = (getattr(config, name, None) for name in names.split())
    return next((value for value in values if value is not None), default)


def _part(config, names):
    return _setting(config, names, config)


def _pair(value):
    return tuple(value[-2:]) if isinstance(value, list | tuple) else (value, value)


def _words(length):
    return torch.randint(WORDS.start, WORDS.stop, (2, length))


def _images(config, accepted):
    """The forms in which models take a picture for each of two samples."""
    vision = _part(config, "vision_config backbone_config")
    channels = _setting(vision, "num_channels in_channels", 3)
    channels = channels if type(channels) is int else 3
    size = _pair(_setting(vision, "image_size", IMAGE))
    pixels = torch.randn(2, channels, *size)
    patch = channels * math.prod(_pair(_setting(vision, "patch_size", PATCH)))
    sizes = {"image_sizes": torch.tensor([size] * 2)} if "image_sizes" in accepted else {}
    frames = _setting(vision, "num_frames frames_per_clip", 2)
    for grid in accepted & {"image_grid_thw", "grid_thw"}:
        patches = torch.randn(32, patch * _setting(vision, "temporal_patch_size patch_temporal", 1))
        for form in (patches, patches.view(32, channels, -1, PATCH)):
            yield {
                "pixel_values" if "pixel_values" in accepted else "hidden_states": form,
                grid: torch.tensor([[1, 4, 4]] * 2),
            }
    for positions in accepted & {"image_position_ids", "pixel_position_ids"}:
        grid = torch.cartesian_prod(torch.arange(6), torch.arange(6)).expand(2, -1, -1)
        yield {"pixel_values": torch.rand(2, 36, patch), positions: grid}
    if "spatial_shapes" in accepted:
        yield {
            "pixel_values": torch.randn(2, 16, patch),
            "spatial_shapes": torch.tensor([[4, 4]] * 2),
            "pixel_attention_mask": torch.ones(2, 16, dtype=torch.long),
        }
    if "pixel_values" in accepted:
        yield {"pixel_values": pixels}
        yield {"pixel_values": pixels} | sizes
        for count in (1, 2, frames):
            yield {"pixel_values": torch.randn(2, count, channels, *size)} | sizes
    elif "pixel_values_videos" in accepted:
        yield {"pixel_values_videos": torch.randn(2, frames, channels, *size)}


def _sounds(config, accepted):
    """Waveforms and spectrograms, with time along either axis."""
    audio = _part(config, "audio_config encoder_config")
    bins = _setting(
        audio,
        "num_mel_bins feature_projection_input_dim input_feat_per_channel input_dim feature_size",
        80,
    )
    frames = 2 * _setting(audio, "max_source_positions", 24)
    if "input_features" in accepted:
        for shape in ((bins, frames), (48, bins)):
            features = {"input_features": torch.randn(2, *shape)}
            for mask in accepted & {"input_features_mask", "feature_attention_mask"}:
                yield features | {
                    mask: torch.ones(2, 48 if shape[1] == bins else frames, dtype=torch.long)
                }
            yield features
    if "input_values" in accepted:
        for shape in ((3200,), (1, 3200), (_setting(audio, "max_length", 48), bins)):
            yield {"input_values": torch.randn(2, *shape)}


def _with_placeholders(model, text, signal):
    """The text with a token for each of the signal's features, where the model splices them in."""
    kind = "image" if "pixel_values" in signal else "audio"
    placeholder = _setting(model.config, f"{kind}_token_id {kind}_token_index")
    encode = getattr(model, f"get_{kind}_features", None) or getattr(
        model.base_model, f"get_{kind}_features", None
    )
    if placeholder is None or encode is None:
        return text
    features = encode(**signal, return_dict=True).pooler_output
    features = [features] if isinstance(features, torch.Tensor) else features
    count = sum(part.numel() // part.shape[-1] for part in features) // 2
    ids = torch.cat([_words(5), torch.full((2, count), placeholder), _words(5)], 1)
    spliced = {"input_ids": ids}
    if accepts(model, "mm_token_type_ids"):
        spliced["mm_token_type_ids"] = (ids == placeholder).long()
    return text | spliced


def _series(config, accepted):
    steps = _setting(config, "context_length", 8) + max(_setting(config, "lags_sequence", [0]))
    if "past_time_features" in accepted:
        yield {
            "past_values": torch.randn(2, steps),
            "past_observed_mask": torch.ones(2, steps),
            "past_time_features": torch.randn(2, steps, 0),
            "future_values": torch.randn(2, config.prediction_length),
            "future_time_features": torch.randn(2, config.prediction_length, 0),
        }
    elif "past_values" in accepted:
        for shape in ((steps, 1), (steps,)):
            yield {"past_values": torch.randn(2, *shape)}


def _companions(config, accepted):
    """What a few models need beside their text or signal."""
    companions = {
        "bbox": torch.randint(100, (2, 12, 4)).sort().values,
        "qformer_input_ids": _words(4),
        "task_inputs": _words(_setting(config, "task_seq_len", 1)),
        "visual_feats": torch.randn(2, 4, WIDTH),
        "visual_pos": torch.rand(2, 4, 4),
    }
    return {name: value for name, value in companions.items() if name in accepted}


@torch.no_grad()
def tiny_inputs(model):
    """The fullest inputs that the model runs on, for two samples and without a mask.

    Also the error that its pictures or sounds gave, if it runs only on its text.
    """
    torch.manual_seed(0)
    config, accepted = model.config, set(inspect.signature(model.forward).parameters)
    text = {"input_ids": _words(12)} if "input_ids" in accepted else {}
    common = _companions(config, accepted)
    if "decoder_input_ids" in accepted:
        common["decoder_input_ids"] = _words(5)
    signals = [form for kind in (_images, _sounds, _series) for form in kind(config, accepted)]
    forms = [(text, signal) for signal in signals]
    forms += [(text, {})] + [({}, signal) for signal in signals if text]
    errors = []
    for words, signal in forms:
        try:
            inputs = signal | common
            inputs |= _with_placeholders(model, words, signal) if words and signal else words
            model(**inputs)
        except Exception as error:
            errors.append(error)
        else:
            return inputs, errors[0] if errors and not signal else None
    raise errors[0]


def accepts(model, argument):
    return argument in inspect.signature(model.forward).parameters


def padded(model, inputs, side):
    """The inputs with a mask over one end of the second sample, or None if they are no sequence."""
    sequence = next(
        (inputs[k] for k in ("input_ids", "input_features", "input_values") if k in inputs), None
    )
    if sequence is None or not accepts(model, "attention_mask"):
        return None
    length = sequence.shape[1]
    hidden = 4 if "input_ids" in inputs else length // 3  # No placeholder is among them.
    mask = (torch.arange(length) < torch.tensor([[length], [length - hidden]])).long()
    return inputs | {"attention_mask": mask if side == "right" else mask.flip(1)}
