"""`SlotRAE`: the user's entry point, from images to scenes and from scenes to images."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, overload

from numpy import ndarray
from PIL.Image import Image
from torch import Tensor

from slotrae import inference
from slotrae.data.images.reader import ImageSource
from slotrae.editing import rendering
from slotrae.editing.selection import Selection, select_region
from slotrae.hub.pretrained import PretrainedNetwork
from slotrae.network import Encoding
from slotrae.scene import Scene
from slotrae.segmentation.instances import DEFAULT_MIN_SCORE, Instance
from slotrae.segmentation.prompts import Prompt

_ImageList = list[Any] | tuple[Any, ...]


class SlotRAE(PretrainedNetwork):
    """A model that works on images, scenes and files. It inherits loading, saving and the tensor interface."""

    def forward(
        self,
        pixels: Tensor,
        slots: int | None = None,
        seed: int = 0,
        zoomed: Tensor | None = None,
        *,
        zoomed_tokens: Tensor | None = None,
    ) -> Encoding:
        """Run the top row of the paper's Figure 1. `generate_tokens` and `decode_tokens` are its bottom row.

        Args:
            pixels: (B, 3, H, W) in 0..1, of any size.
            slots: The slot count K; by default the model's choice.
            seed: Seeds the starting slots where `slots.start="gaussian"`.
            zoomed: The same images on a token grid an integer multiple larger, on which the masks are then computed.
            zoomed_tokens: Instead of `zoomed`, its result from `extract_tokens`.

        Returns:
            A named tuple of `tokens` (B, h, w, C), `slots` (B, K, D), `masks` (B, K, h, w) and `valid` (B, K).

        Raises:
            SettingsError: A shape or `slots` is invalid.
        """
        tokens = self.extract_tokens(pixels)  # frozen encoder: (B, h, w, C)
        zoomed_tokens = zoomed_tokens if zoomed is None else self.extract_tokens(zoomed)
        grouping = self.group_tokens(tokens, slots, seed, zoomed_tokens)  # Slot Attention: (B, K, D), (B, K, h, w)
        return Encoding(tokens, *grouping)

    @overload
    def encode(
        self,
        photo: ImageSource,
        slots: int | None = None,
        seed: int = 0,
        fast: bool = False,
        *,
        masks_only: bool = False,
    ) -> Scene: ...
    @overload
    def encode(
        self,
        photo: _ImageList,
        slots: int | None = None,
        seed: int = 0,
        fast: bool = False,
        *,
        masks_only: bool = False,
    ) -> list[Scene]: ...
    def encode(
        self, photo: Any, slots: int | None = None, seed: int = 0, fast: bool = False, *, masks_only: bool = False
    ) -> Scene | list[Scene]:
        """Split an image into slots, without gradients.

        Args:
            photo: A path, PIL image, array or tensor; or a list of them, which is batched.
            slots: The slot count; by default the model's choice.
            seed: As for `forward`.
            fast: Skip the second backbone pass at `slots.zoom` times the resolution.
            masks_only: Skip the first pass if there is a second. The masks are the same, but the slots render worse.

        Returns:
            A `Scene`, or a list of them for a list.

        Raises:
            ImageError: An image cannot be read.
            SettingsError: `slots` is invalid.
        """
        if not isinstance(photo, list | tuple | Iterator):
            return self.encode([photo], slots, seed, fast, masks_only=masks_only)[0]
        return inference.encode_images(self, inference.create_batch_encoder(self, slots, seed, masks_only), photo, fast)

    def find_instances(self, scene: Scene, min_score: float = DEFAULT_MIN_SCORE) -> list[Instance]:
        """Find the connected objects of an image, however many slots it has. It runs no backbone pass.

        Args:
            scene: An unedited scene that this model encoded.
            min_score: The lowest `score` to keep, from 0 to 1. At the default, half of the starter's are COCO objects.

        Returns:
            At most 100 instances, by descending score. They may overlap, as a part overlaps the whole.

        Raises:
            SettingsError: `min_score` is out of range, `scene` is edited, or another model encoded it.
        """
        return inference.create_instance_finder(self, scene).find_instances(min_score)

    def score_slots(self, scene: Scene) -> dict[int, float]:
        """Return each slot number's objectness, from 0 for background to 1. `scene` is as for `find_instances`."""
        return inference.create_instance_finder(self, scene).score_slots(scene.numbers)

    def select(
        self,
        scene: Scene,
        points: Iterable[Iterable[float]] = (),
        negative_points: Iterable[Iterable[float]] = (),
        box: Iterable[float] | None = None,
        mask: Tensor | ndarray | None = None,
        *,
        selector: str | None = None,
        fast: bool = False,
    ) -> Selection:
        """Make the region that a prompt specifies one slot, with its outline at the image's full resolution.

        Args:
            scene: A scene that this model encoded. It may be edited; the prompt then refers to the edited image.
            points: (x, y) pixels that the region must contain.
            negative_points: (x, y) pixels that it must not contain.
            box: (left, top, right, bottom) around the object.
            mask: (H, W) booleans. Alone, it is taken exactly; otherwise the points and the box correct it.
            selector: "label-free", the default, uses this model's features; "sam2" uses the supervised SAM 2.1.
            fast: Skip the backbone pass on a crop around the prompt.

        Returns:
            The mask, the new scene, the slot's number in it, and the other candidates.

        Raises:
            SettingsError: The prompt is empty, malformed or outside the image, a point is on a vacated pixel, or
                another model encoded the scene.
            ModelError: SAM cannot be loaded.
        """
        return select_region(self, scene, Prompt(points, negative_points, box, mask), selector, fast)

    @overload
    def render(
        self, scene: Scene, steps: int | None = None, seed: int | None = None, local: bool | None = None
    ) -> Image: ...
    @overload
    def render(
        self, scene: Sequence[Scene], steps: int | None = None, seed: int | None = None, local: bool | None = None
    ) -> list[Image]: ...
    def render(
        self,
        scene: Scene | Sequence[Scene],
        steps: int | None = None,
        seed: int | None = None,
        local: bool | None = None,
    ) -> Image | list[Image]:
        """Render a scene at the size of its image.

        Args:
            scene: A scene that this model encoded; or a list of them, which is batched.
            steps: Sampler steps; by default `diffusion.steps`.
            seed: Seeds the sampler's noise; by default `scene.seed`.
            local: True keeps the image's pixels outside `scene.edited_region`, and False generates the whole image
                from the slots alone. By default, True for an edited scene.

        Returns:
            An RGB image, or a list of them for a list.

        Raises:
            SettingsError: `steps` is out of range, or another model encoded the scene.
        """
        if isinstance(scene, Scene):
            return self.render([scene], steps, seed, local)[0]
        scenes, images = list(scene), dict[int, Image]()
        seeds = [each.seed if seed is None else seed for each in scenes]
        for value in dict.fromkeys(seeds):  # a batch shares its noise
            indices = [index for index, each in enumerate(seeds) if each == value]
            rendered = rendering.render_scenes(self, [scenes[index] for index in indices], steps, value, local)
            images.update(zip(indices, rendered, strict=True))
        return [images[index] for index in range(len(scenes))]

    def generate(self, scenes: Sequence[Scene], steps: int | None = None, seed: int = 0) -> list[Tensor]:
        """Return tokens (h, w, C) from each scene's slots: `generate_tokens` in batches, without gradients."""
        return inference.generate_scene_tokens(self, scenes, steps, seed)

    def decode(self, tokens: Sequence[Tensor], seed: int = 0) -> list[Tensor]:
        """Return pixels (3, 16 h, 16 w) in 0..1 from each (h, w, C): `decode_tokens` in batches, without gradients."""
        return inference.decode_token_grids(self, tokens, seed)
