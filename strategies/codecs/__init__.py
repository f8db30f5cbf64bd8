"""Codecs: what travels in place of a whole model."""

from .base import Codec, NoCompression, Payload
from .quantizers import Float16, Int8, Sign
from .top_k import TopK

__all__ = ["CODECS", "Codec", "Float16", "Int8", "NoCompression", "Payload", "Sign", "TopK"]

CODECS: dict[str, type[Codec]] = {kind.name: kind for kind in (NoCompression, Float16, Int8, TopK, Sign)}
