{{- /*
Two authorities, whose keys are thrown away. Each side trusts only the other's, so a node's certificate opens no
other node. An upgrade keeps both Secrets, unless one of them has been deleted.
*/ -}}
{{- if .Values.generateCertificates }}
{{- $node := (lookup "v1" "Secret" .Release.Namespace "cofferdam-node-tls").data }}
{{- $gateway := (lookup "v1" "Secret" .Release.Namespace "cofferdam-gateway-tls").data }}
{{- if not (and $node $gateway) }}
{{- $nodes := genCAWithKey "Cofferdam's nodes" 3650 (genPrivateKey "ecdsa") }}
{{- $gateways := genCAWithKey "Cofferdam's gateways" 3650 (genPrivateKey "ecdsa") }}
{{- $own := genSignedCertWithKey "node" nil (list "node.cofferdam.internal") 3650 $nodes (genPrivateKey "ecdsa") }}
{{- $node = dict "tls.crt" (b64enc $own.Cert) "tls.key" (b64enc $own.Key) "ca.crt" (b64enc $gateways.Cert) }}
{{- $own = genSignedCertWithKey "gateway" nil (list "gateway.cofferdam.internal") 3650 $gateways (genPrivateKey "ecdsa") }}
{{- $gateway = dict "tls.crt" (b64enc $own.Cert) "tls.key" (b64enc $own.Key) "ca.crt" (b64enc $nodes.Cert) }}
{{- end }}
{{- range $name, $data := dict "node" $node "gateway" $gateway }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: cofferdam-{{ $name }}-tls
data: {{ toJson $data }}
{{- end }}
{{- end }}
