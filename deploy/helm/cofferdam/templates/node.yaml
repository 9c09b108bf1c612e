apiVersion: v1
kind: ConfigMap
metadata:
  name: cofferdam-policy
data:
  policy.toml: {{ .Values.policy | quote }}
{{- if and .Release.IsUpgrade (.Values.store).url (not (.Capabilities.APIVersions.Has "cofferdam.internal/v1/SavedCopy")) }}
{{- fail "an upgrade adds no new kind, so first run: kubectl apply -f deploy/helm/cofferdam/crds" }}
{{- end }}
{{- $sentinels := dir .Values.rotation.sentinel }}
{{- if not (contains "cofferdam" (base $sentinels)) }}
{{- fail "rotation.sentinel needs a directory of its own, such as /run/cofferdam, since nodes can write to all of it" }}
{{- end }}
{{- $images := list }}
{{- range $name, $reference := .Values.images }}{{ $images = append $images (printf "%s=%s" $name $reference) }}{{ end }}
{{- range $name, $pool := .Values.pools }}
{{- $resources := deepCopy ($pool.resources | default dict) }}
{{- if and (eq $pool.isolation "microvm") $.Values.kvmResource }}
{{- $resources = merge $resources (dict "limits" (dict $.Values.kvmResource 1)) }}
{{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: cofferdam-node-{{ $name }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: cofferdam-node, app.kubernetes.io/component: {{ $name | quote }}}
  # The sandboxes end with the Pod, so it is replaced only after a drain.
  updateStrategy: {type: OnDelete}
  template:
    metadata:
      labels: {app.kubernetes.io/name: cofferdam-node, app.kubernetes.io/component: {{ $name | quote }}}
    spec:
      serviceAccountName: cofferdam-node
      priorityClassName: {{ quote $.Values.node.priorityClassName }}
      nodeSelector: {cofferdam.node-restriction.kubernetes.io/pool: {{ $name | quote }}}
      tolerations: {{ $pool.tolerations | default list | toJson }}
      containers:
        - name: node
          image: {{ include "cofferdam.image" $ }}
          command: [cofferdam-node]
          args:
            - --node=$(NODE)
            - --listen=0.0.0.0:{{ $.Values.node.port }}
            - --gateway-ca=/run/cofferdam/tls/ca.crt
            - --lease-duration={{ $.Values.node.leaseDuration }}
            - --policy=/run/cofferdam/policy/policy.toml
            - --isolation={{ $pool.isolation }}
            - --max-sandboxes={{ $pool.maxSandboxes | default 200 | int64 }}
            - --host-root=/host
            - --reboot-sentinel=/run/cofferdam/sentinel/{{ base $.Values.rotation.sentinel }}
            {{- with ($.Values.store).url }}
            - {{ printf "--store=%s" . | quote }}
            {{- end }}
            {{- with $pool.maxMemory }}
            - --max-memory={{ . }}
            {{- end }}
            {{- with $.Values.domain }}
            - --domain={{ . }}
            {{- end }}
            {{- with $.Values.rotation.advisoryFeed }}
            - {{ printf "--advisory-feed=%s" . | quote }}
            {{- end }}
            {{- range $pool.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: COFFERDAM_HOME, value: /var/lib/cofferdam}
            - {name: DOCKER_CONFIG, value: /run/cofferdam/logins}
            - {name: IMAGES, value: {{ join " " $images | quote }}}
            {{- if ($.Values.store).url }}
            - {name: AWS_REGION, value: {{ $.Values.store.region | default "us-east-1" | quote }}}
            {{- range list "AWS_ACCESS_KEY_ID" "AWS_SECRET_ACCESS_KEY" }}
            - name: {{ . }}
              valueFrom: {secretKeyRef: {name: {{ required "set store.secret" $.Values.store.secret | quote }}, key: {{ . }}}}
            {{- end }}
            {{- end }}
            {{- if eq $pool.isolation "microvm" }}
            - {name: KERNEL, value: /usr/share/cofferdam/kernel.deb}
            {{- end }}
          ports:
            - {name: https, containerPort: {{ $.Values.node.port }}, hostPort: {{ $.Values.node.port }}}
          # There is no liveness probe, since a restart would end the sandboxes.
          readinessProbe:
            tcpSocket: {port: https}
          resources: {{ toJson $resources }}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            # The runtime's profiles forbid namespaces and mounts. Each jail has a filter of its own.
            seccompProfile: {type: Unconfined}
            appArmorProfile: {type: Unconfined}
            capabilities:
              drop: [ALL]
              add:
                - SYS_ADMIN # mounts and cgroups
                - SETUID # a host user for each sandbox
                - SETGID
                - CHOWN # that user's files
                - DAC_OVERRIDE
                - FOWNER
                - KILL # that user's processes
                - SYS_PTRACE # their namespaces and usage
          volumeMounts:
            - {name: state, mountPath: /var/lib/cofferdam}
            - {name: run, mountPath: /run}
            - {name: tmp, mountPath: /tmp}
            - {name: tls, mountPath: /run/cofferdam/tls, readOnly: true}
            - {name: policy, mountPath: /run/cofferdam/policy, readOnly: true}
            - {name: sentinel, mountPath: /run/cofferdam/sentinel}
            - {name: os-release, mountPath: /host/etc/os-release, readOnly: true}
            {{- if $.Values.rotation.dpkg }}
            - {name: dpkg, mountPath: /host/var/lib/dpkg, readOnly: true}
            {{- end }}
            {{- if $.Values.imagesSecret }}
            - {name: logins, mountPath: /run/cofferdam/logins, readOnly: true}
            {{- end }}
      volumes:
        - {name: state, hostPath: {path: {{ quote $.Values.node.stateDirectory }}, type: DirectoryOrCreate}}
        - {name: run, emptyDir: {medium: Memory}}
        - {name: tmp, emptyDir: {}}
        - {name: tls, secret: {secretName: cofferdam-node-tls, defaultMode: 0400, items: [{key: ca.crt, path: ca.crt}]}}
        - {name: policy, configMap: {name: cofferdam-policy}}
        - {name: sentinel, hostPath: {path: {{ quote $sentinels }}, type: DirectoryOrCreate}}
        - {name: os-release, hostPath: {path: /etc/os-release, type: File}}
        {{- if $.Values.rotation.dpkg }}
        - {name: dpkg, hostPath: {path: /var/lib/dpkg, type: Directory}}
        {{- end }}
        {{- with $.Values.imagesSecret }}
        - name: logins
          secret: {secretName: {{ quote . }}, defaultMode: 0400, items: [{key: .dockerconfigjson, path: config.json}]}
        {{- end }}
{{- end }}
