# A Ray cluster on machines that you have. Fill in the lines marked FILL IN, then, from the root of this checkout:
#
#   ray up launch/cluster.yaml
#   ray submit launch/cluster.yaml train.py
#
# Each machine needs Python 3.11 or later, rsync and sshd, and the head must reach the others by ssh with the same key.
# Ray listens on the machines' own addresses and demands a token. Its traffic is not encrypted: use a private network.
cluster_name: bigkge
auth_mode: token

provider:
  type: local
  head_ip: HEAD_ADDRESS  # FILL IN
  worker_ips: [WORKER_ADDRESS]  # FILL IN: the other machines, or [] for none

auth:
  ssh_user: SSH_USER  # FILL IN
  ssh_private_key: ~/.ssh/SSH_KEY  # FILL IN

file_mounts:
  ~/.bigkge/source/bigkge: bigkge
  ~/.bigkge/source/configs: configs
  ~/.bigkge/source/constraints.txt: constraints.txt
  ~/.bigkge/source/pyproject.toml: pyproject.toml
  ~/.bigkge/source/README.md: README.md
rsync_exclude: ["**/__pycache__"]

setup_commands:
  - echo 'export BIGKGE_RUNS=SHARED_FOLDER' > ~/.bigkge/environment  # FILL IN: a folder that all machines mount, or s3://
  - echo 'export PATH=~/.bigkge/venv/bin:$PATH RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0' >> ~/.bigkge/environment
  - grep -qs .bigkge/environment ~/.bashrc || echo 'source ~/.bigkge/environment' >> ~/.bashrc
  - test -x ~/.bigkge/venv/bin/python || python3 -m venv ~/.bigkge/venv
  - cd ~/.bigkge/source && python -m pip install --quiet --constraint constraints.txt .

# `ray stop` ends every Ray process of this user on the machine.
head_start_ray_commands:
  - ray stop
  # The second-generation autoscaler never starts the workers of a `local` provider.
  - >-
    RAY_enable_autoscaler_v2=0 ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
