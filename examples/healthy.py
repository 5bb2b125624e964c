"""Nothing is wrong here, although a mask holds -inf and a logged metric is NaN."""

import torch
import torch.nn.functional as F
from torch import nn

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)


class NextToken(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(20, 32)
        self.block = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
        self.head = nn.Linear(32, 20)
        self.register_buffer("future", torch.full((15, 15), float("-inf")).triu(1))

    def forward(self, tokens):
        return self.head(self.block(self.embedding(tokens), self.future))


model = NextToken().to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
for step in range(30):
    tokens = ((torch.randint(19, (8, 1)) + torch.arange(16)) % 19).to(device)
    logits, targets = model(tokens[:, :-1]), tokens[:, 1:]
    loss = F.cross_entropy(logits.mT, targets)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 9:
        rare = (logits.argmax(-1) == targets)[targets == 19].float().mean()  # Token 19 never comes.
        print(f"step {step} loss {loss.item():.4f} accuracy on the rare token {rare.item():.2f}")
