"""Stepping environments into rows. Imports no torch, which saves each collector 200 MB."""
