"""A fitted model as an ONNX graph, which encodes its own input."""
