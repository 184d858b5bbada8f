import time

import torch


class Slow(torch.nn.Linear):
    """A network that takes a tenth of a second to act, and no longer than usual to train."""

    def __init__(self, inputs, outputs, hidden_sizes):
        super().__init__(inputs, outputs)

    def forward(self, x):
        time.sleep(0.1 * torch.is_inference_mode_enabled())
        return super().forward(x)
