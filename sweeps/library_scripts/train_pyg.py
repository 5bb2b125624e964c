"""Trains a PyG graph classifier that attends over each node's neighbours. With --fault, nodes do
not attend to themselves, so the row of an isolated node is fully masked."""

import sys

import torch
from torch import nn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv, global_mean_pool
from torch_geometric.utils import add_self_loops, to_dense_adj, to_undirected

FAULT = "--fault" in sys.argv
torch.manual_seed(0)


class NeighbourAttention(nn.Module):
    def forward(self, x, edges):
        if not FAULT:
            edges, _ = add_self_loops(edges, num_nodes=len(x))
        adjacency = to_dense_adj(edges, max_num_nodes=len(x))[0]
        scores = (x @ x.T / 4).masked_fill(adjacency == 0, -torch.inf)
        return scores.softmax(dim=-1) @ x


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = GCNConv(4, 16)
        self.attention = NeighbourAttention()
        self.head = nn.Linear(16, 2)

    def forward(self, graphs):
        x = self.conv(graphs.x, graphs.edge_index).tanh()
        x = self.attention(x, graphs.edge_index)
        return self.head(global_mean_pool(x, graphs.batch))


def molecule(atoms, bonds):
    chain = torch.stack([torch.arange(bonds), torch.arange(bonds) + 1])
    x = torch.randn(atoms, 4)
    return Data(x=x, edge_index=to_undirected(chain), y=(x.sum() > 0).long())


molecules = [molecule(6, 5) for _ in range(32)]
molecules[18] = molecule(6, 4)  # A salt: its last atom has no bond.

model = Classifier()
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
for graphs in DataLoader(molecules, batch_size=4):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(graphs), graphs.y).backward()
    optimizer.step()

print("RESULT", repr(sum(p.double().sum().item() for p in model.parameters())))
