"""An empty document is all padding, so its softmax has nothing to attend to."""

import torch
import torch.nn.functional as F
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


class AttentionPool(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.score = nn.Linear(width, 1)

    def forward(self, words, padding):
        scores = self.score(words).squeeze(-1).masked_fill(padding, float("-inf"))
        weights = scores.softmax(dim=-1)
        return (weights.unsqueeze(-1) * words).sum(dim=1)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(100, 16, padding_idx=0)
        self.pool = AttentionPool(16)
        self.head = nn.Linear(16, 2)

    def forward(self, tokens):
        return self.head(self.pool(self.embedding(tokens), tokens == 0))


lengths = torch.randint(3, 13, (160, 1))
lengths[70] = 0  # Nothing was left of it after cleaning.
documents = torch.randint(1, 100, (160, 12)) * (torch.arange(12) < lengths)

model = Classifier().to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
for step, tokens in enumerate(documents.to(device).split(8)):
    loss = F.cross_entropy(model(tokens), tokens[:, 0] % 2)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.4f}")
