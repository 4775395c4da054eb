"""``graphs=True``: replays each region's trace, an owner's blocks whole, and a decoder's layers."""

from portable_fusions.replay.budget import BUDGET
from portable_fusions.replay.decoder import Decoder, DecoderForward, is_decoder
from portable_fusions.replay.owners import Owner, OwnerForward
from portable_fusions.replay.traces import Replays

__all__ = ["BUDGET", "Decoder", "DecoderForward", "Owner", "OwnerForward", "Replays", "is_decoder"]
