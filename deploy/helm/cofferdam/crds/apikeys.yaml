apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: apikeys.cofferdam.internal
spec:
  group: cofferdam.internal
  scope: Namespaced
  names: {kind: ApiKey, plural: apikeys, singular: apikey}
  versions:
    - name: v1
      served: true
      storage: true
      additionalPrinterColumns:
        - {name: Tenant, type: string, jsonPath: .spec.tenant}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          properties:
            spec:
              type: object
              required: [tenant, sha256]
              properties:
                tenant: {type: string, minLength: 1}
                sha256:
                  description: Of the key.
                  type: string
                  pattern: "^[0-9a-f]{64}$"
                  # That of no key at all, as an unset variable would give.
                  not: {enum: [e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855]}
