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
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $global }}-copies
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [cofferdam.internal], apiVersions: ["*"], resources: [savedcopies], operations: [CREATE, UPDATE, DELETE]}
  matchConditions:
    - name: ours
      expression: request.userInfo.username in ["{{ $account }}-node", "{{ $account }}-controller"]
  variables:
    - {name: isNode, expression: 'request.userInfo.username == "{{ $account }}-node"'}
    - {name: node, expression: 'request.userInfo.extra["authentication.kubernetes.io/node-name"][0]'}
    - {name: uid, expression: 'request.userInfo.extra["authentication.kubernetes.io/node-uid"][0]'}
    - {name: isMark, expression: '(object == null ? oldObject : object).metadata.name.startsWith("tainted-")'}
    - {name: old, expression: oldObject.spec}
    - {name: new, expression: object.spec}
  validations:
    - message: whose it is, where it has been and that it is distrusted cannot be taken back
      expression: >-
        request.operation != "UPDATE" || variables.new.tenant == variables.old.tenant
          && variables.new.identity == variables.old.identity && variables.new.origin == variables.old.origin
          && sets.contains(variables.new.hosts, variables.old.hosts)
          && (variables.new.distrusted || !variables.old.distrusted)
    - message: the controller only names a successor, distrusts or retires
      expression: >-
        variables.isNode || request.operation == "DELETE" || (request.operation == "CREATE" ? variables.isMark :
          variables.new.holder == variables.old.holder && (!has(variables.new.index) || variables.new.?index == variables.old.?index))
    - message: a node cannot touch the mark of a tainted host
      expression: '!variables.isNode || !variables.isMark'
    - message: a node may touch only what it holds, or has been named to take over
      expression: >-
        !variables.isNode || (request.operation == "CREATE" ? variables.new.origin == variables.node :
          variables.old.holder == variables.node
            || request.operation == "UPDATE" && !variables.old.distrusted && has(variables.old.index)
              && variables.old.?successor.orValue("") == variables.node)
    - message: a node holds what it writes, names no successor, and is among the hosts of what it offers
      expression: >-
        !variables.isNode || request.operation == "DELETE" || variables.new.holder == variables.node
          && (!has(variables.new.successor) || oldObject != null && variables.new.?successor == variables.old.?successor)
          && (variables.uid in variables.new.hosts
            || !has(variables.new.index) && oldObject != null && variables.old.holder == variables.node)
{{- range $name := list "leases" "guards" "copies" }}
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
