"""The layout of the images that pass between convolutions."""

from __future__ import annotations

from tilewright.relay_like.types import Blocked, TensorType
from tilewright.targets.cpu.hardware import Cpu


def choose_layout(image: TensorType, cpu: Cpu) -> Blocked | None:
    """Channels go innermost, so that a vector holds channels of one pixel whatever the window and stride."""

    channels = image.shape[1]
    if not isinstance(channels, int) or channels < 2:
        return None
    return Blocked(1, channels)
