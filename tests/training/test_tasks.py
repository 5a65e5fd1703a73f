from functools import partial

import numpy as np
import pytest
import torch
from support.shapes import create_shapes_image, write_shapes
from torch.utils._python_dispatch import TorchDispatchMode

import slotrae
from slotrae.data.augmentation import AugmentedViews
from slotrae.data.photos import find_photos
from slotrae.presets import get_preset
from slotrae.training.feature_loader import FeatureLoader
from slotrae.training.loop import Trainer
from slotrae.training.monitor import detect_collapse
from slotrae.training.optimizer import Muon
from slotrae.training.slot_task import SlotTask
from slotrae.training.train import build_tasks

UNCLUSTERED = {
    "slots.anchor": 0,
    "slots.cues": 0,
    "training.anchor_weight": 0,
    "training.hole_share": 0,
    "training.count_spread": 0,
}
SMALL = {
    "features.backbone": "tiny",
    "features.grid": 4,
    "slots.width": 32,
    "generator.width": 32,
    "generator.heads": 2,
}
SMALL |= {"generator.depth": 2, "pixel_decoder.width": 32, "training.batch": 4, "training.pixel_batch": 2}
VARIANTS = {
    "starter": ("tiny", {}),
    "paper": ("paper-small", SMALL | {"generator.head_width": 56}),
    "adaln": ("tiny", UNCLUSTERED | {"slots.start": "learned", "generator.conditioning": "adaln"}),
    "dinosaur-mlp": ("dinosaur-mlp", SMALL),
    "dinosaur-transformer": ("dinosaur-transformer", SMALL),
    "slot-attention": ("slot-attention", SMALL | {"features.backbone": "none"}),
}


def build_task_arguments(variant, images):
    torch.manual_seed(0)
    settings = get_preset(VARIANTS[variant][0]).with_overrides(VARIANTS[variant][1])
    model = slotrae.SlotRAE(settings.model, "cpu")
    return (
        model,
        FeatureLoader(model, AugmentedViews(find_photos(images), settings.model.features.grid)),
        settings.training,
    )


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_trainable_weight_gets_a_gradient(variant, shapes_directory):
    model, loader, config = build_task_arguments(variant, shapes_directory)
    names_with_gradient = set()
    for name, weight in model.named_parameters():
        weight.register_hook(lambda gradient, name=name: names_with_gradient.add(name) if gradient.any() else None)
    for task in build_tasks(model, loader, config):
        trainer = Trainer(task, config, 10)
        for batch in task.iter_batches(range(5)):  # layers that start at zero pass gradients only after an update
            trainer.train_step(batch)
    assert {name for name, _ in model.named_parameters()} - names_with_gradient == set()


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_trains_reconstructs_and_edits(variant, shapes_directory, tmp_path):
    name, changes = VARIANTS[variant]
    slotrae.train(shapes_directory, tmp_path, preset=name, settings=changes, steps=2)
    model = slotrae.SlotRAE.from_pretrained(tmp_path)
    scene, other = model.encode([create_shapes_image(0, (90, 60))[0], create_shapes_image(1)[0]])
    images = model.render([scene, scene.swap(scene.at(45, 30), other, other.at(32, 32))])
    assert [image.size for image in images] == [(90, 60)] * 2
    assert not np.array_equal(images[1], scene.photo)


@pytest.mark.parametrize("variant", ["starter", "paper"])
def test_the_step_compiles_without_a_break_and_to_the_same_losses(variant, shapes_directory, monkeypatch):
    """A break in the graph would keep a GPU from replaying it."""
    monkeypatch.setattr(
        "slotrae.runtime.compilation.compile_step", partial(torch.compile, backend="eager", fullgraph=True)
    )
    task = SlotTask(*build_task_arguments(variant, shapes_directory))
    batch = next(task.iter_batches(range(1)))
    examples = task.build_examples(batch, 0)
    expected = task.compute_losses(examples)
    task.compile()
    torch.testing.assert_close(task.compute_losses(examples), expected)


@pytest.mark.parametrize("variant", ["starter", "paper"])
def test_a_step_on_cached_features_branches_on_no_tensors_value(variant, shapes_directory, tmp_path):
    """That would leave a GPU idle until Python has queued more work."""
    model, loader, config = build_task_arguments(variant, shapes_directory)
    loader.cache_features(tmp_path, 1)
    task = SlotTask(model, loader, config)
    task.prepare()
    trainer, called = Trainer(task, config, 10), set()

    class OperatorRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            called.add(operator.overloadpacket.__name__)
            return operator(*arguments, **(options or {}))

    with OperatorRecorder():
        trainer.train_step(next(task.iter_batches(range(1))))
    assert "_fused_adamw_" in called
    assert not called & {"_local_scalar_dense", "nonzero", "equal", "masked_select"}


def test_the_backbone_gets_no_gradient_and_is_not_stored(offline_backbones):
    settings = get_preset("tiny").with_overrides({"features.backbone": "dinov3-small", "training.batch": 2})
    model = slotrae.SlotRAE(settings.model, "cpu").train()
    model(torch.rand(1, 3, 64, 64))[1].sum().backward()
    backbone = list(model.features.backbone.parameters())
    assert backbone and all(weight.grad is None for weight in backbone)
    assert model.grouper.from_cluster.weight.grad.any()
    assert [name for name in model.get_weights() if name.startswith("features")] == ["features.mean", "features.std"]


def compute_mean_best_overlap(model):
    scores = []
    for seed in range(1000, 1020):
        image, ground_truth = create_shapes_image(seed)
        labels = torch.nn.functional.interpolate(model.encode(image).masks[None], 64, mode="bilinear")[0].argmax(0)
        for target in (ground_truth == 1, ground_truth == 2):
            scores.append(max((target & m).sum() / (target | m).sum() for m in (labels.numpy() == k for k in range(3))))
    return np.mean(scores)


def test_a_tiny_model_learns_to_separate_objects(tmp_path):
    """With no clusters to start from, so that the masks owe everything to the diffusion loss."""
    images = write_shapes(tmp_path / "images", 200)
    changes = UNCLUSTERED | {"slots.start": "learned", "slots.count": 3, "slots.glimpse": 0}
    changes |= {"training.rate": 3e-3, "training.pixel_steps": 0, "training.batch": 16, "diffusion.local_share": 0}
    untrained, trained = (
        compute_mean_best_overlap(
            slotrae.train(images, tmp_path / str(steps), preset="tiny", steps=steps, settings=changes)
        )
        for steps in (0, 400)
    )
    assert trained > 0.55 and trained > untrained + 0.15


def test_muon_matches_pytorchs():
    torch.manual_seed(0)
    weights = [torch.nn.Parameter(torch.zeros(shape)) for shape in ((32, 64), (32, 64), (48, 32))]
    reference_weights = [torch.nn.Parameter(weight.detach().clone()) for weight in weights]
    optimizers = Muon(weights, 0.1, 0.1), torch.optim.Muon(reference_weights, 0.1, 0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for actual, other in zip(weights, reference_weights, strict=True):
            actual.grad = torch.randn_like(actual)
            other.grad = actual.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for actual, other in zip(weights, reference_weights, strict=True):
        assert (actual - other).norm() < 0.05 * other.norm()


def to_masks(labels):
    return torch.nn.functional.one_hot(labels, 4).mT.float()


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        (torch.full((6, 4, 64), 0.25), "all slots share"),
        (to_masks(torch.zeros(6, 64, dtype=torch.long)), "one slot takes"),
        (to_masks((torch.arange(64) // 16 + torch.arange(6)[:, None]) % 4), "ignore the image"),
        (to_masks(torch.randint(4, (6, 64), generator=torch.Generator().manual_seed(0))), None),
    ],
)
def test_each_kind_of_collapse_is_detected(masks, message):
    assert message in detect_collapse(masks) if message else detect_collapse(masks) is None
