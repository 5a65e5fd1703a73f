"""Plain PyTorch modules: tensors in, tensors out. Shapes: B images, N tokens, C channels, K slots, D slot size."""

from slotrae.nn.backbone import Backbone, load_backbone
from slotrae.nn.baselines import AutoregressiveDecoder, BroadcastDecoder
from slotrae.nn.cues import CueNetwork
from slotrae.nn.custom import BackboneProtocol, GrouperProtocol
from slotrae.nn.denoiser import Denoiser
from slotrae.nn.features import FeatureSpace
from slotrae.nn.grouper import Grouper
from slotrae.nn.inpainting_decoder import InpaintingDecoder
from slotrae.nn.layers import coordinates
from slotrae.nn.pixel_decoder import PixelDecoder
from slotrae.nn.scorer import InstanceScorer
from slotrae.nn.slot_attention import SlotAttention

__all__ = [
    "AutoregressiveDecoder",
    "Backbone",
    "BackboneProtocol",
    "BroadcastDecoder",
    "CueNetwork",
    "Denoiser",
    "FeatureSpace",
    "Grouper",
    "GrouperProtocol",
    "InpaintingDecoder",
    "InstanceScorer",
    "PixelDecoder",
    "SlotAttention",
    "coordinates",
    "load_backbone",
]
