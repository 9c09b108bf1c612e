{{- define "cofferdam.image" -}}
{{ required "set image to one that you have built from the Containerfile" .Values.image | quote }}
{{- end }}

{{/* The name of something that belongs to no namespace. */}}
{{- define "cofferdam.global" -}}
cofferdam-{{ .Release.Namespace }}
{{- end }}

{{/* The part of a Pod's spec that the gateway and the controller share. It takes the chart and the name. */}}
{{- define "cofferdam.unprivileged" -}}
{{- $chart := index . 0 }}{{ $name := index . 1 -}}
serviceAccountName: {{ $name }}
securityContext:
  runAsNonRoot: true
  runAsUser: 65534
  runAsGroup: 65534
  fsGroup: 65534
  seccompProfile: {type: RuntimeDefault}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {app.kubernetes.io/name: {{ $name }}}
{{- if $chart.Values.apartFromSandboxes }}
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions:
            - {key: cofferdam.node-restriction.kubernetes.io/pool, operator: DoesNotExist}
{{- end }}
{{- end }}

{{- define "cofferdam.confined" -}}
{allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
{{- end }}
