{{- /*
The gateways' certificate, from an authority whose key is thrown away. Each node makes a certificate of its own, so the
nodes' authority signs nothing. An upgrade keeps both Secrets. To renew them, delete both.
*/ -}}
{{- if .Values.generateCertificates }}
{{- $node := (lookup "v1" "Secret" .Release.Namespace "cofferdam-node-tls").data }}
{{- $gateway := (lookup "v1" "Secret" .Release.Namespace "cofferdam-gateway-tls").data }}
{{- if not (and $node $gateway) }}
{{- if hasKey ($node | default dict) "tls.crt" }}
{{- fail "to renew the certificates, delete the Secret cofferdam-node-tls too" }}
{{- end }}
{{- $nodes := genCAWithKey "Cofferdam's nodes" 3650 (genPrivateKey "ecdsa") }}
{{- $gateways := genCAWithKey "Cofferdam's gateways" 3650 (genPrivateKey "ecdsa") }}
{{- $node = dict "ca.crt" (b64enc $gateways.Cert) }}
{{- $own := genSignedCertWithKey "gateway" nil (list "gateway.cofferdam.internal") 3650 $gateways (genPrivateKey "ecdsa") }}
{{- $gateway = dict "tls.crt" (b64enc $own.Cert) "tls.key" (b64enc $own.Key) "ca.crt" (b64enc $nodes.Cert) }}
{{- end }}
{{- range $name, $data := dict "node" $node "gateway" $gateway }}
---
apiVersion: v1
kind: Secret
type: {{ if hasKey $data "tls.crt" }}kubernetes.io/tls{{ else }}Opaque{{ end }}
metadata:
  name: cofferdam-{{ $name }}-tls
data: {{ toJson $data }}
{{- end }}
{{- end }}
