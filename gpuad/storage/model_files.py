"""Model files, format 3: one safetensors file, with JSON metadata and no pickle.

The content is a tree of dataclasses, each registered under a kind by `register_serializable`. Its
arrays are the file's tensors, named by their key path in the tree. An array that several components
share is stored once. The rest of the tree is the JSON in the metadata's "content" entry.

A field with a default may be added to a registered dataclass without a new format, since an older
file then loads with the default. Renaming, removing or reinterpreting a kind or a field requires a
new `FORMAT_VERSION`, and a migration in this package.
"""

import json
import zlib
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from gpuad import __version__
from gpuad.backend import Backend, is_array, to_numpy
from gpuad.errors import DataError
from gpuad.interfaces import TYPE_REGISTRY
from gpuad.storage.format_1 import migrate_format_1
from gpuad.storage.format_2 import migrate_format_2
from gpuad.storage.outputs import PathLike, check_outputs, write_atomically

FORMAT_VERSION = 3


def write_model(path: PathLike, content: dict[str, Any]) -> None:
    """Write the tree `content` to a model file, atomically."""
    check_outputs((path, "model"))
    content_json, tensors = _serialize(content)
    metadata = {
        "format": "gpuad",
        "format_version": str(FORMAT_VERSION),
        "written_by": __version__,
        "content": content_json,
        "crc32": _compute_checksum(content_json, tensors),
    }
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(safetensors.numpy.save(tensors, metadata))


def read_model(path: PathLike) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Read a model file of any format up to `FORMAT_VERSION`, and verify its checksum.

    Returns:
        The content tree in the current format and the tensors by name, for `deserialize`.

    Raises:
        DataError: The file is missing, corrupt, not a model, or of a newer format.
    """
    if not Path(path).is_file():
        raise DataError(f"{path} is not a file. Pass a model file that `gpuad fit` wrote.")
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != "gpuad":
                raise DataError(f"{path} is a safetensors file, but no gpuad model. Pass a model.")
            version = int(metadata["format_version"])
            if version > FORMAT_VERSION:
                raise DataError(
                    f"{path} has format version {version}, from a newer gpuad; this one reads up "
                    f"to {FORMAT_VERSION}. Upgrade gpuad."
                )
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if metadata["crc32"] != _compute_checksum(metadata["content"], tensors):
            raise ValueError("checksum mismatch")
        content = json.loads(metadata["content"])
        if version == 1:
            content = migrate_format_1(content)
        if version <= 2:
            content = migrate_format_2(content)
        return content, tensors
    except DataError:
        raise
    except (
        safetensors.SafetensorError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
    ) as error:
        raise make_corrupt_file_error(path, error) from error


def read_metadata(path: PathLike) -> dict[str, str]:
    """Return the safetensors metadata of a file that `read_model` accepts."""
    with safetensors.safe_open(path, framework="numpy") as file:
        return dict(file.metadata())


def make_corrupt_file_error(path: PathLike, error: Exception) -> DataError:
    """Return the error for a model file whose parsing raised `error`."""
    return DataError(f"{path} is damaged, or no gpuad model ({error}). Copy it again, or refit.")


def deserialize(node: Any, tensors: dict[str, np.ndarray], backend: Backend | None) -> Any:
    """Build the objects that a content tree describes. Lists become tuples.

    Args:
        node: A tree, or a subtree, as `read_model` returns it.
        tensors: The arrays that the tree refers to, by name.
        backend: Backend to upload the arrays to, or None to keep them on the host. Arrays inside a
            plain dict, such as a network's weights, always stay on the host.

    Raises:
        NotImplementedError: A kind, or one of its fields, is not registered in this version.
    """
    if isinstance(node, list):
        return tuple(deserialize(child, tensors, backend) for child in node)
    if not isinstance(node, dict):
        return node
    if "$tensor" in node:
        tensor = tensors[node["$tensor"]]
        return backend.asarray(tensor) if backend else tensor
    if "$kind" not in node:
        return {name: deserialize(child, tensors, None) for name, child in node.items()}
    field_values = {name: deserialize(child, tensors, backend) for name, child in node.items()}
    kind = field_values.pop("$kind")
    cls = TYPE_REGISTRY.get(kind)
    if cls is None or field_values.keys() - {field.name for field in fields(cls)}:
        raise NotImplementedError(f"a {kind!r} that this gpuad does not know")
    import msgspec

    return msgspec.convert(field_values, cls)  # This validates the fields' types.


def copy_to_backend(component: Any, backend: Backend) -> Any:
    """Return a copy of a serializable component, with its arrays on `backend`."""
    content_json, tensors = _serialize(component)
    return deserialize(json.loads(content_json), tensors, backend)


def _serialize(value: Any) -> tuple[str, dict[str, np.ndarray]]:
    """Return the JSON of the tree `value`, and its arrays by name."""
    tensors: dict[str, np.ndarray] = {}
    tree = _serialize_node(value, "", tensors)
    return json.dumps(tree, default=np.generic.item), tensors


def _serialize_node(value: Any, key_path: str, tensors: dict[str, np.ndarray]) -> Any:
    """Return `value` as JSON types, and add its arrays to `tensors`."""
    if is_array(value):
        array = np.require(to_numpy(value), requirements="C")
        # Components may share an array, as two scales of one backbone do. It is stored once.
        tensor_name = next((name for name, tensor in tensors.items() if tensor is array), key_path)
        tensors[tensor_name] = array
        return {"$tensor": tensor_name}
    if isinstance(value, tuple | list):
        return [
            _serialize_node(child, f"{key_path}.{index}", tensors)
            for index, child in enumerate(value)
        ]
    if is_dataclass(value):
        field_values = {field.name: getattr(value, field.name) for field in fields(value)}
        value = {"$kind": _get_kind(type(value))} | field_values
    if isinstance(value, dict):
        return {
            name: _serialize_node(child, f"{key_path}.{name}".lstrip("."), tensors)
            for name, child in value.items()
        }
    return value


def _get_kind(cls: type) -> str:
    for kind, registered_class in TYPE_REGISTRY.items():
        if registered_class is cls:
            return kind
    raise TypeError(f"{cls.__name__} needs @register_serializable(KIND) to go into a model file.")


def _compute_checksum(content_json: str, tensors: dict[str, np.ndarray]) -> str:
    checksum = zlib.crc32(content_json.encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name}{tensor.dtype.name}{tensor.shape}".encode(), checksum)
        checksum = zlib.crc32(tensor.reshape(-1).view(np.uint8).data, checksum)
    return f"{checksum:08x}"
