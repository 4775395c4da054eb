"""``graphs=True``: each region's trace is replayed, and a decoder's layers as one chain."""

from portable_fusions.replay.budget import BUDGET
from portable_fusions.replay.decoder import Decoder, DecoderForward, is_decoder
from portable_fusions.replay.traces import Replays

__all__ = ["BUDGET", "Decoder", "DecoderForward", "Replays", "is_decoder"]
