# HolE on WN18, with softmax, reciprocal relations and N3.
data: data/wn18
model:
  name: hole
  dim: 400
train:
  prior: false
  epochs: 20
  negatives: 1024
  by_anchor: 0.05
  chunk_size: 1024
  rate: 0.3
  relation_rate: 0.3
  n3: 0.02
  schedule: linear
eval:
  every: 10
