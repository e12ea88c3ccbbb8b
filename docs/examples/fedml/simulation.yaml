common_args:
  training_type: simulation
  random_seed: 0

data_args:
  dataset: digits

train_args:
  federated_optimizer: FedAvg
  client_num_in_total: 4
  client_num_per_round: 2
  comm_round: 60
  epochs: 2
  batch_size: 32
  client_optimizer: sgd
  learning_rate: 0.3

validation_args:
  frequency_of_the_test: 1

device_args:
  using_gpu: false

comm_args:
  backend: sp

tracking_args:
  enable_wandb: false

fedahp_args:
  fedahp:
    method: fedahp
