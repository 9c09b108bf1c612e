apiVersion: apps/v1
kind: Deployment
metadata:
  name: cofferdam-controller
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: cofferdam-controller}
  template:
    metadata:
      labels: {app.kubernetes.io/name: cofferdam-controller}
    spec:
      {{- include "cofferdam.unprivileged" (list . "cofferdam-controller") | nindent 6 }}
      containers:
        - name: controller
          image: {{ include "cofferdam.image" . }}
          command: [cofferdam, controller]
          args:
            - --max-host-age={{ .Values.rotation.maxHostAge }}
            - --min-host-age={{ .Values.rotation.minHostAge }}
            - --drain-deadline={{ .Values.rotation.drainDeadline }}
            - --max-rotating={{ .Values.rotation.maxRotating }}
            - --action={{ .Values.rotation.action }}
            - --lease-duration={{ .Values.node.leaseDuration }}
            - --guard-image={{ .Values.image }}
            {{- if (.Values.store).url }}
            - --with-store
            {{- end }}
          securityContext: {{ include "cofferdam.confined" . }}
---
# No fleet has this many guards, so none is ever evicted. The controller removes each once its node is empty.
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: cofferdam-guard
spec:
  minAvailable: 1000000
  selector:
    matchLabels: {app.kubernetes.io/name: cofferdam-guard}
