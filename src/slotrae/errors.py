"""The exception hierarchy. Each message is one line that names the cause and the remedy."""


class SlotRAEError(Exception):
    """The base class of errors that the user can correct: in paths, files, parameters or the installation."""


class ImageError(SlotRAEError):
    """One image cannot be decoded or encoded."""


class DataError(SlotRAEError):
    """A directory, video or data set cannot be used."""


class OutputError(SlotRAEError, OSError):
    """An output path cannot be written, for example on a read-only or full disk."""


class ModelError(SlotRAEError):
    """Weights are missing, corrupt or incompatible with each other."""


class SettingsError(SlotRAEError, ValueError):
    """A setting or argument is out of range, or contradicts another."""


class TrainingError(SlotRAEError):
    """A training run cannot start or continue."""


def summarize_error(error: BaseException) -> str:
    """Return the first line of `error`, to embed in another message."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
