# PairRE on FB15k-237, at its paper's size.
data: data/fb15k-237
model:
  name: pairre
  dim: 1500
train:
  prior: false
  optimiser: adagrad
  epochs: 56
  weights: frequency
  margin: 5
  temperature: 2
  rate: 0.03
  relation_rate: 0.014
  schedule: linear
eval:
  every: 8
