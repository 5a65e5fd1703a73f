"""The immutable `Scene`, its layers and edits, and its file format."""

from slotrae.scene.scene import Scene

__all__ = ["Scene"]
