# TranSparse on FB15k, with the self-adversarial loss.
data: data/fb15k
model:
  name: transparse
  dim: 200
  first_stage_epochs: 18
  second_stage_rate: 0.03
  matrix_rate: 3
train:
  prior: false
  epochs: 20
  margin: 12
  rate: 0.05
  relation_rate: 0.025
  weights: none
  schedule: linear
eval:
  every: 20
  sample: 1000
