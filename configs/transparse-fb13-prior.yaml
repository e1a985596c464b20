# TranSparse beside the prior on FB13, for triple classification: bigkge evaluate RUN --classify
data: data/fb13
model:
  name: transparse
  dim: 100
train:
  prior: true
  epochs: 10
  schedule: linear
eval:
  every: 10
  sample: 500
  final: 1000
