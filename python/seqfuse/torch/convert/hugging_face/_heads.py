"""What lies around the layers of each model that generates: the way from ids, and to logits."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Head:
    """The defaults are Llama's."""

    # Paths from the model.
    decoder: str = "model"  # It loops over the layers.
    projection: str = "lm_head"
    logits_bias: str | None = None
    output: str = "CausalLMOutputWithPast"  # In transformers.modeling_outputs.

    # Paths from the decoder.
    words: str = "embed_tokens"
    words_scale: str | None = None
    positions: str | None = None  # A table, whose rows may start at its `offset`.
    embedding_norm: str | None = None
    rotary: str | None = "rotary_emb"
    final_norm: str | None = "norm"

    rotary_by_type: bool = False  # Each of the config's layer_types has angles of its own.
    sliding: str | None = None  # The config's sliding_window holds in "all" layers, or "by type".
    masks_memory: bool = True
    scaled_if: str | None = None  # A config field: the last states are divided by sqrt(d_model).
    unless: tuple[str, ...] = ()  # Config fields that ask for more than is described here.


_QWEN = Head(sliding="by type")
_PAIR = Head(decoder="model.decoder", output="Seq2SeqLMOutput", rotary=None, final_norm=None)
_BART = replace(_PAIR, positions="embed_positions", logits_bias="final_logits_bias")
_T5 = replace(_PAIR, decoder="decoder", final_norm="final_layer_norm")

HEADS = {
    "LlamaForCausalLM": Head(),
    "MistralForCausalLM": Head(sliding="all"),
    "Phi3ForCausalLM": Head(sliding="all"),
    "Qwen2ForCausalLM": _QWEN,
    "Qwen3ForCausalLM": _QWEN,
    "Gemma3ForCausalLM": replace(
        _QWEN,
        rotary_by_type=True,
        unless=("final_logit_softcapping", "use_bidirectional_attention"),
    ),
    "GPT2LMHeadModel": Head(
        decoder="transformer",
        output="CausalLMOutputWithCrossAttentions",
        words="wte",
        positions="wpe",
        rotary=None,
        final_norm="ln_f",
        unless=("add_cross_attention",),
    ),
    "BartForConditionalGeneration": replace(_BART, embedding_norm="layernorm_embedding"),
    "MarianMTModel": replace(_BART, words_scale="embed_scale"),
    "WhisperForConditionalGeneration": replace(
        _PAIR,
        projection="proj_out",
        positions="embed_positions",
        final_norm="layer_norm",
        masks_memory=False,
    ),
    "T5ForConditionalGeneration": replace(_T5, scaled_if="scale_decoder_outputs"),
    "MT5ForConditionalGeneration": _T5,
}
