apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "sandmount.serverMetadata" . | nindent 2 }}
---
# The server has no permission outside the sandboxes' namespace, and a sandbox has none at all.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "sandmount.sandboxMetadata" . | nindent 2 }}
rules:
  # A sandbox's record, with its mounts' keys.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, list, watch, create, update, delete]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, create, delete]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [list, watch, create, delete]
  # They tell why a pod does not start.
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "sandmount.sandboxMetadata" . | nindent 2 }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "sandmount.name" . }} }
subjects:
  - { kind: ServiceAccount, name: {{ include "sandmount.name" . }}, namespace: {{ .Release.Namespace | quote }} }
