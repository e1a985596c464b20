# The quickest way found to MRR .30 on FB15k-237.
data: data/fb15k-237
model: {name: complex, dim: 128}
train: {prior: true, epochs: 2, negatives: 64, batch_size: 4096, relation_rate: 0.093, schedule: linear, prior_weight: 1.25}
