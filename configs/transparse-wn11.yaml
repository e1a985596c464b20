# TranSparse on WN11, for triple classification: bigkge evaluate RUN --classify
data: data/wn11
model:
  name: transparse
  dim: 50
  first_stage_epochs: 300
  second_stage_rate: 0.03
  matrix_rate: 0.3
train:
  prior: false
  epochs: 310
  loss: margin
  margin: 8
  negatives: 16
  chunk_size: 64
  rate: 0.3
  relation_rate: 0.1
  schedule: linear
eval:
  every: 310
  final: 1000
