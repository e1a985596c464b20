# With no `data`, a small generated graph is trained.
model: {name: pairre, dim: 128}
train: {epochs: 30}
eval: {every: 10}
