# Rot3DE on FB15k-237.
data: data/fb15k-237
model:
  name: rot3de
  dim: 768
train:
  prior: false
  epochs: 14
  weights: none
  margin: 4
  temperature: 3
  rate: 0.011
  schedule: linear
eval:
  every: 7
