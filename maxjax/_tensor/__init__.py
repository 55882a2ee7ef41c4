"""The parts of `Tensor` and `Buffer`: operators, interchange, text, and lazy blocks."""
