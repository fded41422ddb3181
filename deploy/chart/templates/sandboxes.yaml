{{- $sandboxes := .Values.sandboxes }}
{{- if $sandboxes.createNamespace }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ include "sandmount.sandboxNamespace" . | quote }}
  {{- include "sandmount.labels" . | nindent 2 }}
    # The sidecar mounts filesystems.
    pod-security.kubernetes.io/enforce: privileged
  annotations:
    # Uninstalling must not delete anybody's files.
    helm.sh/resource-policy: keep
{{- end }}
{{- with $sandboxes.requests }}
---
apiVersion: v1
kind: LimitRange
metadata:
  {{- include "sandmount.sandboxMetadata" $ | nindent 2 }}
spec:
  limits:
    - { type: Container, defaultRequest: {{ toJson . }} }
{{- end }}
{{- if or $sandboxes.max $sandboxes.maxAwake }}
---
apiVersion: v1
kind: ResourceQuota
metadata:
  {{- include "sandmount.sandboxMetadata" . | nindent 2 }}
spec:
  hard:
    {{- with $sandboxes.max }}
    persistentvolumeclaims: {{ int . | quote }}
    {{- end }}
    {{- with $sandboxes.maxAwake }}
    pods: {{ int . | quote }}
    {{- end }}
{{- end }}
