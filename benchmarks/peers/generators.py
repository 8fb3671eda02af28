"""A Llama checkpoint in other runtimes. What is converted for them is kept in the build folder."""

import ctypes
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from peers.encoders import kept

Prompts = list[list[int]]  # Of equal lengths.


class Engine(NamedTuple):
    generate: Callable[[Prompts, int], Any]  # That many greedy tokens, whatever they are.
    logits: Callable[[list[int]], Any]  # After each token of a text.


_GGUF_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "model.layers": "blk",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    "lm_head": "output",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
}


def _write_gguf(checkpoint: str, path: str) -> None:
    """In float32, and with no tokenizer."""
    from gguf import GGUFWriter
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)
    config, file = model.config, GGUFWriter(path, "llama")
    file.add_tokenizer_model("no_vocab")
    file.add_vocab_size(config.vocab_size)
    file.add_context_length(config.max_position_embeddings)
    file.add_block_count(config.num_hidden_layers)
    file.add_embedding_length(config.hidden_size)
    file.add_feed_forward_length(config.intermediate_size)
    file.add_head_count(config.num_attention_heads)
    file.add_head_count_kv(config.num_key_value_heads)
    file.add_layer_norm_rms_eps(config.rms_norm_eps)
    file.add_rope_freq_base(config.rope_parameters["rope_theta"])
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # It rotates neighbours, and transformers halves.
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        for ours, theirs in _GGUF_NAMES.items():
            name = name.replace(ours, theirs)
        file.add_tensor(name, weight.detach().numpy())
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def llama_cpp(checkpoint: str, kind: str, samples: int, tokens: int) -> Engine:
    """Through its C API, with flash attention and room for `samples` texts of `tokens`."""
    import llama_cpp as api
    from llama_cpp._logger import set_verbose

    def quantize(path: str) -> None:
        settings = api.llama_model_quantize_default_params()
        settings.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{kind}")
        exact = kept(checkpoint, "float32.gguf", lambda path: _write_gguf(checkpoint, path))
        if api.llama_model_quantize(exact.encode(), path.encode(), ctypes.byref(settings)):
            raise SystemExit(f"llama.cpp cannot quantise {checkpoint}")

    set_verbose(False)
    api.llama_backend_init()
    file = kept(checkpoint, f"{kind}.gguf", quantize)
    model = api.llama_model_load_from_file(file.encode(), api.llama_model_default_params())
    vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
    settings = api.llama_context_default_params()
    settings.n_ctx = settings.n_batch = samples * tokens
    settings.n_seq_max = samples
    settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
    settings.flash_attn_type = api.LLAMA_FLASH_ATTN_TYPE_ENABLED
    context = api.llama_init_from_model(model, settings)
    batch = api.llama_batch_init(samples * tokens, 0, 1)

    def step(texts: Prompts, past: int, wanted: int = 1) -> Any:
        """The logits of each text's last `wanted` tokens."""
        if not past:
            api.llama_memory_clear(api.llama_get_memory(context), False)
        places = [(sample, i) for sample, text in enumerate(texts) for i in range(len(text))]
        for row, (sample, i) in enumerate(places):
            batch.token[row], batch.pos[row] = texts[sample][i], past + i
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, sample
            batch.logits[row] = i >= len(texts[sample]) - wanted
        batch.n_tokens = len(places)
        if api.llama_decode(context, batch):
            raise SystemExit("llama.cpp cannot decode")
        shape = (len(texts) * wanted, vocabulary)
        return np.ctypeslib.as_array(api.llama_get_logits(context), shape)

    def generate(prompts: Prompts, count: int) -> Any:
        chosen = [step(prompts, 0).argmax(1, keepdims=True)]
        for past in range(len(prompts[0]), len(prompts[0]) + count - 1):
            chosen.append(step(chosen[-1].tolist(), past).argmax(1, keepdims=True))
        return np.hstack(chosen)

    return Engine(generate, lambda text: step([text], 0, len(text)).copy())


def openvino_genai(checkpoint: str) -> Engine:
    """With int8 weights. Its default attention would serve a repeated prompt from a cache."""
    import openvino
    from openvino_genai import LLMPipeline, TokenizedInputs

    def export(path: str) -> None:
        exporter = Path(sys.prefix, "optimum", "bin", "optimum-cli")
        options = ["--task", "text-generation-with-past", "--weight-format", "int8"]
        subprocess.check_call([exporter, "export", "openvino", "-m", checkpoint, *options, path])

    folder = kept(checkpoint, "openvino-int8", export)
    threads = {"INFERENCE_NUM_THREADS": torch.get_num_threads()}
    pipeline = LLMPipeline(folder, "CPU", ATTENTION_BACKEND="SDPA", **threads)

    def generate(prompts: Prompts, count: int) -> Any:
        ids = np.array(prompts)
        inputs = TokenizedInputs(openvino.Tensor(ids), openvino.Tensor(np.ones_like(ids)))
        return pipeline.generate(inputs, max_new_tokens=count, ignore_eos=True).tokens

    def logits(text: list[int]) -> Any:
        model = openvino.compile_model(f"{folder}/openvino_model.xml", "CPU", threads)
        ids, beams = np.array([text]), np.zeros(1, np.int32)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "beam_idx": beams}
        inputs["position_ids"] = np.arange(len(text))[None]
        return model.create_infer_request().infer(inputs)[0][0]

    return Engine(generate, logits)


def ctranslate2(checkpoint: str, kind: str) -> Any:
    """A Whisper or a Translator in int8."""
    import ctranslate2
    from ctranslate2.converters import TransformersConverter

    folder = kept(checkpoint, "ctranslate2", TransformersConverter(checkpoint).convert)
    model = getattr(ctranslate2.models if kind == "Whisper" else ctranslate2, kind)
    return model(folder, compute_type="int8", intra_threads=torch.get_num_threads())
