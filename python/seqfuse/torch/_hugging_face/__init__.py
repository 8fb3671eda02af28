"""Hugging Face models. This package is imported only once transformers has been."""

from seqfuse.torch._hugging_face._attention import (
    restore_attention,
    use_our_attention,
    uses_our_attention,
)
from seqfuse.torch._hugging_face._classes import convert, fuse_whole, revert
from seqfuse.torch._hugging_face._layer import FusedLayer

__all__ = [
    "FusedLayer",
    "convert",
    "fuse_whole",
    "restore_attention",
    "revert",
    "use_our_attention",
    "uses_our_attention",
]
