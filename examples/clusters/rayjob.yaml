# A training job on Kubernetes, for KubeRay 1.6 or later. docs/guides/kubernetes-and-slurm.md has
# the image and the volume that it needs. Edit the lines marked EDIT, and give this file
# to `kubectl apply -f`.
#
# Make the claim yourself, so that deleting the job leaves the runs: a PersistentVolumeClaim named
# ray-ddp, with accessModes [ReadWriteMany] and a storage class that offers that, such as NFS.
# To resume, delete the job, wait until its pods are gone, and apply this file again.
# KubeRay submits the job once all pods are ready. A pod that cannot be scheduled keeps the job in
# Initializing, while the other pods hold their GPUs. `kubectl describe pod` says why.

# Ranks trust whatever reaches their ports, so only the job's own pods may.
# Calico and Cilium enforce this. On EKS and GKE, enforcement may have to be turned on.
# Prometheus needs a rule of its own.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ray-ddp
spec:
  podSelector: &own
    matchLabels: { ray-ddp/job: ray-ddp }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: *own
    # The job's submitter and KubeRay's operator call Ray's job server, which asks for the token.
    - ports: [{ protocol: TCP, port: 8265 }]
      from:
        - podSelector:
            matchLabels: { batch.kubernetes.io/job-name: ray-ddp } # the RayJob's name
        - namespaceSelector: {}
          podSelector:
            matchLabels: { app.kubernetes.io/component: kuberay-operator }
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: ray-ddp
spec:
  # EDIT: add --recipe and its flags. Keep a --name, by which every retry resumes, and keep
  # --num-workers equal to the workers' GPUs. An evicted pod's successor may need a new node.
  entrypoint: >-
    python -m ray_ddp.train --name first --num-workers 4 --use-gpu
    --cpus-per-worker 3 --max-failures 10 --start-timeout 1800
  # A retry fails while the lock of a dead head lasts: 12 s on S3, and on NFS until the server
  # drops it.
  backoffLimit: 3 # new clusters, after the head is lost or the command fails
  submitterConfig:
    backoffLimit: 5 # new submitter pods, which follow the job that is running
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # the driver runs here, and ranks do not
        object-store-memory: "500000000" # ray_ddp puts no data there
      template:
        metadata:
          labels: &labels { ray-ddp/job: ray-ddp } # for the NetworkPolicy
          annotations:
            cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
        spec:
          terminationGracePeriodSeconds: 120
          securityContext: &user
            runAsNonRoot: true
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
          containers:
            - name: ray-head
              image: &image YOUR-REGISTRY/ray-ddp:1 # EDIT
              env:
                # Set NCCL_* variables here. The driver passes them on to the workers.
                - { name: RAY_DDP_STORAGE, value: /shared/runs }
                - { name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "5" } # after the hook below
                # Ray gives up on a silent node after about 25 s instead of 65 s.
                - { name: RAY_health_check_period_ms, value: "1000" }
                - { name: RAY_health_check_timeout_ms, value: "5000" }
                - { name: RAY_health_check_failure_threshold, value: "4" }
              # The driver and Ray Train's helpers run here, and the driver imports torch.
              resources:
                requests: { cpu: 2, memory: 8Gi }
                limits: { cpu: 2, memory: 8Gi }
              # Kubernetes signals only Ray. This has the driver save and give up the run's lock.
              lifecycle:
                preStop:
                  exec:
                    command:
                      - bash
                      - -c
                      - >-
                        driver='^[^ ]*python[0-9.]* -m ray_ddp.train';
                        pkill -TERM -f "$driver";
                        while pgrep -f "$driver" >/dev/null; do sleep 1; done
              volumeMounts: &mounts
                - { name: shared, mountPath: /shared }
                - { name: shm, mountPath: /dev/shm }
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: { claimName: ray-ddp } # EDIT: a ReadWriteMany claim
            # For NCCL and --loader-workers. What is in use counts as the container's memory.
            - name: shm
              emptyDir: { medium: Memory, sizeLimit: 8Gi }
    workerGroupSpecs:
      - groupName: gpu
        replicas: &pods 4 # EDIT
        minReplicas: *pods
        maxReplicas: *pods
        rayStartParams:
          object-store-memory: "500000000"
        template:
          metadata:
            labels: *labels
          spec:
            terminationGracePeriodSeconds: 120
            securityContext: *user
            tolerations:
              - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
            containers:
              - name: ray-worker
                image: *image
                env:
                  # On SIGTERM, Ray drains the node for up to this long, and the ranks save.
                  - { name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "110" }
                # EDIT: --cpus-per-worker for each GPU. This fits a node with 4 CPUs and 16 GiB.
                resources:
                  requests: &worker { cpu: 3, memory: 12Gi, nvidia.com/gpu: 1 }
                  limits: *worker
                volumeMounts: *mounts
            volumes: *volumes
