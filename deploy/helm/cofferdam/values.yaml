# Required. Build it from the Containerfile, as registry.example.com/cofferdam:0.1.0.
image: ""
imagePullSecrets: []

# Each pool is a DaemonSet, on the Nodes labelled cofferdam.node-restriction.kubernetes.io/pool=NAME.
pools:
  default:
    # container, gvisor or microvm
    isolation: microvm
    maxSandboxes: 200
    # The most that the sandboxes' limits add up to. Unset, it is 7/8 of the host's memory.
    maxMemory: ""
    tolerations: []
    resources:
      requests: {cpu: 100m, memory: 256Mi}
    # More flags for `cofferdam serve`.
    extraArgs: []

# The resource by which a device plugin gives /dev/kvm to a pool of microVMs.
kvmResource: devices.kubevirt.io/kvm

# Each node pulls these when it starts, as `base: registry.example.com/team/base@sha256:...`.
images: {}
# A Secret of type kubernetes.io/dockerconfigjson, for those pulls.
imagesSecret: ""

# The ceiling of every sandbox. The text of a policy file.
policy: |
  version = 1

# An S3-compatible bucket for paused sandboxes, snapshots and templates, so that they outlast the node that made them.
store:
  # As https://s3.example.com/BUCKET.
  url: ""
  region: us-east-1
  # A Secret with the keys AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
  secret: ""

# Ports inside are then also at PORT-ID.DOMAIN.
domain: ""

node:
  port: 3443
  # It keeps the kubelet and the OOM killer from picking the Pod, and so every sandbox, when memory is short.
  priorityClassName: system-node-critical
  stateDirectory: /var/lib/cofferdam
  # A node or a leader that has been silent for this long counts as lost.
  leaseDuration: 20s

gateway:
  replicas: 2
  # The tier for a Tenant that names none. Unset, it is the default pool's.
  isolation: ""
  # A Secret of type kubernetes.io/tls. Without one, set allowPlainHTTP and end TLS in front of the Service.
  tlsSecret: ""
  allowPlainHTTP: false
  serviceType: ClusterIP
  port: 3000
  resources: {}

rotation:
  maxHostAge: 7d
  minHostAge: 1h
  drainDeadline: 1h
  maxRotating: 1
  # reboot or replace
  action: reboot
  # On the host. Nodes can write to its directory, whose name must have "cofferdam" in it. kured does not look there
  # unless its chart has the same path as configuration.rebootSentinel.
  sentinel: /run/cofferdam/reboot-required
  # A file or URL that each node merges into its advisories every hour.
  advisoryFeed: ""
  # For hosts that use dpkg: show nodes the installed kernels, to tell when a reboot is awaited.
  dpkg: true

# Keeps the gateways and the controller, and so their credentials, off the hosts that run sandboxes.
apartFromSandboxes: true

# Unset it to bring your own cofferdam-node-tls and cofferdam-gateway-tls.
generateCertificates: true
