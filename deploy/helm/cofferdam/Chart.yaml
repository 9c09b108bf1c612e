apiVersion: v2
name: cofferdam
description: Sandboxes for code that AI agents run, behind E2B's API, on hosts that are rotated
version: 0.1.0
appVersion: 0.1.0
# For admission policies, and for tokens that name their node.
kubeVersion: ">=1.30.0-0"
