"""Environments behind one vector protocol. Imports torch only for those that use tensors."""
