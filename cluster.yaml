# A Ray cluster on AWS: a CPU head, and GPU workers that come and go with the jobs.
# Run `ray up cluster.yaml` from this folder. docs/guides/clusters.md has the bucket, the role
# and the security group that it needs. Edit the five lines marked EDIT.

cluster_name: ray-ddp # the role may start and end only instances that are tagged with this name
max_workers: 4 # EDIT: the most GPU machines that may run, and be billed, at once

provider:
  type: aws
  region: us-west-2 # EDIT: the bucket's region
  # One zone, since gradients that cross zones are billed, and can cost more than the GPUs.
  # `aws ec2 describe-instance-type-offerings --location-type availability-zone` lists the choices.
  # If the zone has no such machine left, jobs wait: run `ray down`, and choose another.
  availability_zone: us-west-2a # EDIT: a zone of that region that offers the workers' type
  cache_stopped_nodes: false # terminate nodes; stopped ones are still billed for their disks
  # The zone's subnet in the default VPC must give public addresses. For another VPC, put SubnetIds
  # in both node_config sections, and make the security group with --vpc-id.

setup_commands:
  - echo 'export RAY_DDP_STORAGE=s3://YOUR-BUCKET/runs' > ~/ray_ddp.env # EDIT: your bucket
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

auth:
  ssh_user: ubuntu
auth_mode: token

idle_timeout_minutes: 5
head_node_type: head
available_node_types:
  head:
    resources: { CPU: 0 } # drivers run here, and ranks do not
    node_config:
      InstanceType: m6i.xlarge
      # AWS's newest Ubuntu 24.04 image with NVIDIA's driver. torch 2.14 needs driver 580 or later.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      # On workers too, which Ray would leave without one: rank 0 writes the checkpoints.
      IamInstanceProfile: &profile { Name: ray-ddp-node }
      # Without one, Ray would make a group that opens SSH to every address.
      SecurityGroupIds: &groups [YOUR-SECURITY-GROUP] # EDIT: its id, sg-...
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: { VolumeSize: 150, VolumeType: gp3, DeleteOnTermination: true }
  gpu_worker:
    min_workers: 0
    resources: {} # Ray looks up the CPUs and GPUs of the instance type
    node_config:
      InstanceType: g5.xlarge
      ImageId: *image
      IamInstanceProfile: *profile
      SecurityGroupIds: *groups
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          # In MiB/s. gp3's default is 125, and a g5.xlarge takes 417 in bursts.
          # It sustains only 87 MB/s, so put --data and RAY_DDP_CACHE on /opt/dlami/nvme.
          Ebs: { VolumeSize: 150, VolumeType: gp3, Throughput: 400, DeleteOnTermination: true }
      # For spot prices, uncomment this line and train with --num-workers MIN:MAX.
      # Spot instances have a quota of their own.
      # InstanceMarketOptions: { MarketType: spot }

head_setup_commands: []
worker_setup_commands: []
# The health checks give up on a silent node after about 25 s instead of 65 s.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; RAY_health_check_period_ms=1000 RAY_health_check_timeout_ms=5000
    RAY_health_check_failure_threshold=4
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
