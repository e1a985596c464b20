# Rot3DE on WN18RR.
data: data/wn18rr
model:
  name: rot3de
  dim: 480
train:
  epochs: 24
  rate: 0.1
  margin: 4
  schedule: linear
eval:
  every: 8
