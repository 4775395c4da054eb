"""``graphs=True``: each region's trace is replayed, and a dense decoder's layers as one chain."""

from portable_fusions.replay.decoder import Decoder, DecoderForward, is_decoder
from portable_fusions.replay.traces import BUDGET, Replays

__all__ = ["BUDGET", "Decoder", "DecoderForward", "Replays", "is_decoder"]
