"""``graphs=True``: a decoding step's layers are replayed, around eager's cache and attention."""

from portable_fusions.replay.decoder import Decoder, DecoderForward, is_decoder

__all__ = ["Decoder", "DecoderForward", "is_decoder"]
