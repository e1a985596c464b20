# Our best embedding of FB15k-237: ComplEx with N3 and relation prediction (Chen et al., AKBC 2021), at their size.
data: data/fb15k-237
model:
  name: complex
  dim: 2000
  init_scale: 0.002
train:
  prior: false
  optimiser: adagrad
  epochs: 34
  negatives: 1024
  by_relation: 0.6
  mask: false
  rate: 0.15
  relation_rate: 0.15
  n3: 0.05
  relation_prediction: 3
  schedule: linear
eval:
  every: 4
