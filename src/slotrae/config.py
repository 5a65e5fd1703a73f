"""Validated settings. The defaults are the paper's; `slotrae.presets` holds the named combinations."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from numbers import Integral
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, PositiveFloat, TypeAdapter, ValidationError

from slotrae.errors import SettingsError

MAX_SLOTS = 64
MAX_SAMPLER_STEPS = 1000

Fraction = Annotated[float, Field(ge=0, le=1)]
# These upper bounds keep sizes and step counts from overflowing.
Weight = Annotated[float, Field(ge=0, le=1e6)]
NonNegativeInt = Annotated[int, Field(ge=0, le=2**20)]
PositiveInt = Annotated[int, Field(ge=1, le=2**20)]
# These reject a network during validation, where building it would take minutes or exhaust the memory.
Depth = Annotated[int, Field(ge=1, le=64)]
DepthOrZero = Annotated[int, Field(ge=0, le=64)]
Width = Annotated[int, Field(ge=1, le=4096)]
WidthOrZero = Annotated[int, Field(ge=0, le=4096)]


class Strict:
    """Makes pydantic reject unknown fields and non-finite numbers."""

    __pydantic_config__ = ConfigDict(extra="forbid", allow_inf_nan=False)


@dataclass(frozen=True)
class FeatureRecipe(Strict):
    """How an image becomes tokens. The channel statistics that complete it are stored with the weights."""

    backbone: str = "dinov2-small-registers"
    """A name in `nn.backbone.BACKBONES`, or a directory in timm's format."""
    backbone_digest: str = ""
    """The digest of the weights in that directory. `train` sets it."""
    grid: Annotated[int, Field(ge=2, le=64)] = 16
    """Tokens along each side of a square image. Other aspect ratios get about as many tokens in total."""
    layers: Depth = 1
    """The number of final backbone blocks whose outputs are averaged."""
    colour_cells: Annotated[int, Field(ge=0, le=8)] = 0
    """Each token also carries the mean colours of this many cells a side, which DINO mostly discards."""
    version: Annotated[int, Field(ge=1, le=2)] = 1
    """2 rounds DINOv3's RoPE periods as Meta does, and adds RAEv2's spatial mean to a layer sum. New runs get 2."""


@dataclass(frozen=True)
class SlotConfig(Strict):
    """How tokens are grouped into slots."""

    count: Annotated[int, Field(ge=1, le=MAX_SLOTS)] = 7
    """The default number of slots for an image."""
    width: Width = 768
    """Channels of the vector that Slot Attention updates."""
    iterations: Depth = 3
    """Iterations of Slot Attention."""
    start: Literal["gaussian", "learned", "clusters", "custom"] = "gaussian"
    """The initial slots: samples of a learned Gaussian, learned vectors, or the means of token clusters.

    A model with a custom grouping module records `custom`.
    """
    encoder: Literal["mlp", "cnn"] = "mlp"
    """The network between the tokens and Slot Attention."""
    last_step_gradient: bool = False
    """Backpropagate through the last iteration only."""
    anchor: Weight = 0.0
    """Weight, in the attention logits, of a token's cosine to the cluster that the slot started from."""
    cues: WidthOrZero = 0
    """Channels of the learned cues that are clustered; 0 clusters the backbone's own features."""
    cue_centers: bool = False
    """The cues also encode the predicted centre of each token's object. `init` may add this to a trained model."""
    cue_sharpness: Weight = 20.0
    """Inverse temperature of the mean-shift step that smooths the cues. Higher values keep smaller objects."""
    split: Annotated[float, Field(ge=0, le=2)] = 0.0
    """Makes the slot count adaptive: a seventh slot needs a cluster at this cosine distance. 0 uses `count`."""
    zoom: Annotated[int, Field(ge=1, le=4)] = 1
    """Unless `fast=True`, `encode` computes the masks in a second backbone pass at this multiple of the size."""
    scorer: bool = False
    """Learn the score of `find_instances`. It has no effect without `cues`."""
    glimpse: Annotated[int, Field(ge=0, le=32)] = 0
    """Cells a side of the outline and detail map that a slot carries with its position and scale; 0 for none."""
    glimpse_channels: Annotated[int, Field(ge=1, le=128)] = 6
    """Detail channels in each cell of the glimpse."""
    glimpse_depth: Annotated[int, Field(ge=0, le=16)] = 0
    """Blocks of the network that computes the glimpse's detail from the tokens; 0 for a linear map alone."""

    def __post_init__(self) -> None:
        if self.anchor and self.start != "clusters":
            raise SettingsError(f"slots.anchor={self.anchor} needs slots.start=clusters, not {self.start}; set it to 0")
        for name, disabled_value in (("cues", 0), ("split", 0), ("zoom", 1)):
            if (value := getattr(self, name)) != disabled_value and not self.anchor:
                raise SettingsError(f"slots.{name}={value} needs slots.anchor above 0; set it to {disabled_value}")
        if self.glimpse == 1:
            raise SettingsError("slots.glimpse=1 is too small for an outline; expected 0, or at least 2")


@dataclass(frozen=True)
class GeneratorConfig(Strict):
    """The network that turns slots back into tokens."""

    kind: Literal["diffusion", "mlp", "autoregressive", "broadcast"] = "diffusion"
    """`diffusion` is Slot-RAE; the others are baselines."""
    width: Width = 768
    """Hidden channels; a multiple of `4 * heads`."""
    depth: Depth = 12
    """The number of blocks."""
    heads: Width = 12
    """Attention heads in each block."""
    conditioning: Literal["prefix", "cross-attention", "adaln"] = "prefix"
    """How the denoiser reads the slots: as extra tokens, by cross-attention, or pooled through adaLN-Zero."""
    repa_layer: DepthOrZero = 4
    """The REPA head reads the output of this block, counted from 1; 0 for no head."""
    head_width: WidthOrZero = 2048
    """Width of the DDT head; 0 for none."""
    head_depth: Depth = 2
    """Blocks of the DDT head."""
    head_heads: Width = 16
    """Attention heads in each block of the DDT head."""

    def __post_init__(self) -> None:
        _check_heads("generator.width", self.width, self.heads)
        _check_heads("generator.head_width", self.head_width, self.head_heads)
        if self.repa_layer > self.depth:
            raise SettingsError(
                f"generator.repa_layer={self.repa_layer} is invalid; expected at most depth={self.depth}"
            )


@dataclass(frozen=True)
class DiffusionConfig(Strict):
    """The noise process and its sampler."""

    objective: Literal["ddpm", "flow"] = "ddpm"
    """`ddpm` predicts the noise (equation 4); `flow` predicts the clean tokens, with flow matching."""
    steps: Annotated[int, Field(ge=1, le=MAX_SAMPLER_STEPS)] = 20
    """The default number of sampler steps."""
    shift: PositiveFloat = 1.0
    """Above 1, training and sampling spend more time at high noise."""
    local_share: Fraction = 0.0
    """Fraction of training images with only one region noised. Above 0, edits are conditioned on their context."""


@dataclass(frozen=True)
class PixelDecoderConfig(Strict):
    """The network that decodes tokens into pixels."""

    published: str = ""
    """A name in `published_decoder.PUBLISHED_DECODERS`. Empty to train a decoder of the size below."""
    weights: str = ""
    """A file, or `hub/repository:path`, to read in place of the published decoder's default weights."""
    width: Width = 256
    """Hidden channels at the resolution of the tokens."""
    depth: DepthOrZero = 2
    """Blocks at that resolution."""
    channels: Annotated[int, Field(ge=1, le=512)] = 16
    """Width of the convolutions at half the output size. It doubles at each coarser size."""
    inpainting: bool = False
    """Use `nn.InpaintingDecoder`, which also reads the pixels around an edit."""

    def __post_init__(self) -> None:
        if self.inpainting and self.published:
            raise SettingsError(f"pixel_decoder.inpainting is invalid with published={self.published}; set it to false")
        if self.weights and not self.published:
            raise SettingsError(f"pixel_decoder.weights={self.weights} needs pixel_decoder.published, its format")


@dataclass(frozen=True)
class ModelConfig(Strict):
    """The architecture of a `SlotRAE`, as stored in its `config.json`."""

    features: FeatureRecipe = field(default_factory=FeatureRecipe)
    slots: SlotConfig = field(default_factory=SlotConfig)
    generator: GeneratorConfig = field(default_factory=GeneratorConfig)
    diffusion: DiffusionConfig = field(default_factory=DiffusionConfig)
    pixel_decoder: PixelDecoderConfig = field(default_factory=PixelDecoderConfig)

    def __post_init__(self) -> None:
        if self.pixel_decoder.inpainting and self.slots.start != "clusters":
            raise SettingsError(f"pixel_decoder.inpainting needs slots.start=clusters, not {self.slots.start}")


@dataclass(frozen=True)
class TrainingConfig(Strict):
    """The optimiser, the losses, and the length of each stage of a run."""

    steps: Annotated[int, Field(ge=0, le=2**40)] = 500_000
    """Steps of the slots stage. The other stages take multiples of it."""
    stages: str = ""
    """The only stages to run, separated by commas; empty for all. `init` does not inherit it."""
    batch: PositiveInt = 64
    """Images per step, summed over all processes."""
    micro_batch: NonNegativeInt = 0
    """Maximum images per forward pass in a process; 0 for no limit. It changes memory use, not the updates."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Seeds the initial weights, the order of the images and the noise."""
    optimizer: Literal["adam", "muon"] = "adam"
    """`muon` uses Muon for the weight matrices and AdamW for the other parameters."""
    rate: PositiveFloat = 1e-4
    """The peak learning rate."""
    weight_decay: Weight = 0.0
    """Decoupled weight decay; with `muon`, of the weight matrices only."""
    warmup: Fraction = 0.02
    """The fraction of each stage over which the learning rate rises linearly."""
    decay: Literal["exponential", "linear"] = "exponential"
    """A tenfold exponential decay of the learning rate, or a linear one to zero over the second half of a stage."""
    views: NonNegativeInt = 8
    """Random crops of each image whose features are cached; 0 computes fresh ones at every step."""
    tokens: NonNegativeInt = 0
    """Random tokens of each image that the generator is trained on; 0 for all. The slots always see all."""
    count_spread: Annotated[int, Field(ge=0, le=MAX_SLOTS)] = 0
    """Each image gets up to this many slots more or fewer than `slots.count`."""
    hole_share: Fraction = 0.0
    """Fraction of images with a region hidden from the slots, which trains the generator to inpaint removals."""
    repa_weight: Weight = 0.5
    """Weight of the REPA loss, lambda in equation 5."""
    anchor_weight: Weight = 0.0
    """Weight of the loss that keeps Slot Attention's masks near the clusters, from which the diffusion loss drifts."""
    cue_steps: Weight = 0.1
    """Steps of the cue network for each step of the slots."""
    cue_scenes: NonNegativeInt = 0
    """Maximum number of pasted scenes that the cue network trains on; 0 trains it on the views, as version 0.1 did."""
    cue_images: PositiveInt = 1000
    """Maximum number of images from which those scenes are composed. They are held in memory, at 0.6 MB each."""
    pixel_steps: Weight = 0.5
    """Steps of the pixel decoder for each step of the slots."""
    pixel_batch: PositiveInt = 8
    """Images per step in the pixels, polish and renderer stages."""
    pixel_window: PositiveInt = 8
    """Tokens a side of the window of each image that the pixel decoder trains on."""
    pixel_noise: Weight = 0.8
    """Maximum standard deviation of the noise added to the pixel decoder's input."""
    perceptual_weight: Weight = 0.0
    """Weight of LPIPS beside the pixel decoder's L1 loss."""
    polish_steps: Weight = 0.0
    """Last steps of the pixel decoder, mostly on generated tokens, for each step of the slots."""
    adversarial_weight: Weight = 0.0
    """Weight of the adversarial loss in the polish and renderer stages."""
    renderer_steps: Weight = 0.0
    """Steps of the glimpse, the generator and the pixel decoder together, for each step of the slots."""
    feature_weight: Weight = 0.0
    """Weight, in the renderer stage, of the distance between the backbone's features of the result and the image."""
    scorer_steps: Weight = 0.05
    """Steps of the instance scorer for each step of the slots. It is skipped if `cue_steps` is 0."""


@dataclass(frozen=True)
class Settings(Strict):
    """All that determines the result of a run, apart from its images."""

    model: ModelConfig
    training: TrainingConfig

    def __post_init__(self) -> None:
        model, values = self.model, self.to_flat_dict()
        requirements = [  # a setting that is invalid above 0 unless the requirement is met
            ("slots.cues", "features.colour_cells above 0", model.features.colour_cells),
            ("training.anchor_weight", "slots.anchor above 0", model.slots.anchor),
            ("training.adversarial_weight", "training.perceptual_weight above 0", self.training.perceptual_weight),
            ("training.hole_share", "slots.start=clusters", model.slots.start == "clusters"),
            ("training.renderer_steps", "slots.glimpse above 0", model.slots.glimpse),
            ("training.renderer_steps", "slots.glimpse_depth above 0", model.slots.glimpse_depth),
            ("training.renderer_steps", "generator.kind=diffusion", model.generator.kind == "diffusion"),
            ("training.renderer_steps", "diffusion.objective=flow", model.diffusion.objective == "flow"),
            ("training.renderer_steps", "pixel_decoder.inpainting=true", model.pixel_decoder.inpainting),
            ("training.count_spread", "slots.start=gaussian or clusters", model.slots.start != "learned"),
            ("training.tokens", "generator.kind=diffusion or mlp", model.generator.kind in ("diffusion", "mlp")),
        ]
        for name, requirement, is_met in requirements:
            if values[name] and not is_met:
                raise SettingsError(f"{name}={values[name]} needs {requirement}; set it to 0")

    def to_flat_dict(self) -> dict[str, Any]:
        """Return every setting under its dotted name, such as `slots.count`."""
        groups = {**asdict(self.model), "training": asdict(self.training)}
        return {f"{group}.{name}": value for group, fields in groups.items() for name, value in fields.items()}

    def with_overrides(self, changes: Mapping[str, Any]) -> Settings:
        """Return a validated copy with some settings replaced.

        Args:
            changes: New values by dotted name, such as `{"slots.count": 5}`. Strings are converted to each type.

        Returns:
            The new settings.

        Raises:
            SettingsError: If a name is unknown, a value is out of range, or two settings conflict.
        """
        values = self.to_flat_dict()
        if unknown := sorted(changes.keys() - values.keys()):
            raise SettingsError(f"there is no setting {unknown[0]!r}; the fields in slotrae.config are the valid names")
        groups: dict[str, dict[str, Any]] = {}
        for dotted_name, value in (values | dict(changes)).items():
            group, name = dotted_name.split(".")
            groups.setdefault(group, {})[name] = value
        return parse_record(Settings, {"training": groups.pop("training"), "model": groups})


def parse_record[Record](kind: type[Record], values: Any) -> Record:
    """Build the dataclass `kind` from plain `values`. An invalid type or range raises SettingsError."""
    try:
        return TypeAdapter(kind).validate_python(values)
    except ValidationError as error:
        detail = error.errors()[0]
        if isinstance(settings_error := detail.get("ctx", {}).get("error"), SettingsError):
            raise settings_error from None
        name = ".".join(str(part) for part in detail["loc"][-2:])
        raise SettingsError(f"{name}={detail['input']!r:.60} is invalid: {detail['msg'].lower()}") from None


def describe_differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Describe the first four values that differ between `before` and `now`; empty if none does."""
    differences = [f"{name} was {value}, now {now[name]}" for name, value in before.items() if value != now[name]]
    return "; ".join(differences[:4]) + (f"; and {len(differences) - 4} more" if differences[4:] else "")


def check_range(name: str, value: int, maximum: int) -> int:
    """Return `value`, the argument `name`, if it is an integer from 1 to `maximum`; otherwise raise SettingsError."""
    if not (isinstance(value, Integral) and 1 <= value <= maximum):
        raise SettingsError(f"{name}={value} is out of range; expected an integer from 1 to {maximum}")
    return int(value)


def _check_heads(name: str, width: int, heads: int) -> None:
    if width % (4 * heads):  # 2D RoPE rotates four channels at a time
        raise SettingsError(f"{name}={width} cannot be split across {heads} heads; expected a multiple of {4 * heads}")
