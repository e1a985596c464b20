# HolE on FB15k-237, with softmax, reciprocal relations, N3 and relation prediction.
data: data/fb15k-237
model:
  name: hole
  dim: 384
train:
  epochs: 14
  negatives: 768
  chunk_size: 1024
  rate: 0.5
  relation_rate: 0.5
  n3: 0.05
  relation_prediction: 1
  schedule: linear
  by_degree: 0.5
  mask: false
eval:
  every: 7
