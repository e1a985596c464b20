# PairRE on FB15k-237.
data: data/fb15k-237
model:
  name: pairre
  dim: 1024
train:
  prior: false
  optimiser: adagrad
  epochs: 16
  weights: none
  margin: 4
  temperature: 3
  rate: 0.04
  relation_rate: 0.015
  schedule: linear
eval:
  every: 8
