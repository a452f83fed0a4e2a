"""ONNX export: tracing, verification against PyTorch, and int8 quantization."""
