"""DINOv2, defined once over a few operations that ONNX Runtime, torch and CuPy each supply."""
