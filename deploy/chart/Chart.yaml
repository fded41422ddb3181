apiVersion: v2
name: sandmount
description: Sandboxes for AI agents, with any storage mounted as a filesystem
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
