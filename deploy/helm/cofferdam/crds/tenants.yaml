apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: tenants.cofferdam.internal
spec:
  group: cofferdam.internal
  scope: Namespaced
  names: {kind: Tenant, plural: tenants, singular: tenant}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              properties:
                allow:
                  description: In place of the policy's allowlist, and written as its entries are.
                  type: array
                  items: {x-kubernetes-preserve-unknown-fields: true}
                sandboxes: {type: integer, minimum: 0}
                memory: {type: string, description: "The sum of the sandboxes' limits, such as 64GiB."}
                disk: {type: string, description: "The same, and the snapshots."}
                requestsPerMinute: {type: integer, minimum: 0, maximum: 4294967295}
                publicPorts: {type: boolean}
                logAge: {type: string, description: "How long its logs are kept on each node, such as 30d."}
                logSize: {type: string, description: "How much of them, such as 1GiB."}
                isolation: {type: string, enum: [container, gvisor, microvm]}
                dedicated: {type: boolean, description: Use only the Nodes that are labelled for this tenant.}
