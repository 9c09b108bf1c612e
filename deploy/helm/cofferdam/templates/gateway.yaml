{{- $gateway := .Values.gateway }}
{{- if not (or $gateway.tlsSecret $gateway.allowPlainHTTP) }}
{{- fail "keys would cross the network in the clear: set gateway.tlsSecret, or behind a proxy that ends TLS, gateway.allowPlainHTTP" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: cofferdam-gateway
spec:
  replicas: {{ $gateway.replicas }}
  selector:
    matchLabels: {app.kubernetes.io/name: cofferdam-gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/name: cofferdam-gateway}
    spec:
      {{- include "cofferdam.unprivileged" (list . "cofferdam-gateway") | nindent 6 }}
      containers:
        - name: gateway
          image: {{ include "cofferdam.image" . }}
          command: [cofferdam, gateway]
          args:
            - --listen=0.0.0.0:3000
            - --client-cert=/run/cofferdam/tls/tls.crt
            - --client-key=/run/cofferdam/tls/tls.key
            - --node-ca=/run/cofferdam/tls/ca.crt
            - --isolation={{ $gateway.isolation | default (dig "default" "isolation" "microvm" .Values.pools) }}
            {{- if $gateway.tlsSecret }}
            - --tls-cert=/run/cofferdam/front/tls.crt
            - --tls-key=/run/cofferdam/front/tls.key
            {{- else }}
            - --allow-plain-http
            {{- end }}
            {{- if (.Values.store).url }}
            - --with-store
            {{- end }}
            {{- with .Values.domain }}
            - --domain={{ . }}
            {{- end }}
          ports:
            - {name: api, containerPort: 3000}
          readinessProbe:
            httpGet: {port: api, path: /health, scheme: {{ if $gateway.tlsSecret }}HTTPS{{ else }}HTTP{{ end }}}
          lifecycle:
            # Until the Service has stopped sending it connections.
            preStop: {sleep: {seconds: 5}}
          resources: {{ toJson $gateway.resources }}
          securityContext: {{ include "cofferdam.confined" . }}
          volumeMounts:
            - {name: tls, mountPath: /run/cofferdam/tls, readOnly: true}
            {{- if $gateway.tlsSecret }}
            - {name: front, mountPath: /run/cofferdam/front, readOnly: true}
            {{- end }}
      volumes:
        - {name: tls, secret: {secretName: cofferdam-gateway-tls, defaultMode: 0440}}
        {{- with $gateway.tlsSecret }}
        - {name: front, secret: {secretName: {{ quote . }}, defaultMode: 0440}}
        {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: cofferdam
spec:
  type: {{ $gateway.serviceType }}
  selector: {app.kubernetes.io/name: cofferdam-gateway}
  ports:
    - {name: api, port: {{ $gateway.port }}, targetPort: api}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: cofferdam-gateway
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: cofferdam-gateway}
