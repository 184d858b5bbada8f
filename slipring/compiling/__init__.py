"""Functions of tensors as compiled and captured graphs."""
