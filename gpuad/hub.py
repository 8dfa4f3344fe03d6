"""The Hugging Face hub's cache, and the cause of a failed download."""

from urllib.request import getproxies

_MAX_CAUSE_LENGTH = 300
_SAFETENSORS_NAMES = {
    "pytorch_model.bin": "model.safetensors",
    "open_clip_pytorch_model.bin": "open_clip_model.safetensors",
}


def find_cached_checkpoint(repository: str, filename: str) -> str | None:
    """Return a checkpoint's path in the cache, or None. It sends no request.

    Like timm and open_clip, it prefers the safetensors equivalent of a ".bin" `filename`.
    """
    from huggingface_hub import try_to_load_from_cache

    safetensors_name = _SAFETENSORS_NAMES.get(filename, filename.replace(".bin", ".safetensors"))
    for name in safetensors_name, filename:
        path = try_to_load_from_cache(repository, name)
        if isinstance(path, str):
            return path
    return None


def describe_load_error(error: BaseException, is_download: bool) -> str:
    """Return the cause of `error` on one line, with the client's settings if `is_download`."""
    from huggingface_hub import is_offline_mode

    if is_download and is_offline_mode():
        return "offline mode is on, and they are not in the cache; unset HF_HUB_OFFLINE"
    # The hub's client wraps every connection error in the same advice.
    while is_download and error.__cause__ is not None and str(error.__cause__):
        error = error.__cause__
    cause = " ".join(str(error).split())[:_MAX_CAUSE_LENGTH] or type(error).__name__
    # Only the names are shown, since a proxy's URL can hold a password.
    proxy_variables = [
        f"{scheme.upper()}_PROXY" for scheme in ("all", "https", "http") if scheme in getproxies()
    ]
    if is_download and proxy_variables:
        return f"{cause}; check the proxy in {' and '.join(proxy_variables)}"
    return cause
