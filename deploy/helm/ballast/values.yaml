# docs/deploy.md is the manual.

image:
  # Required. No image is published: build one from deploy/Dockerfile.
  repository: ""
  # By default the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Where checkpoints go. Set either s3 or claim.
store:
  # s3://BUCKET/PREFIX
  s3: ""
  # A Secret of AWS_* variables for the agents. Leave it out if their service account has access.
  s3Secret: ""
  # A ReadWriteMany claim that the agents' user can write. They mount it at /checkpoints.
  claim: ""

tokens:
  # A Secret with the keys admin and agent. By default both are generated, once.
  existingSecret: ""

tls:
  # A Secret with the keys tls.crt, tls.key and ca.crt, for the name RELEASE.NAMESPACE.svc.
  # By default an authority and a certificate are generated, once, and last ten years.
  existingSecret: ""
  # Further names and addresses for the generated certificate, such as a load balancer's.
  extraHosts: []

networkPolicy:
  enabled: true
  # NetworkPolicy peers that may reach the API and the dashboard. Port-forwarding needs none.
  clients: []

coordinator:
  # Fields that differ from the top-level image.
  image: {}
  # More flags for ballast-server, such as --heartbeat-timeout=30.
  extraArgs: []
  # Kubernetes lets neither change after the install.
  storage:
    size: 20Gi
    className: ""
  service:
    type: ClusterIP
    annotations: {}
  resources:
    requests: {cpu: 500m, memory: 512Mi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}
  podSecurityContext:
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch

# Pools of agents by name, each a Deployment. A pool has the fields of poolDefaults, and replicas.
# Without replicas it starts with one pod, and its size is left to kubectl scale or an autoscaler.
#
#   pools:
#     a100: {gpus: 8, replicas: 2}
pools: {}

# A pool's maps are merged into these, and its lists replace them.
poolDefaults:
  # Fields that differ from the top-level image.
  image: {}
  # Slots in each pod. A pool needs one kind or both.
  gpus: 0
  cpuSlots: 0
  # For the node_selector of jobs. Agents also have the label pool.
  labels: {}
  # Workers inherit these.
  env: {}
  envFrom: []
  # For datasets.
  volumes: []
  volumeMounts: []
  # Processor, memory and other devices, such as RDMA. The limit nvidia.com/gpu comes from gpus.
  resources: {}
  # The size of /dev/shm. What is in use counts as the pod's memory.
  sharedMemory: 8Gi
  # How long the workers of a pod that is stopping have to finish a step and save.
  graceSeconds: 120
  serviceAccountName: ""
  runtimeClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}
  podLabels: {}
  # No fsGroup by default: the kubelet would change the group of every file in a dataset.
  podSecurityContext: {}
