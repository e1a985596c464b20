# GCRot3DE on FB15k-237: a small Rot3DE, then one epoch with context.
data: data/fb15k-237
model:
  name: gcrot3de
  dim: 192
  neighbours: 24
  first_stage_epochs: 8
  second_stage_rate: 0.15
train:
  prior: false
  epochs: 9
  batch_size: 512
  weights: none
  margin: 4
  temperature: 3
  rate: 0.034
  schedule: linear
eval:
  every: 9
