"""`winclip`: zero- and few-shot scoring of image windows with CLIP."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from gpuad import param_validation as constraints
from gpuad.detectors import network_params
from gpuad.detectors.base import Detector
from gpuad.detectors.network_params import Precision
from gpuad.detectors.params import param
from gpuad.features.clip import EMBEDDING_FEATURES, SCORE_FEATURES, ClipExtractor
from gpuad.features.tiling import TiledExtractor
from gpuad.interfaces import Branch, ModelSpec
from gpuad.postprocessing.aggregators import WindowHarmonicMean
from gpuad.postprocessing.calibration import get_min_calibration_count
from gpuad.preprocessing.config import SIZE, Size
from gpuad.scorers.basic import IdentityScorer, ReferenceScorer
from gpuad.storage.outputs import PathLike

_DEFAULT_WEIGHTS = "laion400m_e31"  # As in the paper.
# Scoring is expensive, so more images are calibrated on only if the parameters require them.
_DEFAULT_CALIBRATION_COUNT = 32


def _is_string_sequence(value: object) -> bool:
    return isinstance(value, list | tuple) and all(map(constraints.STRING.accepts, value))


_STATES = constraints.STRING | constraints.Constraint("a list of strings", _is_string_sequence)


@dataclass(kw_only=True, eq=False)
class WinCLIPDetector(Detector):
    """WinCLIP (Jeong et al., 2023): a frozen CLIP compares image windows with text prompts.

    It is zero-shot with no training images or with `shots=0`. Otherwise it is WinCLIP+, which also
    compares the windows with those of reference images.
    """

    size: Size = param(240, SIZE)
    precision: Precision = network_params.make_precision_param()
    object_name: str | None = param(
        None,
        constraints.STRING | constraints.NONE,
        "Noun for the inspected object in the prompts. None is 'object', or the category's name in "
        "`evaluate` and `sweep`.",
    )
    model: str = param(
        "ViT-B-16-plus-240", constraints.STRING, "Name of an open_clip vision transformer."
    )
    weights: PathLike | None = param(
        None,
        constraints.PATH | constraints.NONE,
        f"An open_clip pretrained tag, or a checkpoint's path. None is {_DEFAULT_WEIGHTS!r}. After "
        "the fit, it can only name another location of the same weights.",
        adjustable=True,
    )
    shots: int | None = param(
        None,
        constraints.make_integer_constraint(0, 64) | constraints.NONE,
        "Number of training images that are used as references, from 0 to 64. The others calibrate "
        "the threshold. None uses up to 4.",
    )
    normal_states: Sequence[str] | str | None = param(
        None,
        _STATES | constraints.NONE,
        "Additional phrases for the normal prompts, as a list or separated by semicolons. '{}' "
        "stands for the object's name; a phrase without it precedes the name.",
    )
    faulty_states: Sequence[str] | str | None = param(
        None,
        _STATES | constraints.NONE,
        "Additional phrases for the anomalous prompts, such as 'rusty' or '{} with a crack', in "
        "the form of `normal_states`.",
    )
    crops: bool = param(
        False,
        constraints.BOOLEAN,
        "Whether the image score also averages five crops, as in the paper. Maps do not change.",
    )
    temperature: float = param(
        0.07, constraints.POSITIVE, "Softmax temperature of the image-text cosine similarities."
    )

    method: ClassVar = "winclip"

    def configure_for_category(self, name: str) -> Self:
        """Return a copy whose `object_name`, unless it is set, is the category's `name`."""
        return self.clone_with_params(object_name=self.object_name or name.replace("_", " "))

    def build_spec(self) -> ModelSpec:
        """Return a spec with the zero-shot branches and, unless `shots=0`, the few-shot ones."""
        # A single reference image has no other references to be scored against, so it is skipped.
        calibration_start = 1 if self.shots == 1 else 0
        calibration_count = max(
            get_min_calibration_count(self.false_alarm_rate),
            _DEFAULT_CALIBRATION_COUNT,
            self.shots or 0,
        )
        extractor = ClipExtractor(
            model=self.model,
            weights=str(self.weights or _DEFAULT_WEIGHTS),
            object_name=self.object_name or "object",
            extra_states=(self.normal_states, self.faulty_states),
            crops=self.crops,
            temperature=self.temperature,
            calibration_indices=range(calibration_start, calibration_start + calibration_count),
        )
        branches = [Branch(name, name, IdentityScorer()) for name in SCORE_FEATURES]
        if self.shots != 0:
            branches += [
                Branch(name, name, ReferenceScorer(self.shots)) for name in EMBEDDING_FEATURES
            ]
        tiled_extractor = TiledExtractor(extractor, max_tile_length=15)
        return ModelSpec(tiled_extractor, tuple(branches), WindowHarmonicMean(), min_image_count=0)
