"""A finished model in PyTorch, llama.cpp or ONNX Runtime, behind one interface."""
