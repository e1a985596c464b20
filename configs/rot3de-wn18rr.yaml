# Rot3DE on WN18RR.
data: data/wn18rr
model:
  name: rot3de
  dim: 480
train:
  prior: false
  epochs: 60
  negatives: 128
  chunk_size: 128
  by_anchor: 0.15
  weights: none
  margin: 3
  temperature: 3
  rate: 0.05
  schedule: linear
eval:
  every: 30
