"""The migration of model files from format 1 to format 2.

Format 1 identified components by their Python class names, and stored no calibration scores. The
string keys here are those of the two file formats, and do not follow renames in the code.
"""

from typing import Any

type Node = dict[str, Any]

_KINDS_BY_CLASS_NAME = {
    "Filters": "filters",
    "Gaussians": "gaussians",
    "Intensity": "intensity",
    "Kernel": "kernel",
    "KernelSubspace": "kernel-subspace",
    "Network": "network",
    "Preprocessing": "geometry",
    "Projection": "projection",
    "Scaling": "scaling",
    "Subspace": "subspace",
    "SupportModel": "support-vectors",
}
# By the value of `pca`'s `error` parameter.
_PCA_TOP_FRACTIONS = {"mse": 1.0, "max": 0.0, "top": 0.01}
#: By method: the defaults that have changed since format 1, and the values of newer parameters
#: that reproduce its behavior.
FORMAT_1_DEFAULTS: dict[str, dict[str, Any]] = {
    "patch-pca": {"size": 256, "clusters": 24, "top_share": 0.01, "blend": False},
    "dino": {
        "n_components": 256,
        "bank_size": 12_000,
        "top_share": 0.007,
        "discount": 0.0,
        "blend": False,
        "turned_copies": False,
    },
    "cutpaste": {"frozen": False},
    "patch-svdd": {"stages": False},
}


def migrate_format_1_params(method: str, params: dict[str, Any]) -> dict[str, Any]:
    """Return the current equivalent of the `params` in a model or sweep file of format 1."""
    if method == "patch-svdd" and params.get("bank_size", "") is None:
        params = params | {"bank_size": "preset"}
    return FORMAT_1_DEFAULTS.get(method, {}) | params


def migrate_format_1(content: Node) -> Node:
    """Convert the content tree of a model file from format 1 to format 2."""
    method = content["method"]
    params = content["params"]
    old_model = _replace_class_names(content["model"])
    extractor, scorers = _build_extractor_and_scorers(method, params, old_model)
    old_calibration = content["calibration"]
    calibration = _build_node(
        "calibration",
        **_select_fields(old_calibration, "held_out", "centre", "spread", "map_range"),
        fixed=[params["false_alarm_rate"], old_calibration["threshold"], old_calibration["rate"]],
    )
    preprocessor = _replace_class_names(content["preprocessing"])
    aspect_ratio = preprocessor.pop("aspect")
    preprocessor["aspects"] = [aspect_ratio] if aspect_ratio else []
    model = _build_node(
        "model",
        geometry=preprocessor,
        precision=params.get("precision", "auto").replace("auto", "float32"),
        features=extractor,
        scorers=scorers,
        aggregate=_build_aggregator(method, params, old_model),
        calibration=calibration,
    )
    return {"method": method, "params": migrate_format_1_params(method, params), "model": model}


def _replace_class_names(node: Any) -> Any:
    """Replace each "$class" key in the tree by the corresponding "$kind"."""
    if isinstance(node, list):
        return [_replace_class_names(child) for child in node]
    if not isinstance(node, dict):
        return node
    fields = {name: _replace_class_names(child) for name, child in node.items() if name != "$class"}
    if "$class" not in node:
        return fields
    return {"$kind": _KINDS_BY_CLASS_NAME.get(node["$class"]), **fields}


def _build_node(kind: str, **fields: Any) -> Node:
    return {"$kind": kind, **fields}


def _select_fields(node: Node, *names: str) -> Node:
    return {name: node[name] for name in names}


def _build_extractor_and_scorers(
    method: str, params: dict[str, Any], model: Node
) -> tuple[Node | None, list[Node]]:
    if method == "pca":
        return None, [_build_node("reconstruction", subspace=model)]
    if method == "ocsvm":
        projection = _select_fields(model["projection"], "subspace", "scaling")
        return None, [_build_node("svm", **projection, svm=model["svm"], whiten=params["whiten"])]
    if method in ("autoencoder", "deep-svdd"):
        return model, [_build_node("given")]
    if method == "winclip":
        extractor = _build_node(
            "clip",
            **_select_fields(model, "weights", "digest", "prototypes"),
            **_select_fields(params, "model", "crops", "temperature"),
        )
        text_scorers = [_build_node("given")] * 3
        reference_scorers = [_build_node("references", bank=bank) for bank in model["banks"]]
        return extractor, text_scorers + reference_scorers
    return model["features"], [_build_patch_scorer(scorer) for scorer in model["scorers"]]


def _build_patch_scorer(scorer: Node) -> Node:
    if scorer["gaussians"]:
        fields = _select_fields(scorer, "name", "projection", "gaussians")
        return _build_node("gaussian-distances", **fields)
    return _build_node("bank", **_select_fields(scorer, "projection", "bank", "bandwidth", "span"))


def _build_aggregator(method: str, params: dict[str, Any], model: Node) -> Node:
    if method in ("ocsvm", "deep-svdd"):
        return _build_node("single")
    if method == "pca":
        return _build_node("top-mean", share=_PCA_TOP_FRACTIONS[params["error"]])
    if method == "autoencoder":
        return _build_node("blurred-top-mean", share=params["top_share"])
    if method == "winclip":
        return _build_node("window-means")
    if method == "patch-svdd":
        stride = model["features"]["options"]["stride"]
        return _build_node("map-product", windows=[32 // stride, 4])
    if method == "cutpaste" and not model["features"]["options"]["dense"]:
        return _build_node("top-mean", share=params["top_share"], sigma=2.0, window=8)
    sigma = 0.55 if method == "dino" else 0.8
    return _build_node("top-mean", share=params["top_share"], sigma=sigma, window=1)
