# A Ray cluster on your own Linux machines. Each needs sshd, rsync and python3 with venv.
# Run `ray up examples/clusters/ssh.yaml` from the repository's root. Edit the lines marked EDIT.

cluster_name: ray-ddp-ssh

provider:
  type: local
  head_ip: 192.0.2.10 # EDIT: an address at which both you and the workers reach it
  worker_ips: [192.0.2.11] # EDIT

auth:
  ssh_user: YOUR-USER # EDIT
  ssh_private_key: ~/.ssh/ray_ddp # EDIT: a key for this cluster alone, since the head gets a copy
auth_mode: token

setup_commands:
  # EDIT: a folder that every machine mounts, or an s3:// address
  - echo 'export RAY_DDP_STORAGE="/mnt/shared/runs"' > ~/ray_ddp.env
  - >-
    echo 'export PATH=~/ray_ddp_env/bin:$PATH PYTHONPATH=~/ray_ddp_source
    RAY_USAGE_STATS_ENABLED=0' >> ~/ray_ddp.env
  - grep -q ray_ddp.env ~/.bashrc || echo 'source ~/ray_ddp.env' >> ~/.bashrc
  # Pins uv, Python and every package. Add what your recipes import to requirements.in beside it.
  - bash ~/ray_ddp_source/node/install.sh

file_mounts:
  ~/ray_ddp_source/ray_ddp: ./ray_ddp
  ~/ray_ddp_source/node: ./examples/clusters/node
rsync_exclude: ["**/__pycache__"]

head_setup_commands: []
worker_setup_commands: []
# Ray takes the address that SSH came in on. Its default autoscaler (v2) never starts this
# provider's workers. The health checks give up on a silent node after about 25 s instead of 65 s.
head_start_ray_commands:
  - ray stop
  - >-
    RAY_enable_autoscaler_v2=0 RAY_health_check_period_ms=1000 RAY_health_check_timeout_ms=5000
    RAY_health_check_failure_threshold=4
    ray start --head --port=6379 --node-ip-address=$(echo $SSH_CONNECTION | cut -d' ' -f3)
    --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - >-
    ray start --address=$RAY_HEAD_IP:6379 --node-ip-address=$(echo $SSH_CONNECTION | cut -d' ' -f3)
    --disable-usage-stats
