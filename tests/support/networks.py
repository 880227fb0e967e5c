"""A small PyTorch network, and how a user trains it."""

import numpy as np
import torch


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.logits = torch.nn.Sequential(
            torch.nn.Linear(2, 16), torch.nn.Dropout(0.1), torch.nn.Tanh(), torch.nn.Linear(16, 2)
        )

    def forward(self, inputs):
        return self.logits(inputs).softmax(dim=1)


def train(X, y, weights):
    """Returns the network still in training mode, as a user's function easily does."""
    torch.manual_seed(0)
    network = Network()
    inputs, labels = torch.tensor(X.to_numpy(dtype=np.float32)), torch.tensor(np.asarray(y))
    optimizer = torch.optim.Adam(network.parameters(), lr=0.05)
    for _ in range(150):
        optimizer.zero_grad()
        losses = torch.nn.functional.cross_entropy(network.logits(inputs), labels, reduction="none")
        (losses * torch.tensor(weights)).mean().backward()
        optimizer.step()
    return network
