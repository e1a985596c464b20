# ParamE's gate on FB15k-237.
data: data/fb15k-237
model:
  name: parame
  dim: 128
  network: gate
  hidden: 128
  dropout: 0.3
  input_dropout: 0.25
train:
  prior: false
  optimiser: adagrad
  epochs: 120
  negatives: 512
  rate: 0.3
  relation_rate: 0.012
  schedule: linear
eval:
  every: 20
