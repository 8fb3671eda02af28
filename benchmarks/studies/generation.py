"""Generating in int8, under transformers' generate() and from the loader, beside other runtimes."""

import copy
import time
from collections.abc import Callable, Iterator
from difflib import SequenceMatcher
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from harness import timing
from harness.timing import Times, race, read_bandwidth
from peers import generators
from peers.comparison import header, milliseconds
from peers.generators import Engine, Prompts
from studies import english
from studies.families import pretrained

import seqfuse
import seqfuse.torch as sf

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-360M"
OURS = ("generate()", "load_generator")
PEERS = ("llama.cpp Q8_0", "OpenVINO GenAI int8")
GREEDY = {"temperature": 0, "end_tokens": [], "reuse_prefix": False}


class Row(NamedTuple):
    checkpoint: str
    samples: int
    prompt: int
    steps: int  # After the first token. With none, the prompt is timed.


ROWS = {
    "135M, a prompt of 512": Row(SMALL, 1, 512, 0),
    "135M, decoding": Row(SMALL, 1, 32, 96),
    "135M, after 2,000 tokens": Row(SMALL, 1, 2000, 96),
    "135M, a batch of 8": Row(SMALL, 8, 32, 64),
    "360M, decoding": Row(LARGE, 1, 32, 64),
    "360M, a batch of 3 after 300 tokens": Row(LARGE, 3, 300, 40),
}


@cache
def _tokenizer(checkpoint: str) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(checkpoint)


@cache
def _manual(checkpoint: str) -> list[int]:
    return _tokenizer(checkpoint)("\n\n".join(english.paragraphs()), verbose=False).input_ids


@cache
def engines_at(checkpoint: str, precision: str) -> dict[str, Engine]:
    model = pretrained(checkpoint, "AutoModelForCausalLM")
    # At int4 the loader keeps no tied table, and so has the logits of a model that keeps none.
    frozen = sf.freeze(model, precision=precision, keep_original=precision != "int4")
    loaded = seqfuse.load_generator(checkpoint, precision=precision)

    def converted(prompts: Prompts, count: int) -> Any:
        ids = torch.tensor(prompts)
        settings = {"max_new_tokens": count, "eos_token_id": None, "pad_token_id": 0}
        return frozen.generate(ids, attention_mask=torch.ones_like(ids), **settings)[:, -count:]

    def without_torch(prompts: Prompts, count: int) -> Any:
        return loaded.generate(prompts, max_new_tokens=count, **GREEDY, draft=False)

    def logits(text: list[int]) -> Any:
        return frozen(torch.tensor([text])).logits[0]

    return {OURS[0]: Engine(converted, logits), OURS[1]: Engine(without_torch, logits)}


def _engines(row: Row) -> dict[str, Engine]:
    return engines_at(row.checkpoint, "int8") | {
        PEERS[0]: generators.llama_cpp(row.checkpoint, "Q8_0", row.samples, row.prompt + 256),
        PEERS[1]: generators.openvino_genai(row.checkpoint),
    }


def _race_steps(calls: dict[str, Callable[[int], Any]], steps: int) -> Times:
    """Each call makes that many tokens. The steps' time leaves out that of the first token."""

    def seconds(name: str, count: int) -> float:
        start = time.perf_counter()
        calls[name](count)
        return time.perf_counter() - start

    turns: dict[str, list[float]] = {name: [] for name in calls}
    for call in calls.values():
        call(4)
    for number in range(timing.ROUNDS):
        for name in list(calls)[:: 1 if number % 2 else -1]:
            time.sleep(timing.SECONDS_TO_GO_QUIET)
            first = seconds(name, 1)
            turns[name].append(seconds(name, 1 + steps) - first if steps else first)
    return Times(turns)


def race_row(row: Row, engines: dict[str, Engine]) -> Times:
    text = _manual(row.checkpoint)
    prompts = [text[first : first + row.prompt] for first in range(0, 997 * row.samples, 997)]

    calls = {name: partial(engine.generate, prompts) for name, engine in engines.items()}
    return _race_steps(calls, row.steps)


def _bytes_a_step(row: Row) -> float:
    """A byte for each weight, and two for each number in the cache."""
    from transformers import AutoConfig

    c = AutoConfig.from_pretrained(row.checkpoint)
    keys = c.num_key_value_heads * c.head_dim
    layer = c.hidden_size * (2 * c.hidden_size + 2 * keys + 3 * c.intermediate_size)
    layer += 2 * 2 * keys * row.samples * (row.prompt + row.steps / 2)
    return c.num_hidden_layers * layer + c.vocab_size * c.hidden_size


def _decoder_row(title: str, times: Times, bandwidth: float) -> str:
    row = ROWS[title]
    tokens = row.samples * (row.steps or row.prompt)
    fastest = min(PEERS, key=times.__getitem__)
    cells = [title, *(f"{tokens / seconds:,.0f}" for seconds in times.values())]
    cells += [str(times.ratio(fastest, name)) for name in OURS]
    cells.append(", ".join(f"{times.ratio(PEERS[0], name).median:.2f}x" for name in OURS))
    shares = (row.steps * _bytes_a_step(row) / times[name] / bandwidth for name in OURS)
    cells.append(", ".join(f"{share:.0%}" for share in shares) if row.steps else "-")
    return f"| {' | '.join(cells)} |"


@cache
def _exact(checkpoint: str) -> tuple[Any, Any]:
    """2,048 tokens in texts of 512, and what float32 predicts."""
    texts = torch.tensor(_manual(checkpoint)[20_000:22_048]).view(-1, 512)
    return texts, pretrained(checkpoint, "AutoModelForCausalLM")(texts).logits.log_softmax(-1)


def divergence(checkpoint: str, engine: Engine) -> float:
    texts, exact = _exact(checkpoint)
    logits = torch.stack([torch.as_tensor(engine.logits(text)) for text in texts.tolist()])
    return float((exact.exp() * (exact - logits.log_softmax(-1))).sum(-1).mean())


def _divergences(checkpoint: str) -> str:
    engines = _engines(Row(checkpoint, 1, 512, 0))
    cells = [f"{divergence(checkpoint, engines[name]):.4f}" for name in (OURS[0], *PEERS)]
    return f"| {checkpoint.split('/')[1]} | {' | '.join(cells)} |"


def _copying() -> str:
    """The model repeats a passage, so drafts from its prompt come true."""
    passage = "\n".join(english.paragraphs()[200:204])
    prompt = _tokenizer(SMALL)(f"{passage}\n\nOnce more:\n\n{passage[:60]}").input_ids
    loaded = seqfuse.load_generator(SMALL, precision="int8")
    plain = loaded.generate(prompt, max_new_tokens=128, **GREEDY, draft=False)
    if loaded.generate(prompt, max_new_tokens=128, **GREEDY) != plain:
        raise SystemExit("drafting has changed the tokens")
    peer = generators.llama_cpp(SMALL, "Q8_0", 1, len(prompt) + 128)
    calls = {"ours": lambda count: loaded.generate(prompt, max_new_tokens=count, **GREEDY)}
    times = _race_steps(calls | {"peer": partial(peer.generate, [prompt])}, 127)
    rates = f"{127 / times['ours']:,.0f} | {127 / times['peer']:,.0f}"
    ratio = times.ratio("peer", "ours")
    return f"| 135M, copying, with drafts | - | {rates} | - | - | {ratio} | - | - |"


Search = Callable[[int], list[list[int]]]  # From a number of beams to each source's tokens.


def _whisper(checkpoint: str) -> tuple[Any, Callable[[Any], Search], Search]:
    from ctranslate2 import StorageView
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(checkpoint)
    # In every engine, Whisper-base gives up on the manual's first paragraph after one word.
    sound = english.speech(english.paragraphs()[100:110], 30, pause=0).numpy()
    features = processor(sound, sampling_rate=16_000, return_tensors="pt").input_features
    start = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    peer = generators.ctranslate2(checkpoint, "Whisper")

    def search_of(model: Any) -> Search:
        return lambda beams: model.generate(features, language="en", num_beams=beams).tolist()

    def peer_search(beams: int) -> list[list[int]]:
        sources = StorageView.from_array(np.ascontiguousarray(features))
        return peer.generate(sources, [start], beam_size=beams)[0].sequences_ids

    return pretrained(checkpoint, "AutoModelForSpeechSeq2Seq"), search_of, peer_search


def _translation(checkpoint: str) -> tuple[Any, Callable[[Any], Search], Search]:
    tokenizer = _tokenizer(checkpoint)
    sentences = [text for text in english.paragraphs() if 80 < len(text) < 140][:16]
    texts = [f"translate English to German: {sentence}" for sentence in sentences]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    pieces = [tokenizer.convert_ids_to_tokens(ids) for ids in tokenizer(texts).input_ids]
    peer = generators.ctranslate2(checkpoint, "Translator")

    def search_of(model: Any) -> Search:
        return lambda beams: model.generate(**batch, num_beams=beams, max_new_tokens=48).tolist()

    def peer_search(beams: int) -> list[list[int]]:
        results = peer.translate_batch(pieces, beam_size=beams, max_decoding_length=48)
        return [tokenizer.convert_tokens_to_ids(result.hypotheses[0]) for result in results]

    return pretrained(checkpoint, "AutoModelForSeq2SeqLM"), search_of, peer_search


SEARCHES = {
    "Whisper-base, 30 s of speech": (_whisper, "openai/whisper-base", (1, 5)),
    "Flan-T5-small, 16 sentences": (_translation, "google/flan-t5-small", (4,)),
    "Whisper-tiny, 30 s of speech": (_whisper, "openai/whisper-tiny", (3,)),
}


def _agreement(checkpoint: str, found: list[list[int]], exact: list[list[int]]) -> str:
    """The share of float32's words that come out the same, and how many there are."""

    def words(texts: list[list[int]]) -> list[str]:
        return " ".join(
            _tokenizer(checkpoint).batch_decode(texts, skip_special_tokens=True)
        ).split()

    same = SequenceMatcher(None, words(found), words(exact), autojunk=False).ratio()
    return f"{same:.0%} of {len(words(found))}"


def _search_rows(title: str) -> Iterator[str]:
    make, checkpoint, widths = SEARCHES[title]
    stock, search_of, peer = make(checkpoint)
    ours = search_of(sf.freeze(copy.deepcopy(stock), precision="int8"))
    exact = search_of(sf.freeze(stock))
    for beams in widths:
        times = race({"ours": lambda b=beams: ours(b), "peer": lambda b=beams: peer(b)})
        expected = exact(beams)
        cells = [title, str(beams), *map(milliseconds, times.values())]
        cells.append(str(times.ratio("peer", "ours")))
        cells += [_agreement(checkpoint, search(beams), expected) for search in (ours, peer)]
        yield f"| {' | '.join(cells)} |"


@torch.no_grad()
def generation(pattern: str) -> Iterator[str]:
    """A pattern picks among the rows, or is "KL"."""
    # On a shared host the bandwidth may halve for a while, so the limit is the best that is seen.
    times, bandwidth = {}, read_bandwidth()
    for title in (title for title in ROWS if pattern in title):
        times[title] = race_row(ROWS[title], _engines(ROWS[title]))
        bandwidth = max(bandwidth, read_bandwidth())
    yield header(
        "SmolLM2 in int8, in tokens a second",
        *("Row", *OURS, *PEERS, *(f"{name} over the faster peer" for name in OURS)),
        *("Both over llama.cpp", f"Their shares of {bandwidth / 1e9:.0f} GB/s"),
    )
    yield from (_decoder_row(title, times[title], bandwidth) for title in times)
    if pattern in "135M, copying":
        yield _copying()
    if pattern in ("", "KL"):
        yield header("KL divergence from float32", "Checkpoint", "seqfuse int8", *PEERS)
        yield from map(_divergences, (SMALL, LARGE))
    yield header(
        "Encoder-decoders in int8 under generate(), in ms",
        *("Row", "Beams", "seqfuse", "CTranslate2", "Ratio"),
        *("Our words that are float32's", "CTranslate2's"),
    )
    for title in (title for title in SEARCHES if pattern in title):
        yield from _search_rows(title)
