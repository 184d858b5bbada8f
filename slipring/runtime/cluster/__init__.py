"""Collecting on the nodes of a Ray cluster. Only `relay` and `survey` import Ray."""
