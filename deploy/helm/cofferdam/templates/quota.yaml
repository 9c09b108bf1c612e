{{- if hasPrefix "system-" .Values.node.priorityClassName }}
# Outside kube-system, GKE admits a Pod of a system priority class only where a quota names that class.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: cofferdam-critical-pods
spec:
  hard: {pods: "1000000"}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [{{ quote .Values.node.priorityClassName }}]}
{{- end }}
