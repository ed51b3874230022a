image:
  # Build it from the repository's Dockerfile, and push it to your registry.
  repository: conceptserve
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

replicas: 2
backend: torchserve

bundle:
  # image: the default bundle, or `path` in your own image. volume: `path` within `claim`.
  # url: an object store, with its credentials in `envFrom` or on the service account.
  source: image
  path: ""
  claim: ""
  url: ""

# Any flag of `conceptserve serve`, such as `queue_size: 64` or `explain_share: 0.1`.
settings: {}
# For the server and the bake Job.
env: []
envFrom: []

auth:
  # A Secret whose `api-keys` holds keys separated by commas. Default: one is generated.
  existingSecret: ""
tls:
  # A Secret of type kubernetes.io/tls.
  existingSecret: ""

redis:
  # With false and no externalSecret, each replica caches for itself.
  enabled: true
  image: redis:7.2-alpine
  maxMemory: 256mb
  resources:
    requests: { cpu: 50m, memory: 384Mi }
    limits: { memory: 384Mi }
  # A Secret whose `url` names your own Redis, which is then used instead.
  externalSecret: ""

# The CPU limit sets the number of workers; docs/operations.md gives their memory. The memory
# limit leaves room for a second set while a bundle is being replaced.
resources:
  requests: { cpu: "2", memory: 3Gi }
  limits: { cpu: "2", memory: 6Gi }
# With one or more, a pod that cannot use them fails to start. It needs the CUDA image.
gpus: 0
temporarySpace: 4Gi
serviceAccountName: ""
nodeSelector: {}
tolerations: []
affinity: {}

service:
  type: ClusterIP

autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  # `queue` needs an adapter that offers conceptserve_queue_depth as a pod metric.
  metric: cpu
  cpuPercent: 70
  queueDepth: 8

disruptionBudget:
  enabled: true
  maxUnavailable: 1

networkPolicy:
  enabled: true
  # Who may reach the API and its metrics. Default: anyone.
  from: []

serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
  tlsConfig: {}

bake:
  enabled: false
  # The arguments of `conceptserve bake`. `claim` is mounted at /data, and keeps the activations.
  args: []
  claim: ""
  resources:
    requests: { cpu: "4", memory: 6Gi }
    limits: { cpu: "4", memory: 6Gi }
