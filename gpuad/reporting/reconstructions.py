"""The demo's figure of inputs, reconstructions and error maps."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from gpuad.storage.outputs import PathLike, write_atomically


def write_reconstructions(
    path: PathLike,
    titles: Sequence[str],
    inputs: np.ndarray,
    reconstructions: np.ndarray,
    squared_errors: np.ndarray,
) -> None:
    """Write a PNG figure with one column per image.

    Args:
        path: The output file.
        titles: The n column titles.
        inputs: uint8 images, shape (n, h, w, 3).
        reconstructions: Their reconstructions from 0 to 255, shape (n, h, w, 3).
        squared_errors: Shape (n, h, w). Their square roots are drawn on one color scale.
    """
    figure = Figure(figsize=(1.5 * len(titles) + 1, 4.9), layout="constrained")
    axes = figure.subplots(3, len(titles), squeeze=False, subplot_kw={"xticks": [], "yticks": []})
    errors = np.sqrt(squared_errors)
    for column, title in enumerate(titles):
        axes[0, column].set_title(title, fontsize=10)
        axes[0, column].imshow(inputs[column])
        axes[1, column].imshow(reconstructions[column].clip(0, 255) / 255)
        error_image = axes[2, column].imshow(errors[column], "inferno", vmin=0, vmax=errors.max())
    for row, label in enumerate(("input", "reconstruction", "error map")):
        axes[row, 0].set_ylabel(label)
    figure.colorbar(error_image, ax=axes[2], label="grey levels", pad=0.01)
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format="png", dpi=110)
