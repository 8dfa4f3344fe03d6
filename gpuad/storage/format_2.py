"""The migration of model files from format 2, which had parallel lists in place of branches."""

from typing import Any

type Node = dict[str, Any]

_RENAMED_KINDS = {
    "bank": "memory-bank",
    "blend": "score-fusion",
    "blurred-top-mean": "blurred-top-k-mean",
    "camera": "image-quality",
    "evidence": "patch-samples",
    "geometry": "preprocessor",
    "given": "identity",
    "joined": "feature-union",
    "lessons": "feedback",
    "levelling": "baseline-subtraction",
    "likeness": "defect-similarity",
    "single": "global-score",
    "spots": "blob-contrast",
    "tiles": "tiled",
    "top-mean": "top-k-mean",
    "weighted": "weighted-top-k-mean",
    "window-means": "window-harmonic-mean",
}
# By the kind's name in format 2.
_RENAMED_FIELDS = {
    "bank": {
        "bank": "memory_bank",
        "kinds": "cluster_centers",
        "allowances": "cluster_offsets",
        "span": "position_scale",
    },
    "blend": {"first": "primary_aggregator"},
    "blurred-top-mean": {"share": "fraction"},
    "calibration": {
        "held_out": "sample_count",
        "centre": "center",
        "spread": "scale",
        "fixed": "operating_point",
        "set_aside": "outlier_count",
        "map_levels": "map_quantiles",
    },
    "camera": {"limits": "min_statistics", "pictures": "reference_images"},
    "contrast-ratios": {"usual": "baseline"},
    "evidence": {"cells": "patch_count"},
    "geometry": {"aspects": "aspect_ratios", "photo": "source_shape", "spot": "min_defect_size"},
    "intensity": {"whites": "white_levels"},
    "joined": {"parts": "extractors"},
    "lessons": {
        "harmless": "normal_exemplars",
        "rivals": "synthetic_anomaly_exemplars",
        "likeness": "defect_stages",
    },
    "levelling": {"surround": "local_weight", "place": "position_weight", "allowances": "offsets"},
    "likeness": {"cells": "exemplars", "centre": "center", "spread": "scale"},
    "model": {
        "geometry": "preprocessor",
        "features": "extractor",
        "aggregate": "aggregator",
        "camera": "quality",
        "suspects": "outlier_indices",
        "evidence": "normal_samples",
        "known_defects": "defect_samples",
        "lessons": "feedback",
    },
    "references": {"bank": "memory_bank"},
    "roi": {"photo": "source_shape", "packed": "packed_mask"},
    "tile-axis": {"pixels": "pixel_count", "cells": "patch_count", "length": "tile_length"},
    "tiles": {"features": "extractor", "down": "y_axis", "across": "x_axis"},
    "top-mean": {"share": "fraction"},
    "weighted": {"top": "aggregator"},
}
# By kind: the field that holds a dict of arrays, and its renamed keys.
_RENAMED_KEYS = {
    "camera": (
        "pictures",
        {"usual": "median", "sway": "deviation_p90", "warmth": "red_blue_difference"},
    ),
    "evidence": ("arrays", {"heats": "patch_scores", "vectors": "embeddings"}),
}
_RENAMED_VIEWS = {"cells": "patches", "peaks": "global_max"}

_DINOV2_NAME = "vit_small_patch14_dinov2.lvd142m"
_CLIP_FEATURES = [
    "crop_scores",
    "small_window_scores",
    "large_window_scores",
    "tokens",
    "small_windows",
    "large_windows",
]
_NETWORK_FEATURES = {
    "autoencoder": ["error", "reconstruction"],
    "backbone": ["backbone"],
    "deep-svdd": ["distance"],
    "patch-svdd": ["small_patches", "large_patches"],
    "patch-svdd-stages": ["small_patches", "large_patches"],
}
# In other methods, a branch has its feature map's name.
_BRANCH_NAMES = {
    "dino": ["patches", "positions", "layout", "global", "blobs"],
    "patch-pca": ["patches", "layout", "blobs"],
}


def migrate_format_2(content: Node) -> Node:
    """Return the content of a model file of format 2 in format 3. `content` is modified."""
    model = content["model"]
    scorers = model.pop("scorers")
    feature_indices = model.pop("levels", None) or range(len(scorers))
    feature_names = _name_features(model["features"], model["aggregate"]["$kind"], len(scorers))
    features = [feature_names[index] for index in feature_indices]
    branch_names = _BRANCH_NAMES.get(content["method"], features)

    aggregator = model["aggregate"]
    weights: dict[int, float] = {}
    baselines: dict[int, Node] = {}
    statistics: dict[int, list[float]] = {}
    if aggregator["$kind"] == "blend":
        weights = dict(enumerate(aggregator.pop("weights"), 1))
        baselines = dict(enumerate(aggregator.pop("levellings", ())))
        statistics = dict(enumerate(aggregator.pop("usual", ())))
    model["branches"] = [
        {
            "$kind": "branch",
            "name": branch_names[index],
            "feature": features[index],
            "scorer": scorer,
            "weight": weights.get(index, 1.0),
            "baseline": baselines.get(index),
            "statistics": statistics.get(index),
        }
        for index, scorer in enumerate(scorers)
        if scorer["$kind"] != "absent"
    ]
    if feedback := model.get("lessons"):
        # Format 2 had at most one stage, without a margin: its calibration includes the offsets.
        similarity = feedback.get("likeness")
        feedback["likeness"] = [similarity | {"offset_weight": 0.35}] if similarity else []
    return content | {"model": _rename(model)}


def _name_features(extractor: Node | None, aggregator_kind: str, scorer_count: int) -> list[str]:
    """Return the names of an extractor's outputs, and write them into the nodes that store them."""
    if extractor is None:
        return ["pixels"]
    match extractor["$kind"]:
        case "joined":
            parts = extractor["parts"]
            return [name for part in parts for name in _name_features(part, aggregator_kind, 1)]
        case "tiles":
            return _name_features(extractor["features"], aggregator_kind, scorer_count)
        case "filters":
            views = extractor.get("views", ["cells"])
            extractor["views"] = [_RENAMED_VIEWS.get(view, view) for view in views]
            return [f"filters.{view}" for view in extractor["views"]]
        case "spots":
            return ["blob_contrast"]
        case "clip":
            return _CLIP_FEATURES
        case "network":
            return _migrate_network(extractor, aggregator_kind, scorer_count)
        case _:  # A user's own extractor.
            return [f"feature_{index}" for index in range(scorer_count)]


def _migrate_network(network: Node, aggregator_kind: str, scorer_count: int) -> list[str]:
    if network["architecture"] == "cutpaste":
        second = "anomaly_weights" if aggregator_kind == "weighted" else "image"
        names = ["patches", second][:scorer_count]
    else:
        names = _NETWORK_FEATURES[network["architecture"]]
    network["feature_names"] = names
    if network["architecture"] != "backbone":
        return names
    options = network["options"]
    options["layer_groups"] = [options.pop("layers")]
    if options["name"] == _DINOV2_NAME:
        for field in ("architecture", "options", "history"):
            network.pop(field, None)
        network["$kind"] = "dinov2"
        network["layer_groups"] = options["layer_groups"]
        network["shape"] = options["shape"]
    return names


def _rename(node: Any) -> Any:
    if isinstance(node, list):
        return [_rename(item) for item in node]
    if not isinstance(node, dict) or "$kind" not in node:
        return node
    kind = node["$kind"]
    if kind in _RENAMED_KEYS:
        field, keys = _RENAMED_KEYS[kind]
        node = node | {field: {keys[key]: value for key, value in node[field].items()}}
    fields = _RENAMED_FIELDS.get(kind, {})
    renamed = {fields.get(name, name): _rename(value) for name, value in node.items()}
    return renamed | {"$kind": _RENAMED_KINDS.get(kind, kind)}
