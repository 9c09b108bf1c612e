apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: savedcopies.cofferdam.internal
spec:
  group: cofferdam.internal
  scope: Namespaced
  names: {kind: SavedCopy, plural: savedcopies, singular: savedcopy}
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Tenant, type: string, jsonPath: .spec.tenant}
        - {name: Holder, type: string, jsonPath: .spec.holder}
        - {name: Successor, type: string, jsonPath: .spec.successor}
        - {name: Distrusted, type: boolean, jsonPath: .spec.distrusted}
        - {name: Deleted, type: string, jsonPath: .spec.deleted}
      schema:
        openAPIV3Schema:
          type: object
          description: >-
            A paused sandbox, a snapshot or a template in the object store. Its name is that thing's id. One that is named
            tainted-UID only marks the Node of that uid.
          required: [spec]
          properties:
            spec:
              type: object
              required: [tenant, identity, origin, holder, hosts, isolation, template, dedicated, distrusted]
              properties:
                tenant: {type: string, maxLength: 253}
                identity: {type: string, maxLength: 253, description: Which Tenant of that name.}
                origin: {type: string, maxLength: 253, description: The node that made it.}
                holder: {type: string, maxLength: 253, description: The node that answers for it.}
                successor: {type: string, maxLength: 253, description: The node that is to take it over.}
                hosts:
                  description: The uids of all the Nodes that its files have been on.
                  type: array
                  maxItems: 1000
                  items: {type: string, maxLength: 64}
                index: {type: string, pattern: "^[0-9a-f]{64}$", description: The SHA-256 of its index in the store.}
                isolation: {type: string, enum: [container, gvisor, microvm]}
                template: {type: string, maxLength: 1000}
                image: {type: string, maxLength: 253}
                dedicated: {type: boolean}
                distrusted: {type: boolean, description: One of its hosts was found tainted.}
                deleted: {type: string, format: date-time}
