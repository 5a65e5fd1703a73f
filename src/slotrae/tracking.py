"""`Tracker`: matches slots between video frames, so that an object keeps its slot number."""

from dataclasses import dataclass, replace
from itertools import cycle

import torch
import torch.nn.functional as F
from torch import Tensor

from slotrae import inference
from slotrae.config import check_range
from slotrae.data.images.reader import ImageSource
from slotrae.data.types import Grid
from slotrae.drawing import PALETTE_SIZE
from slotrae.model import SlotRAE
from slotrae.network import Encoding
from slotrae.nn.clustering import LinkageTree, build_linkage_tree
from slotrae.nn.glimpse import POSE_SIZE
from slotrae.scene import Scene
from slotrae.segmentation.geometry import compute_pairwise_iou
from slotrae.segmentation.key_frame import KeyFrame

SLOT_NUMBER_COUNT = PALETTE_SIZE  # after the last number, free ones are reused
HYSTERESIS = 0.02  # added to the cosine of two tokens that match one slot of the previous frame, else subtracted
_PREDICTED_HYSTERESIS = 0.06  # between key frames, whose tokens are mostly the same ones, resampled
MAX_MISSING_FRAMES = 8  # after which a slot that reappears gets a new number
KEY_FRAME_INTERVAL = 8
_CUT_THRESHOLD = 0.6  # a frame is a cut if its tokens' best cosines with the previous frame's have a lower mean
_MIN_MATCH_IOU = 0.1
_MAX_KEY_FRAME_INTERVAL = 1000


@dataclass(frozen=True)
class _Track:
    number: int
    mean_cue: Tensor  # (E,)
    region: Tensor  # (N,) ones at its tokens
    last_frame_index: int


class Tracker:
    """Encodes video frames one at a time, with slot numbers that persist from frame to frame.

    Each frame is clustered again, with a bias towards the previous one, so that errors do not accumulate.

    Args:
        model: The model that encodes the frames.
        slots: The slot count; by default the model's choice.
        seed: As for `SlotRAE.encode`.
        fast: Skip the second backbone pass at `slots.zoom` times the resolution.
        key_frame_interval: Run that pass at least once in this many frames. In between, its tokens follow the
            frames' motion, for as long as they match. 1 runs it on every frame.

    Attributes:
        shot: The number of cuts so far.

    Raises:
        SettingsError: `key_frame_interval` is out of range.
    """

    def __init__(
        self,
        model: SlotRAE,
        slots: int | None = None,
        seed: int = 0,
        fast: bool = False,
        *,
        key_frame_interval: int = KEY_FRAME_INTERVAL,
    ) -> None:
        self.model = model
        self.shot = 0
        self._slots, self._seed, self._fast = slots, seed, fast
        self._key_frame_interval = check_range("key_frame_interval", key_frame_interval, _MAX_KEY_FRAME_INTERVAL)
        self._key_frame: KeyFrame | None = None
        self._uses_clusters = model.config.slots.start == "clusters"
        self._tracks: list[_Track] = []
        self._previous_scene: Scene | None = None
        self._cues = torch.empty(0)  # (N, E), of the current frame
        self._frame_index = 0
        self._numbers = cycle(range(SLOT_NUMBER_COUNT))

    def step(self, frame: ImageSource) -> Scene:
        """Encode the next frame.

        Args:
            frame: A path, PIL image, array or tensor.

        Returns:
            Its scene. Objects keep their slot numbers; new objects get new ones, as do all after a cut.

        Raises:
            ImageError: `frame` cannot be read.
            SettingsError: The tracker's `slots` is invalid.
        """
        scene = self._encode_frame(frame)
        if self._previous_scene is not None and self._is_cut(self._previous_scene, scene):
            self._tracks, self._previous_scene, self._key_frame, self.shot = [], None, None, self.shot + 1
            scene = replace(self._encode_frame(scene.photo), source=scene.source)
        numbers = self._update_tracks(_compute_regions(scene.masks.flatten(1)))
        self._previous_scene, self._frame_index = scene, self._frame_index + 1
        return _renumber_slots(scene, numbers)

    def _encode_frame(self, frame: ImageSource) -> Scene:
        (scene,) = inference.encode_images(self.model, self._forward, [frame], self._fast)
        if not self._uses_clusters:
            self._cues = self._normalise_features(scene)
        return scene

    def _forward(self, pixels: Tensor, zoomed: Tensor | None) -> tuple[Encoding, Tensor | None]:
        """`SlotRAE.forward`, conditioned on the previous frame: through the clusters, or else the starting slots."""
        model, start = self.model, None
        if not self._uses_clusters and (previous := self._previous_scene) is not None:
            offset = POSE_SIZE if previous.has_pose else 0
            start = previous.slots[None, :, offset : offset + model.config.slots.width].to(model.device)
        tokens = model.extract_tokens(pixels)
        zoomed_tokens = None if zoomed is None else self._predict_zoomed_tokens(zoomed, tokens)
        grouping = model.group_tokens(
            tokens, self._slots, self._seed, zoomed_tokens, start=start, build_tree=self._build_tree
        )
        return Encoding(tokens, *grouping), zoomed_tokens

    def _predict_zoomed_tokens(self, zoomed: Tensor, tokens: Tensor) -> Tensor:
        """Return the tokens of `zoomed` (1, 3, H, W), from the key frame if possible; else it becomes the key frame."""
        if (key_frame := self._key_frame) and key_frame.age + 1 < self._key_frame_interval:
            predicted = key_frame.predict_tokens(zoomed, tokens)
            if predicted is not None:
                return predicted
        self._key_frame = KeyFrame(zoomed, zoomed_tokens := self.model.extract_tokens(zoomed))
        return zoomed_tokens

    def _build_tree(self, cues: Tensor, grid: Grid) -> LinkageTree:
        """Return the tree of `cues` (1, N, E), with each cosine raised or lowered by the hysteresis."""
        self._cues = cues[0].to("cpu", torch.float32)
        if not (active := [track for track in self._tracks if track.last_frame_index == self._frame_index - 1]):
            return build_linkage_tree(cues, grid)
        margin = _PREDICTED_HYSTERESIS if self._key_frame and self._key_frame.age else HYSTERESIS
        # With these channels a cosine becomes (cosine + 2 margin if in one slot) / (1 + 2 margin).
        assignments = (2 * margin) ** 0.5 * self._assign_tokens(active).T.to(cues.device)
        tree = build_linkage_tree(torch.cat([cues, assignments[None]], -1), grid)
        return LinkageTree(tree.parent, tree.similarity * (1 + 2 * margin) - margin)

    def _update_tracks(self, regions: Tensor) -> list[int]:
        """Return a slot number for each of this frame's `regions` (K, N), and store them as tracks."""
        mean_cues = F.normalize(regions @ self._cues, dim=-1)
        matches = self._match_tracks(regions, mean_cues) if self._tracks else {}
        used_numbers = {track.number for track in self._tracks}
        free_numbers = (number for number in self._numbers if number not in used_numbers)
        numbers = [matches[row] if row in matches else next(free_numbers) for row in range(len(regions))]
        missing = [
            track
            for track in self._tracks
            if track.number not in numbers and self._frame_index - track.last_frame_index <= MAX_MISSING_FRAMES
        ]
        active = [_Track(*fields, self._frame_index) for fields in zip(numbers, mean_cues, regions, strict=True)]
        self._tracks = (active + missing)[: SLOT_NUMBER_COUNT // 2]  # so that there are always enough free numbers
        return numbers

    def _match_tracks(self, regions: Tensor, mean_cues: Tensor) -> dict[int, int]:
        """Map the index of each region that continues a track, by similarity and position, to that track's number."""
        from scipy.optimize import linear_sum_assignment  # slow to import, and images do not need it

        tracks = self._tracks
        similarity_iou = compute_pairwise_iou(regions, self._assign_tokens(tracks))  # (K, tracks)
        position_iou = compute_pairwise_iou(regions, torch.stack([track.region for track in tracks]))
        # A region is new if it is less similar to a track than another object of the track's frame was.
        track_cues, frames = _stack_mean_cues(tracks), torch.tensor([track.last_frame_index for track in tracks])
        thresholds = (track_cues @ track_cues.T).masked_fill(frames[:, None] != frames, -1).fill_diagonal_(-1).amax(1)
        scores = (similarity_iou + position_iou) / 2 * (mean_cues @ track_cues.T > thresholds - HYSTERESIS)
        pairs = zip(*linear_sum_assignment(scores, maximize=True), strict=True)
        return {int(row): tracks[column].number for row, column in pairs if scores[row, column] > _MIN_MATCH_IOU}

    def _assign_tokens(self, tracks: list[_Track]) -> Tensor:
        """Return regions (tracks, N) that assign each token of this frame to its most similar track."""
        with torch.autocast("cpu", enabled=False):  # bfloat16 cannot resolve cosines that differ by 0.01
            return _compute_regions(_stack_mean_cues(tracks) @ self._cues.T)

    def _is_cut(self, previous: Scene, scene: Scene) -> bool:
        if previous.grid != scene.grid:
            return True
        similarity = self._normalise_features(scene) @ self._normalise_features(previous).T
        return bool(similarity.amax(1).mean() < _CUT_THRESHOLD)

    def _normalise_features(self, scene: Scene) -> Tensor:
        return F.normalize(self.model.features.get_semantic_channels(scene.features).flatten(0, 1), dim=-1)


def _renumber_slots(scene: Scene, numbers: list[int]) -> Scene:
    """Return an unedited `scene` with one of `numbers` for each row, and its rows sorted by number."""
    table = torch.tensor(numbers, dtype=scene.layout.dtype)
    order = table.argsort()
    return replace(
        scene,
        slots=scene.slots[order],
        masks=scene.masks[order],
        numbers=tuple(sorted(numbers)),
        encoded_slot_count=max(numbers) + 1,
        cached_layout=table[scene.layout.long()],
    )


def _stack_mean_cues(tracks: list[_Track]) -> Tensor:
    return torch.stack([track.mean_cue for track in tracks])


def _compute_regions(scores: Tensor) -> Tensor:
    """Return ones (K, N) where each row of `scores` (K, N) is the highest."""
    return F.one_hot(scores.argmax(0), len(scores)).T.float()
