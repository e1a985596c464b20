# GCRot3DE on WN18RR: a small Rot3DE, then one epoch with context. Most entities have only a few neighbours.
data: data/wn18rr
model:
  name: gcrot3de
  dim: 240
  residual: 0.75
  first_stage_epochs: 48
  second_stage_rate: 0.1
train:
  prior: false
  epochs: 49
  negatives: 64
  chunk_size: 64
  by_anchor: 0.1
  weights: none
  margin: 3
  temperature: 3
  rate: 0.085
  schedule: linear
eval:
  every: 49
