import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from skimage.measure import label
from support.shapes import create_shapes_image

import slotrae
from slotrae.data.augmentation import AugmentedViews
from slotrae.data.images.reader import to_tensor
from slotrae.data.photos import find_photos
from slotrae.nn.features import FeatureSpace
from slotrae.presets import get_preset
from slotrae.training.cue_task import CueTask
from slotrae.training.feature_loader import FeatureLoader
from slotrae.training.pseudo_labeler import PseudoLabeler, label_connected_components


@given(st.integers(0, 999), st.integers(1, 9), st.integers(1, 9))
def test_connected_components_match_scikit_image(seed, rows, columns):
    labels = np.random.default_rng(seed).integers(0, 3, (rows, columns))
    actual = label_connected_components(torch.from_numpy(labels).view(1, -1), (rows, columns))[0].numpy()
    expected = label(labels + 1, connectivity=2).ravel()
    assert np.array_equal(actual[:, None] == actual, expected[:, None] == expected)


def test_two_similar_objects_are_separated_and_the_background_is_one_mask():
    features, grid = FeatureSpace(get_preset("tiny").model.features), (16, 16)
    sample = features.extract(
        torch.stack([to_tensor(create_shapes_image(seed, (128, 128))[0]) for seed in range(24)]) / 255
    )
    features.fit(sample)
    labeler = PseudoLabeler(features)
    labeler.fit(features.standardise(sample), grid)

    labels = torch.zeros(grid, dtype=torch.long)
    labels[5:11, 2:6], labels[5:11, 10:14] = 1, 2
    colours = torch.tensor([(70, 70, 70), (220, 40, 40), (220, 40, 40)]) / 255
    pixels = colours[labels.repeat_interleave(8, 0).repeat_interleave(8, 1)].permute(2, 0, 1)
    masks = labeler.predict_masks(features.standardise(features.extract(pixels[None])), grid, count=3)[0]
    torch.testing.assert_close(masks.sum(0), torch.ones(256))
    actual, expected = masks.argmax(0), labels.flatten()
    assert torch.equal(actual[:, None] == actual, expected[:, None] == expected)


def test_when_tuning_the_pseudo_labeler_keeps_the_cues_that_the_model_began_with(tiny_run, shapes_directory):
    model = slotrae.SlotRAE.from_pretrained(tiny_run, "cpu")
    task = CueTask(
        model,
        FeatureLoader(model, AugmentedViews(find_photos(shapes_directory), 8)),
        get_preset("tiny").training,
        tuning=True,
    )
    tokens, grid = next(task.iter_batches(range(1)))[:2]
    with torch.no_grad():
        before = task.pseudo_labeler.predict_masks(tokens, grid, 4)
        assert not torch.equal(before, PseudoLabeler(model.features).predict_masks(tokens, grid, 4))
        task.module.out.weight.normal_()
        assert torch.equal(task.pseudo_labeler.predict_masks(tokens, grid, 4), before)
