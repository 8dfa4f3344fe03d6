"""Extracting a frozen network's training features in float16, where they match float32."""

from dataclasses import replace

from gpuad.backend import Array, run_with_fallback
from gpuad.interfaces import ExecutionContext, FittedFeatureExtractor
from gpuad.progress import log

_MAX_RELATIVE_ERROR = 0.005


def select_extraction_context(
    extractor: FittedFeatureExtractor, pixels: Array, context: ExecutionContext
) -> ExecutionContext:
    """Return a float16 context on a GPU under `precision=auto`, if `pixels` show that it agrees."""
    backend = context.backend
    if not (context.is_precision_automatic and backend.is_gpu):
        return context
    # Only the network changes. The scorers' fits stay in float32 and float64.
    half_context = replace(context, precision="float16")
    expected = extractor.extract(pixels, context)

    def compute_error() -> float:
        xp = backend.xp
        errors = [
            xp.sum((values - expected[name].values) ** 2) / xp.sum(expected[name].values ** 2)
            for name, (values, _) in extractor.extract(pixels, half_context).items()
        ]
        return float(xp.sqrt(xp.max(xp.stack(errors))))

    error = run_with_fallback("Extracting features in float16", compute_error, lambda: 1.0, backend)
    if error <= _MAX_RELATIVE_ERROR:
        return half_context
    log.info("float16 changes the features by %.1f%%, so this fit runs in float32.", 100 * error)
    return context
