"""CutPaste (Li et al., 2021): learn features by classifying synthetic anomalies."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from gpuad.nets.augment import (
    RandomSampler,
    apply_color_jitter,
    apply_cutpaste,
    sample_crops,
    sample_shifted_images,
)
from gpuad.nets.backbone import Encoder, get_tagged_model_name
from gpuad.nets.patch_classifier import PatchClassifier, train_patch_classifier
from gpuad.nets.running import Net, resize_images, round_to_stride
from gpuad.nets.training import StepOutput, Trainer, TrainingResult, compute_cosine_lr_factor

_PATCH_SIZE = 32
_PATCH_STRIDE = 4
_CROP_SIZE = 64
_PATCHES_PER_BATCH = 1024


class CutPaste(Net):
    """CutPaste's patch-level encoder, with an optional image-level encoder or patch classifier.

    Args:
        shape: Image height and width in pixels.
        backbone: timm model name.
        dense: If False, embed each 32 px patch separately at stride 4, as in the paper. If True,
            approximate that with one pass over the image, which pools the stages of stride 8 and
            16 and is 50 times cheaper.
        image_model: Whether to add an encoder of full images.
        classes: Number of classes of the `PatchClassifier`, or 0 for no classifier.
        weights: Backbone weights: None for random, "" for the published ones, or a file path.
    """

    architecture = "cutpaste"

    def __init__(
        self,
        shape: Sequence[int],
        backbone: str,
        dense: bool,
        image_model: bool,
        classes: int = 0,
        weights: str | None = None,
    ) -> None:
        super().__init__()
        self.shape = round_to_stride(shape, 16, _CROP_SIZE)
        self.dense = dense
        # These three attribute names are state_dict keys in model files.
        self.patches = Encoder(backbone, dense, weights)
        self.image = Encoder(backbone, False, weights) if image_model else None
        self.judge = PatchClassifier(self.patches.out_channels, classes) if classes else None
        self.options = {
            "shape": shape,
            "backbone": get_tagged_model_name(self.patches.model),
            "dense": dense,
            "image_model": image_model,
            "classes": classes,
        }

    def forward(self, pixels: Tensor) -> list[Tensor]:
        """Return the patch embeddings (n, d, rows, columns) and at most one more output.

        With `classes`, the second output is the patches' anomaly weights (n, 1, rows, columns).
        With `image_model`, it is the L2-normalized image embeddings (n, d, 1, 1).
        """
        pixels = resize_images(pixels, self.shape)
        if self.dense:
            feature_map = self.patches.extract_patch_features(pixels)
            embeddings = functional.avg_pool2d(feature_map, 3, 1, 1, count_include_pad=False)
            if self.judge:
                return [embeddings, self.judge.predict_anomaly_weights(feature_map)]
        else:
            embeddings = self._embed_patches_separately(pixels)
        if self.image is None:
            return [embeddings]
        return [embeddings, functional.normalize(self.image(pixels))[:, :, None, None]]

    def _embed_patches_separately(self, pixels: Tensor) -> Tensor:
        windows = pixels.unfold(2, _PATCH_SIZE, _PATCH_STRIDE).unfold(3, _PATCH_SIZE, _PATCH_STRIDE)
        windows = windows.permute(0, 2, 3, 1, 4, 5)
        batches = (
            batch
            for image_windows in windows
            for batch in image_windows.flatten(0, 1).split(_PATCHES_PER_BATCH)
        )
        embeddings = torch.cat([self.patches(batch) for batch in batches])
        return embeddings.view(*windows.shape[:3], -1).permute(0, 3, 1, 2)


def train(trainer: Trainer) -> TrainingResult:
    """Train `CutPaste`: only its patch classifier if `plan["frozen"]`, otherwise its encoders."""
    plan = trainer.plan
    variants = ["patch", "scar"] if plan["variant"] == "3-way" else [plan["variant"]]
    network = CutPaste(
        trainer.images.shape[2:],
        backbone=plan["backbone"],
        dense=plan["dense"],
        image_model=plan["image_model"],
        classes=1 + len(variants) if plan["frozen"] else 0,
        weights=plan["weights"],
    )
    trainer = replace(trainer, images=resize_images(trainer.images, network.shape))
    if network.judge:
        summary = train_patch_classifier(
            network.judge, network.patches, variants, _CROP_SIZE, trainer
        )
        return network, summary
    summary = _train_encoder(network.patches, variants, _CROP_SIZE, trainer)
    if network.image is not None:
        checkpoint = trainer.checkpoint.with_suffix(".image") if trainer.checkpoint else None
        image_trainer = replace(trainer, checkpoint=checkpoint)
        image_summary = _train_encoder(network.image, variants, None, image_trainer)
        summary |= {f"image_{name}": value for name, value in image_summary.items()}
    return network, summary


def _train_encoder(
    encoder: Encoder, variants: list[str], crop_size: int | None, trainer: Trainer
) -> dict[str, float]:
    """Train on crops of `crop_size` pixels, or on full images if it is None."""
    plan = trainer.plan
    images = trainer.images
    batch_size = plan["batch_size"]
    class_count = 1 + len(variants)
    head = nn.Sequential(
        *_build_hidden_layer(encoder.out_channels, 512),
        *_build_hidden_layer(512, 128),
        nn.Linear(128, class_count),
    )
    classifier = nn.Sequential(encoder, head).to(images.device)
    encoder.train(plan["weights"] is None)  # pretrained batch norm statistics stay frozen
    labels = torch.arange(class_count, device=images.device).repeat_interleave(batch_size)

    def compute_loss(rng: RandomSampler) -> StepOutput:
        if crop_size:
            normal = sample_crops(images, batch_size, (crop_size, crop_size), rng)
        else:
            normal = sample_shifted_images(images, batch_size, 0.02, rng)
        normal = apply_color_jitter(normal, 0.1, rng)
        anomalous = (apply_cutpaste(normal, variant, rng) for variant in variants)
        logits = classifier(torch.cat([normal, *anomalous]))
        accuracy = (logits.argmax(dim=1) == labels).float().mean()
        return StepOutput(functional.cross_entropy(logits, labels), accuracy)

    optimizer = torch.optim.SGD(
        classifier.parameters(), plan["learning_rate"], momentum=0.9, weight_decay=3e-5
    )
    return trainer.fit(classifier, compute_loss, optimizer, compute_cosine_lr_factor)


def _build_hidden_layer(in_features: int, out_features: int) -> list[nn.Module]:
    linear = nn.Linear(in_features, out_features)
    return [linear, nn.BatchNorm1d(out_features), nn.ReLU(inplace=True)]
