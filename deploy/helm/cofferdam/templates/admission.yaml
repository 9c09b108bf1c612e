# What RBAC cannot say.
{{- $global := include "cofferdam.global" . }}
{{- $account := printf "system:serviceaccount:%s:cofferdam" .Release.Namespace }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $global }}-leases
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [coordination.k8s.io], apiVersions: ["*"], resources: [leases], operations: [CREATE, UPDATE]}
  matchConditions:
    - name: ours
      expression: request.userInfo.username in ["{{ $account }}-node", "{{ $account }}-controller"]
  validations:
    - message: each may write only its own Lease
      expression: >-
        object.metadata.name == (request.userInfo.username == "{{ $account }}-controller" ? "controller" :
          "node-" + request.userInfo.extra["authentication.kubernetes.io/node-name"][0])
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $global }}-guards
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], resources: [pods], operations: [CREATE, DELETE]}
  matchConditions:
    - name: ours
      expression: request.userInfo.username == "{{ $account }}-controller"
  validations:
    - message: the controller may touch only guards
      expression: >-
        (object == null ? oldObject : object).metadata.labels["app.kubernetes.io/name"] == "cofferdam-guard"
    - message: a guard only sleeps, and is given nothing
      expression: >-
        object == null || object.spec.serviceAccountName == "cofferdam-guard"
          && !has(object.spec.volumes) && !has(object.spec.initContainers)
          && !has(object.spec.hostNetwork) && !has(object.spec.hostPID) && !has(object.spec.hostIPC)
          && object.spec.containers.all(it,
            it.image == {{ include "cofferdam.image" . }} && it.command == ["sleep", "infinity"]
            && it.securityContext.runAsUser == 65534 && !it.securityContext.allowPrivilegeEscalation
            && !has(it.securityContext.capabilities.add) && !has(it.ports) && !has(it.env) && !has(it.envFrom)
            && !has(it.lifecycle) && !has(it.livenessProbe) && !has(it.readinessProbe) && !has(it.startupProbe))
{{- range $name := list "leases" "guards" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $global }}-{{ $name }}
spec:
  policyName: {{ $global }}-{{ $name }}
  validationActions: [Deny]
  matchResources:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ quote $.Release.Namespace }}}
{{- end }}
