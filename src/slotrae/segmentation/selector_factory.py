"""Creates a selector from its name."""

from PIL import Image
from torch import Tensor

from slotrae.errors import SettingsError
from slotrae.segmentation.label_free_selector import LabelFreeSelector
from slotrae.segmentation.sam_selector import SamSelector
from slotrae.segmentation.selector import Selector
from slotrae.segmentation.view_encoder import FeatureNetwork

LABEL_FREE, SAM = SELECTORS = ("label-free", "sam2")


def check_selector_name(name: str | None) -> None:
    """Raise `SettingsError` unless `name` is None or one of `SELECTORS`."""
    if name is not None and name not in SELECTORS:
        raise SettingsError(f"selector={name!r} is invalid; expected one of {', '.join(SELECTORS)}")


def create_selector(
    name: str | None, network: FeatureNetwork, image: Image.Image, tokens: Tensor | None = None
) -> Selector:
    """Create a selector for one image. Keep it for further prompts on that image.

    Args:
        name: One of `SELECTORS`; None is "label-free".
        network: The model, which supplies the features, the device and the download options.
        image: An RGB image.
        tokens: (h, w, C) of the whole image, if already computed. Pass the finest grid that is available.

    Returns:
        The selector.

    Raises:
        SettingsError: `name` is invalid.
        ModelError: SAM cannot be loaded.
    """
    check_selector_name(name)
    if name == SAM:
        return SamSelector(image, network.device, network.features.access)
    return LabelFreeSelector(network, image, tokens)
