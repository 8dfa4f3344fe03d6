"""CutPaste's pretext task, solved for each patch of a frozen backbone's feature map.

A few minutes of fine-tuning only degrade pretrained features. A small classifier on top of them
trains in seconds, and its prediction then weights each patch's anomaly score.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from gpuad.nets.augment import RandomSampler, apply_color_jitter, apply_cutpaste, sample_crops
from gpuad.nets.backbone import Encoder
from gpuad.nets.training import StepOutput, Trainer, compute_cosine_lr_factor

_HIDDEN_FEATURES = 128
_LOG_PROBABILITY_WEIGHT = 0.2
# A batch has this many normal and anomalous patches for each of its `batch_size` crops.
_NORMAL_PATCHES_PER_CROP = 48
_ANOMALOUS_PATCHES_PER_CROP = 16
# Crops are augmented once, before training, as tiles of mosaics that are embedded in batches.
_MAX_CROPS_PER_SIDE = 4
_MOSAICS_PER_BATCH = 4
_MAX_CROP_COUNT = 2400
_NORMAL_CROP_FRACTION = 0.375
# A patch with a smaller mean absolute pixel change, as on a uniform background, is not anomalous.
_MIN_PIXEL_CHANGE = 0.01


class PatchClassifier(nn.Module):
    """An MLP on patch embeddings. Class 0 is normal. Untrained, it weights all patches equally."""

    def __init__(self, in_features: int, class_count: int) -> None:
        super().__init__()
        # This spelling is a state_dict key in model files.
        self.standardise = nn.BatchNorm1d(in_features, eps=1e-3, momentum=1.0, affine=False)
        output_layer = nn.Linear(_HIDDEN_FEATURES, class_count)
        for parameter in output_layer.parameters():
            nn.init.zeros_(parameter)
        self.layers = nn.Sequential(
            nn.Linear(in_features, _HIDDEN_FEATURES), nn.ReLU(), output_layer
        )

    def forward(self, embeddings: Tensor) -> Tensor:
        """Return float32 logits (m, class_count) for `embeddings` (m, in_features)."""
        logits: Tensor = self.layers(self.standardise(embeddings))
        return logits.float()

    def predict_anomaly_weights(self, feature_map: Tensor) -> Tensor:
        """Return weights >= 1, shape (n, 1, rows, columns), for (n, d, rows, columns) features."""
        logits = self.forward(_flatten_patches(feature_map))
        normal_log_probability = logits.log_softmax(dim=1)[:, 0]
        weights = 1 - _LOG_PROBABILITY_WEIGHT * normal_log_probability
        return weights.view(-1, 1, *feature_map.shape[2:])


def _flatten_patches(feature_map: Tensor) -> Tensor:
    return feature_map.permute(0, 2, 3, 1).flatten(0, 2)


def train_patch_classifier(
    classifier: PatchClassifier,
    encoder: Encoder,
    variants: list[str],
    crop_size: int,
    trainer: Trainer,
) -> dict[str, float]:
    """Train `classifier` on precomputed patch embeddings of augmented crops.

    Args:
        classifier: Classifier with one class for normal patches and one for each of `variants`.
        encoder: Dense encoder of the crops. This call freezes it.
        variants: Variants of `apply_cutpaste`.
        crop_size: Side in pixels of the crops, each of which gets at most one anomaly.
        trainer: Training images and hyperparameters.

    Returns:
        The summary from `Trainer.fit`.
    """
    device = trainer.images.device
    batch_size = trainer.plan["batch_size"]
    encoder.eval().requires_grad_(False).to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    embeddings, labels = _generate_dataset(encoder, variants, crop_size, trainer)
    normal_indices = torch.nonzero(labels == 0)[:, 0]
    anomalous_indices = torch.nonzero(labels > 0)[:, 0]
    if len(anomalous_indices) == 0:  # pasting does not change uniform images
        anomalous_indices = normal_indices
    # With momentum 1, one forward pass in training mode sets the batch norm statistics.
    subsample_step = len(normal_indices) // 8192 + 1
    classifier.to(device).standardise(embeddings[normal_indices[::subsample_step]])
    classifier.eval()

    def sample_indices(indices: Tensor, count_per_crop: int, rng: RandomSampler) -> Tensor:
        return indices[rng.sample_integers(0, len(indices), count_per_crop * batch_size)]

    def compute_loss(rng: RandomSampler) -> StepOutput:
        normal_batch = sample_indices(normal_indices, _NORMAL_PATCHES_PER_CROP, rng)
        anomalous_batch = sample_indices(anomalous_indices, _ANOMALOUS_PATCHES_PER_CROP, rng)
        batch_indices = torch.cat([normal_batch, anomalous_batch])
        batch_labels = labels[batch_indices]
        logits = classifier(embeddings[batch_indices])
        accuracy = (logits.argmax(dim=1) == batch_labels).float().mean()
        return StepOutput(functional.cross_entropy(logits, batch_labels), accuracy)

    optimizer = trainer.create_adam(classifier)
    return trainer.fit(classifier, compute_loss, optimizer, compute_cosine_lr_factor)


def _get_mosaic_shape(images: Tensor, crop_size: int) -> list[int]:
    """Return the number of rows and of columns of crops in a mosaic."""
    return [min(size // crop_size, _MAX_CROPS_PER_SIDE) for size in images.shape[2:]]


def _generate_dataset(
    encoder: Encoder, variants: list[str], crop_size: int, trainer: Trainer
) -> tuple[Tensor, Tensor]:
    """Return the patch embeddings (m, d) and class labels (m,) for the entire training run."""
    plan = trainer.plan
    images = trainer.images
    rng = trainer.create_sampler(plan["steps"])  # no training step has this index
    crop_count = min(max(plan["steps"] * plan["batch_size"] // 2, 1), _MAX_CROP_COUNT)
    crops_per_batch = _MOSAICS_PER_BATCH * math.prod(_get_mosaic_shape(images, crop_size))
    embedding_batches = []
    label_batches = []
    for _ in range(math.ceil(crop_count / crops_per_batch)):
        embeddings, labels = _generate_batch(encoder, variants, crop_size, images, rng)
        embedding_batches.append(embeddings)
        label_batches.append(labels)
    return torch.cat(embedding_batches), torch.cat(label_batches)


def _generate_batch(
    encoder: Encoder, variants: list[str], crop_size: int, images: Tensor, rng: RandomSampler
) -> tuple[Tensor, Tensor]:
    """Return the patch embeddings (m, d) and class labels (m,) of one batch of mosaics.

    Patches adjacent to an anomaly have ambiguous labels and are dropped.
    """
    rows, columns = _get_mosaic_shape(images, crop_size)
    originals = sample_crops(
        images, _MOSAICS_PER_BATCH, (rows * crop_size, columns * crop_size), rng
    )
    originals = apply_color_jitter(originals, 0.03, rng)
    crops = originals.unflatten(3, (columns, crop_size)).unflatten(2, (rows, crop_size))
    crops = crops.permute(0, 2, 4, 1, 3, 5).flatten(0, 2)
    crop_labels = rng.sample_integers(1, 1 + len(variants), len(crops))
    is_anomalous_crop = rng.sample_uniform(0, 1, len(crops)) > _NORMAL_CROP_FRACTION
    crop_labels = torch.where(is_anomalous_crop, crop_labels, 0)
    anomalous_crops = (apply_cutpaste(crops, variant, rng) for variant in variants)
    crops_by_class = torch.stack([crops, *anomalous_crops])
    selected_crops = crops_by_class[crop_labels, torch.arange(len(crops), device=rng.device)]
    mosaics = selected_crops.unflatten(0, (-1, rows, columns))
    mosaics = mosaics.permute(0, 3, 1, 4, 2, 5).reshape(originals.shape)

    feature_map = encoder.extract_patch_features(
        mosaics.contiguous(memory_format=torch.channels_last)
    )
    grid_shape = feature_map.shape[2:]
    pixel_change = (mosaics - originals).abs().mean(dim=1, keepdim=True)
    patch_change = functional.adaptive_avg_pool2d(pixel_change, grid_shape)  # type: ignore[arg-type]
    is_anomalous = patch_change > _MIN_PIXEL_CHANGE
    is_normal = functional.max_pool2d(patch_change, 3, 1, 1) == 0
    is_labeled = is_anomalous | is_normal
    labels = functional.interpolate(crop_labels.view(-1, 1, rows, columns).float(), grid_shape)
    labels = torch.where(is_anomalous, labels.long(), 0)
    return _flatten_patches(feature_map)[is_labeled.flatten()], labels[is_labeled]
