{{- $watch := list "list" "watch" }}
{{- $leases := dict "apiGroups" (list "coordination.k8s.io") "resources" (list "leases") }}
{{- $ours := dict "apiGroups" (list "cofferdam.internal") "verbs" $watch }}
{{- $copies := dict "apiGroups" (list "cofferdam.internal") "resources" (list "savedcopies") }}
{{- $roles := dict
  "node" (list
    (merge (dict "verbs" (list "get" "list" "watch" "create" "update" "delete")) $copies)
    (merge (dict "resources" (list "tenants" "apikeys")) $ours)
    (merge (dict "verbs" (list "create" "patch")) $leases))
  "gateway" (list
    (merge (dict "verbs" $watch) $copies)
    (merge (dict "resources" (list "tenants" "apikeys")) $ours)
    (merge (dict "verbs" $watch) $leases))
  "controller" (list
    (merge (dict "verbs" (list "list" "watch" "create" "update" "delete")) $copies)
    (merge (dict "verbs" (list "list" "watch" "create")) $leases)
    (merge (dict "verbs" (list "get" "patch") "resourceNames" (list "controller")) $leases)
    (dict "apiGroups" (list "") "resources" (list "pods") "verbs" (list "list" "watch" "create" "delete"))
    (dict "apiGroups" (list "policy") "resources" (list "poddisruptionbudgets") "verbs" (list "get") "resourceNames" (list "cofferdam-guard")))
}}
{{- range $name := list "node" "gateway" "controller" "guard" }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: cofferdam-{{ $name }}
imagePullSecrets: {{ toJson $.Values.imagePullSecrets }}
{{- end }}
{{- range $name, $rules := $roles }}
{{- $global := printf "%s-%s" (include "cofferdam.global" $) $name }}
{{- $subjects := list (dict "kind" "ServiceAccount" "name" (printf "cofferdam-%s" $name) "namespace" $.Release.Namespace) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: cofferdam-{{ $name }}
rules: {{ toJson $rules }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: cofferdam-{{ $name }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: cofferdam-{{ $name }}}
subjects: {{ toJson $subjects }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $global }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch{{ if eq $name "controller" }}, patch{{ end }}]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $global }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $global }}}
subjects: {{ toJson $subjects }}
{{- end }}
